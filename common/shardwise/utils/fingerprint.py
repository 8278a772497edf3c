"""Content fingerprints: equal for the same values under any path, and remembered while their files are untouched."""

import json
import os
from collections.abc import Buffer, Callable, Iterable
from pathlib import Path
from typing import Any, Self

import xxhash

from shardwise.errors import ShardwiseError
from shardwise.utils.cache import cached

_BLOCK_BYTES = 1 << 20


class Fingerprint(str):
    """A fingerprint that format 1 computed in another way. `in_format_1` gives that one, to check a stored run."""

    in_format_1: Callable[[], str]

    def __new__(cls, text: str, in_format_1: Callable[[], str]) -> Self:
        fingerprint = super().__new__(cls, text)
        fingerprint.in_format_1 = in_format_1
        return fingerprint

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)


def fingerprint(parts: Iterable[Buffer | str]) -> str:
    """Hash texts and contiguous arrays, one after another. Put a length or a shape before a part whose size varies."""
    digest = xxhash.xxh3_128()
    for part in parts:
        digest.update(part.encode(errors="surrogateescape") if isinstance(part, str) else part)
    return f"xxh3-{digest.hexdigest()}"


def file_contents(files: Iterable[Path | str]) -> Iterable[Buffer | str]:
    """Yield each file's size and bytes, as parts for `fingerprint`."""
    for path in files:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (a Path costs more than a small file)
            yield f"\n{os.fstat(file.fileno()).st_size}\n"
            while block := file.read(_BLOCK_BYTES):
                yield block


def stamp(files: Iterable[Path | str]) -> str:
    """Hash the files' paths, sizes and times, without reading them. Any write changes it, and so does a copy."""

    def states() -> Iterable[str]:
        yield f"{Path.cwd()}\0" if not all(map(os.path.isabs, paths)) else ""
        for path in paths:
            try:
                status = os.stat(path)  # noqa: PTH116 (a Path costs more than the call)
            except OSError as error:
                raise ShardwiseError(f"{path} cannot be read: {error.strerror or error}.") from error
            yield f"{path}\0{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}\0"

    paths = list(files)
    return fingerprint(states()).removeprefix("xxh3-")


def remembered(key: object, measure: Callable[[], Any]) -> Any:
    """Return the JSON value that `measure` gives, computing it once for all ranks and runs.

    `key`'s repr must cover all that the value depends on: the `stamp` of the files, and the choice of what is read.
    """
    path = cached(
        f"fingerprints/{fingerprint([repr(key)])}.json", lambda draft: draft.write_text(json.dumps(measure()))
    )
    return json.loads(path.read_bytes())
