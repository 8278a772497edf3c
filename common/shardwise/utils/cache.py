"""Files and folders that are built once and shared by every rank and run."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from shardwise.errors import ShardwiseError
from shardwise.utils.files import flush_to_disk


def cache_folder() -> Path:
    """Return SHARDWISE_CACHE, or else the user's cache folder."""
    return Path(os.environ.get("SHARDWISE_CACHE") or user_cache_path("shardwise")).expanduser()


def cached(name: str, build: Callable[[Path], object]) -> Path:
    """Return the path of the file or folder `name` in the cache, such as "darcy/zenodo-16".

    If it is missing, one process calls `build` with a path at which to create it, and the others wait.
    It appears whole or not at all. `name` must spell out all that the contents depend on.
    """
    entry = cache_folder() / name
    try:
        if not entry.exists():  # a hit takes no lock, so a filled cache may be read-only
            entry.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(entry.with_name(f".{entry.name}.lock")):
                if not entry.exists():
                    _build_and_publish(entry, build)
    except OSError as error:
        raise ShardwiseError(
            f"Cannot build {entry}: {error}. To use another cache folder, set SHARDWISE_CACHE."
        ) from error
    return entry


def _build_and_publish(entry: Path, build: Callable[[Path], object]) -> None:
    staging = entry.with_name(f".{entry.name}.partial")
    shutil.rmtree(staging, ignore_errors=True)  # left by a builder that was killed
    staging.mkdir()
    try:
        draft = staging / entry.name
        build(draft)
        for path in staging.rglob("*"):
            flush_to_disk(path)
        draft.rename(entry)
        flush_to_disk(entry.parent)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
