"""Helpers that every reader shares: errors that name a bad file, Parquet files, and a progress bar."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from tqdm import tqdm

from shardwise.errors import ShardwiseError

SHARD = re.compile(r"-[0-9]+-of-([0-9]+)\b", re.IGNORECASE)  # as in train-00000-of-00004.parquet


def unreadable(path: Path | str, error: OSError) -> ShardwiseError:
    """Return the error to raise for a file or folder that the operating system could not read."""
    return ShardwiseError(f"{path} cannot be read: {error.strerror or error}.")


@contextmanager
def reading_cache(entry: Path) -> Iterator[None]:
    """Turn a failure to read a damaged cache entry into the advice to delete it."""
    try:
        yield
    except (OSError, EOFError, ValueError, SafetensorError) as error:
        raise ShardwiseError(f"{entry} cannot be read ({error}): delete it, and it is built again.") from error


def is_parquet(path: Path) -> bool:
    """Return whether a file is named as Parquet."""
    return path.suffix.lower() == ".parquet"


@contextmanager
def open_parquet(path: Path) -> Iterator[Any]:
    """Open a `pyarrow.parquet.ParquetFile`. A failure to read it, in the body too, raises a ShardwiseError."""
    import pyarrow as pa
    from pyarrow.parquet import ParquetFile

    try:
        with path.open("rb") as file:
            yield ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)  # or it reads a row group at once
    except pa.ArrowException as error:
        raise ShardwiseError(f"{path} is truncated, damaged or not a Parquet file.") from error
    except OSError as error:
        raise unreadable(path, error) from error


def require_all_shards(files: list[Path], split: str, place: Path | str) -> None:
    """Refuse a split's Parquet files if their names announce another number of them. The message names `place`."""
    if is_parquet(files[0]) and (shard := SHARD.search(files[0].name)) and len(files) != int(shard[1]):
        raise ShardwiseError(f"{place} holds {len(files)} of the {int(shard[1])} {split} Parquet files.")


def progress(items: Iterable[Any], unit: str, total: int | None = None) -> Iterable[Any]:
    """Show a progress bar over `items` on a terminal, once they have taken two seconds."""
    return tqdm(items, total=total, unit=unit, delay=2, leave=False, disable=None)
