"""Paths as users give them, and writes that survive a crash: a reader sees the old file or the new, never a part."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from shardwise.errors import ShardwiseError


def expand_home(path: object, option: str) -> Path:
    """Return a user's path with its ~ expanded. A refusal begins with `option`, which says where it was given."""
    if not isinstance(path, str | os.PathLike) or path == "" or "\0" in str(path):
        raise ShardwiseError(f"{option} {path!r} is not a path.")
    try:
        return Path(path).expanduser()
    except RuntimeError as error:
        raise ShardwiseError(f"{option} {path} starts with an unknown home folder.") from error


def flush_to_disk(path: Path) -> None:
    """Flush a file's contents, or a folder's list of names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which takes the place of `path` once the body has succeeded."""
    draft = path.with_name(f".{path.name}.partial")
    try:
        yield draft
        flush_to_disk(draft)
        draft.replace(path)
        flush_to_disk(path.parent)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text atomically."""
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    """Write indented JSON atomically."""
    write_text(path, json.dumps(value, indent=2, default=str) + "\n")
