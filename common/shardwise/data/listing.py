"""What a folder holds, without what operating systems and notebooks leave in it."""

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
    """In the order of their names."""
    try:
        with os.scandir(folder) as entries:
            wanted = [entry for entry in entries if entry.name[0] != "." and entry.name.lower() not in CLUTTER]
    except OSError as error:
        raise unreadable(folder, error) from error
    return sorted(wanted, key=lambda entry: entry.name)


def subfolders(folder: Path) -> list[Path]:
    return [folder / entry.name for entry in children(folder) if entry.is_dir()]


def walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[str]:
    """Files at any depth. Links are followed, unless they lead back to a folder above; broken ones count as files.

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
    """What the paths in a folder start with, which for the working folder is nothing."""
    return str(folder / "_")[:-1]


def unused(files: Iterable[str], used: Iterable[Path | str], root: Path) -> set[str]:
    """Return those of `root`'s files that are not `used`. A folder of which nothing is used stands for its files."""
    paths = set(map(str, used))
    if not (others := [file for file in files if file not in paths]):
        return set()
    folders = {Path(folder) for folder in {path.rpartition(os.sep)[0] for path in paths}} | {root}
    busy = {above for folder in folders for above in (folder, *folder.parents)}
    return {str(next(path for path in (Path(file), *Path(file).parents) if path.parent in busy)) for file in others}


def report_unused(paths: Iterable[Path | str], reason: str) -> None:
    """Name the files and folders that the user gave and that are not read. Every reader of a folder calls this."""
    names = sorted(str(path) for path in paths if not Path(path).name.lower().startswith(_DOCUMENTS))
    if names:
        more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
        logger.warning("Not using %s%s: %s.", ", ".join(names[:_MOST_NAMED]), more, reason)


def report_ignored_option(config: object, field: str, reason: str) -> None:
    """Warn if the dataclass's `field` is not at its default."""
    if (value := getattr(config, field)) != getattr(type(config), field):
        logger.warning("data.%s %s has no effect: %s.", field, value, reason)
