"""Which runs the paths on a command line stand for, and what to call them."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from shardwise.errors import ShardwiseError
from shardwise.run.folder import RunFolder

_DEEPEST = 3  # runs/SWEEP/VARIANT/SEED, without walking through all of a home folder


def find_runs(paths: Sequence[Path]) -> dict[str, Path]:
    """By name, in the order given. A run that is reached twice counts once."""
    found: dict[Path, Path] = {}
    for given in paths:
        path = Path(os.path.expanduser(given))  # noqa: PTH111 (Path's own raises for an unknown ~user)
        if not path.is_dir():
            raise ShardwiseError(f"{path} {'is a file, not a run folder' if path.exists() else 'does not exist'}.")
        runs = _runs_in(path, _DEEPEST)
        if not runs:
            raise ShardwiseError(f"{path} is not a run folder, and holds none.")
        for run in runs:
            found.setdefault(run.resolve(), run)
    folders = list(found.values())
    if not folders:
        raise ShardwiseError("There are no runs to compare.")
    if len(folders) == 1 and not any(folders[0].iterdir()):
        raise ShardwiseError(f"{folders[0]} is empty: it is not a run folder, and holds none.")
    return dict(zip(_names(folders), folders, strict=True))


def _runs_in(path: Path, depth: int) -> list[Path]:
    if RunFolder(path).has_records():
        return [path]
    entries = sorted((entry for entry in path.iterdir() if not entry.name.startswith(".")), key=_natural_order)
    if not entries or (len(entries) == 1 and entries[0].suffix == ".log"):  # refused before its start
        return [path]
    folders = [entry for entry in entries if depth and entry.is_dir() and os.access(entry, os.R_OK | os.X_OK)]
    runs = [run for folder in folders for run in _runs_in(folder, depth - 1)]
    # Further down, an empty folder is taken for a run only in the company of a real one.
    return runs if depth == _DEEPEST or any(RunFolder(run).has_records() for run in runs) else []


def _natural_order(path: Path) -> list[str | int]:
    """seed-2 before seed-10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", path.name))]


def _names(folders: list[Path]) -> list[str]:
    """The folder's name, with as many of its parents as it takes to tell it from the others."""
    parts = [(folder.resolve() if folder.name in ("", "..") else folder.absolute()).parts for folder in folders]
    names = [path[-1] for path in parts]
    for length in range(2, max(map(len, parts)) + 1):
        uses = Counter(names)
        names = [str(Path(*p[-length:])) if uses[name] > 1 else name for name, p in zip(names, parts, strict=True)]
    return names
