"""List the user's folders without hidden and system files, and warn of files and options that go unused."""

import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from shardwise.data.reading import unreadable

logger = logging.getLogger("shardwise.unused")  # not under shardwise.data, which every rank may log to

CLUTTER = ("__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini")
_DOCUMENTS = ("readme", "license", "licence", "citation")
_MOST_NAMED = 5


def children(folder: Path) -> list[os.DirEntry[str]]:
    """Return a folder's entries sorted by name, without hidden and system files."""
    try:
        with os.scandir(folder) as entries:
            wanted = [entry for entry in entries if entry.name[0] != "." and entry.name.lower() not in CLUTTER]
    except OSError as error:
        raise unreadable(folder, error) from error
    return sorted(wanted, key=lambda entry: entry.name)


def subfolders(folder: Path) -> list[Path]:
    """Return the folders among `children`."""
    return [folder / entry.name for entry in children(folder) if entry.is_dir()]


def walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[str]:
    """Yield the files at any depth. Links are followed unless they lead back up; broken ones count as files.

    They are strings, since a Path costs several times as much as listing its file does.
    """
    if (real := folder.resolve()) in above:
        return
    start = prefix(folder)
    for entry in children(folder):
        if entry.is_dir():
            yield from walk(folder / entry.name, (*above, real))
        elif entry.is_file() or entry.is_symlink():
            yield start + entry.name


def prefix(folder: Path) -> str:
    """Return the string that the paths in a folder start with, which is empty for the working folder."""
    return str(folder / "_")[:-1]


def unused(files: Iterable[str], used: Iterable[Path | str], root: Path) -> set[str]:
    """Return the files under `root` that are not `used`. A wholly unused folder is given in place of its files."""
    paths = set(map(str, used))
    if not (others := [file for file in files if file not in paths]):
        return set()
    folders = {Path(folder) for folder in {path.rpartition(os.sep)[0] for path in paths}} | {root}
    busy = {above for folder in folders for above in (folder, *folder.parents)}
    return {str(next(path for path in (Path(file), *Path(file).parents) if path.parent in busy)) for file in others}


def report_unused(paths: Iterable[Path | str], reason: str) -> None:
    """Warn that the given files or folders are not read. READMEs and licences are not mentioned."""
    names = sorted(str(path) for path in paths if not Path(path).name.lower().startswith(_DOCUMENTS))
    if names:
        more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
        logger.warning("Not using %s%s: %s.", ", ".join(names[:_MOST_NAMED]), more, reason)


def report_ignored_option(config: object, field: str, reason: str) -> None:
    """Warn that a `--data.*` option has no effect, unless it is at its default."""
    if (value := getattr(config, field)) != getattr(type(config), field):
        logger.warning("data.%s %s has no effect: %s.", field, value, reason)
