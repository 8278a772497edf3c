"""From a text or Parquet file to its words, a block at a time."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from itertools import repeat
from pathlib import Path

import numpy as np

from shardwise.data.listing import unreadable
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


def _read_text(path: Path) -> Iterator[str]:
    """Pieces that end between words. Not lines, since some corpora are a single line."""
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
            start = 0
            for batch in table.iter_batches(BLOCK_ROWS, columns=columns):
                rows = batch[0].cast(pa.large_binary()).to_pylist()
                yield join_rows(_decoded(row or b"", path, number) for number, row in enumerate(rows, start))
                start += len(rows)
    except pa.ArrowException as error:
        raise ShardwiseError(f"{path} is truncated, damaged or not a Parquet file.") from error


def _decoded(row: bytes, path: Path, number: int) -> str:
    try:
        return row.decode()
    except UnicodeDecodeError as error:
        raise ShardwiseError(
            f"{path}#{number} is not UTF-8 text: that row has the byte {row[error.start]:#04x} at offset {error.start}."
        ) from error
