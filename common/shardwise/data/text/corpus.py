"""Split text and Parquet files into words, a block at a time, and number the words."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, count, repeat
from pathlib import Path
from typing import Self

import numpy as np

from shardwise.data.reading import is_parquet, open_parquet, unreadable
from shardwise.data.splits import SPLITS, Split
from shardwise.errors import ShardwiseError
from shardwise.utils.fingerprint import fingerprint

END_OF_LINE = "<eos>"
UNKNOWN = "<unk>"
BLOCK_CHARACTERS = 1 << 20
BLOCK_ROWS = 4096
MAX_WORDS = 1_000_000  # they go into the header of model.safetensors, which cannot be read beyond 100 MB


def read_words(path: Path) -> Iterator[list[str]]:
    """Yield a file's words, split at whitespace and with <eos> after each line, in blocks that are never empty."""
    pieces = _read_parquet(path) if is_parquet(path) else _read_text(path)
    has_words = False
    try:
        for piece in pieces:
            has_words = has_words or bool(piece.strip())
            # Editors differ in whether an accented letter is one character or two.
            if words := unicodedata.normalize("NFC", piece).replace("\n", f" {END_OF_LINE} ").split():
                yield words
    except OSError as error:
        raise unreadable(path, error) from error
    if not has_words:
        raise ShardwiseError(f"{path} is empty: it holds no words.")


def look_up(words: list[str], numbers: Mapping[str, int]) -> tuple[np.ndarray, int]:
    """Return the words' numbers, with that of <unk> for unknown words, and how many were unknown."""
    tokens = np.fromiter(map(numbers.get, words, repeat(-1)), np.int32, len(words))
    unknown = tokens < 0
    tokens[unknown] = numbers[UNKNOWN]
    return tokens, int(unknown.sum())


def join_rows(rows: Iterable[str | None]) -> str:
    """Join a table's rows as lines. The hub's WikiText ends a row with a newline only if it has words."""
    return "".join((row or "").removesuffix("\n") + "\n" for row in rows)


def _read_text(path: Path) -> Iterator[str]:
    """Yield pieces of a file that end between words. Lines will not do: some corpora are a single line."""
    rest, last = "", "\n"
    try:
        with path.open(encoding="utf-8-sig") as file:
            while block := file.read(BLOCK_CHARACTERS):
                if "\0" in block:  # UTF-16 without a byte-order mark decodes, as letters between NULs
                    raise _not_text(path)
                piece, last = rest + block, block[-1]
                rest = "" if last.isspace() else piece.rsplit(maxsplit=1)[-1]
                yield piece.removesuffix(rest)
    except UnicodeDecodeError as error:
        raise _not_text(path) from error
    if last != "\n":
        yield rest + "\n"


def _not_text(path: Path) -> ShardwiseError:
    """Make the error for a file that is not UTF-8, reading it again to find the first bad byte."""
    place, offset = "", 0
    if path.is_file():  # a pipe cannot be read twice
        with path.open(encoding="utf-8", errors="surrogateescape", newline="") as file:
            for number, line in enumerate(file, 1):
                bad = re.search("[\0\udc80-\udcff]", line)
                offset += len(line[: bad.start() if bad else None].encode(errors="surrogateescape"))
                if bad:
                    place = f": line {number} has the byte {ord(bad[0]) & 0xFF:#04x}, at offset {offset} of the file"
                    break
    return ShardwiseError(f"{path} is not UTF-8 text{place}. Save it as UTF-8; unpack it first if it is compressed.")


def _read_parquet(path: Path) -> Iterator[str]:
    import pyarrow as pa

    with open_parquet(path) as table:
        schema = table.schema_arrow
        strings = [field.name for field in schema if field.type in (pa.string(), pa.large_string())]
        columns = ["text"] if "text" in strings else strings
        if len(columns) != 1:
            raise ShardwiseError(
                f"{path} needs a column of strings named 'text', or only one column of strings; "
                f"its columns are {schema.names}."
            )
        start = 0
        for batch in table.iter_batches(BLOCK_ROWS, columns=columns):
            rows = batch[0].cast(pa.large_binary()).to_pylist()
            yield join_rows(_decoded(row or b"", path, number) for number, row in enumerate(rows, start))
            start += len(rows)


def _decoded(row: bytes, path: Path, number: int) -> str:
    try:
        return row.decode()
    except UnicodeDecodeError as error:
        raise ShardwiseError(
            f"{path}#{number} is not UTF-8 text: that row has the byte {row[error.start]:#04x} at offset {error.start}."
        ) from error


@dataclass(frozen=True)
class Corpus:
    """A vocabulary, and the training, validation and test texts as indices into it."""

    words: list[str]
    tokens: dict[Split, np.ndarray]
    """int32 indices into `words`."""

    @classmethod
    def read(cls, files: dict[Split, list[Path]], max_words: int | None) -> Self:
        """Read each split's files. The vocabulary is the training text's words, with <eos> and <unk>."""

        def blocks(split: Split) -> Iterator[list[str]]:
            return chain.from_iterable(map(read_words, files[split]))

        numbers = defaultdict(count(2).__next__, {END_OF_LINE: 0, UNKNOWN: 1})
        train = []
        for words in blocks("train"):
            train.append(np.fromiter(map(numbers.__getitem__, words), np.int32, len(words)))
            if min(len(numbers), max_words or len(numbers)) > MAX_WORDS:
                raise ShardwiseError(
                    f"{files['train'][0]} has more than {MAX_WORDS:,} different words, which is the limit of a "
                    "vocabulary. Set data.max_words to that or fewer, and the rarest become <unk>."
                )
        tokens: dict[Split, np.ndarray] = {"train": np.concatenate(train)}
        for split in SPLITS[1:]:
            tokens[split] = np.concatenate([look_up(words, numbers)[0] for words in blocks(split)])
        return cls(list(numbers), tokens)

    def by_frequency(self, max_words: int | None) -> "Corpus":
        """Renumber the words by training frequency, ties by code point. Those past `max_words` become <unk>."""
        counts = np.bincount(self.tokens["train"], minlength=len(self.words)).tolist()
        unknown, end_of_line = self.words.index(UNKNOWN), self.words.index(END_OF_LINE)

        def rank(number: int) -> tuple[int, str]:
            return -counts[number], self.words[number]

        ordinary = sorted(set(range(len(self.words))) - {unknown, end_of_line}, key=rank)
        room = len(ordinary) if max_words is None else max_words - 2
        counts[unknown] += sum(counts[number] for number in ordinary[room:])
        kept = sorted([*ordinary[:room], unknown, end_of_line], key=rank)
        renumbered = np.full(len(self.words), kept.index(unknown), np.int32)
        renumbered[kept] = np.arange(len(kept))
        tokens = {split: renumbered[numbers] for split, numbers in self.tokens.items()}
        return Corpus([self.words[number] for number in kept], tokens)

    def fingerprint(self) -> str:
        """Hash the words and tokens. Unlike a hash of bytes, it is the same for a copy with CRLF line ends."""
        texts = ((f"\n{len(self.tokens[split])}\n", self.tokens[split].data) for split in SPLITS)
        return fingerprint(chain([" ".join(self.words)], *texts))
