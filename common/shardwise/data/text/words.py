"""From a text or Parquet file to its words, a block at a time."""

import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from itertools import repeat
from pathlib import Path

import numpy as np

from shardwise.errors import ShardwiseError

END_OF_LINE = "<eos>"
UNKNOWN = "<unk>"
BLOCK_CHARACTERS = 1 << 20
BLOCK_ROWS = 4096


def read_words(path: Path) -> Iterator[list[str]]:
    """The words between whitespace, with <eos> after each line, in blocks that are never empty."""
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
    """The words' numbers, with <unk> for those that have none, and how many those are."""
    tokens = np.fromiter(map(numbers.get, words, repeat(-1)), np.int32, len(words))
    unknown = tokens < 0
    tokens[unknown] = numbers[UNKNOWN]
    return tokens, int(unknown.sum())


def join_rows(rows: Iterable[str | None]) -> str:
    """A table's rows as lines. The hub's WikiText keeps the newline of a line with words, but not of a blank one."""
    return "".join((row or "").removesuffix("\n") + "\n" for row in rows)


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet"


def unreadable(path: Path, error: OSError) -> ShardwiseError:
    return ShardwiseError(f"{path} cannot be read: {error.strerror or error}.")


def _read_text(path: Path) -> Iterator[str]:
    """Pieces that end between words. Not lines, since some corpora are a single line."""
    not_text = ShardwiseError(f"{path} is not UTF-8 text. Save it as UTF-8; unpack it first if it is compressed.")
    rest, last = "", "\n"
    try:
        with path.open(encoding="utf-8-sig") as file:
            while block := file.read(BLOCK_CHARACTERS):
                if "\0" in block:  # UTF-16 without a byte-order mark decodes, as letters between NULs
                    raise not_text
                piece, last = rest + block, block[-1]
                rest = "" if last.isspace() else piece.rsplit(maxsplit=1)[-1]
                yield piece.removesuffix(rest)
    except UnicodeDecodeError as error:
        raise not_text from error
    if last != "\n":
        yield rest + "\n"


def _read_parquet(path: Path) -> Iterator[str]:
    import pyarrow as pa
    from pyarrow.parquet import ParquetFile

    try:
        with path.open("rb") as file:
            table = ParquetFile(file)
            schema = table.schema_arrow
            strings = [field.name for field in schema if field.type in (pa.string(), pa.large_string())]
            columns = ["text"] if "text" in strings else strings
            if len(columns) != 1:
                raise ShardwiseError(
                    f"{path} needs a column of strings named 'text', or only one column of strings; "
                    f"its columns are {schema.names}."
                )
            for batch in table.iter_batches(BLOCK_ROWS, columns=columns):
                yield join_rows(batch[0].to_pylist())
    except pa.ArrowException as error:
        raise ShardwiseError(f"{path} is truncated, damaged or not a Parquet file.") from error
