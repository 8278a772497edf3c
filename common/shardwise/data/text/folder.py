"""Finding a folder's training, validation and test files by their names."""

import re
from pathlib import Path

from shardwise.data.text.corpus import SPLITS, Split
from shardwise.errors import ShardwiseError

NAMES: dict[Split, tuple[str, ...]] = {
    "train": ("train", "training"),
    "validation": ("valid", "validation", "val", "dev"),
    "test": ("test", "testing"),
}
SUFFIXES = ("txt", "text", "tokens", "raw", "parquet")
_SPLIT_BY_NAME = {name: split for split, names in NAMES.items() for name in names}
_SHARD = re.compile(r"(.*)-[0-9]+-of-([0-9]+)\.parquet", re.IGNORECASE)


def find_files(folder: Path) -> dict[Split, list[Path]]:
    """One file a split, or all the shards of one Parquet table in their order."""
    try:
        paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
        files = [path for path in paths if not path.is_dir()]
    except FileNotFoundError as error:
        raise ShardwiseError(f"data.path {folder} does not exist.") from error
    except NotADirectoryError as error:
        raise ShardwiseError(
            f"data.path {folder} is not a folder: give the folder that holds train.txt, valid.txt and test.txt."
        ) from error
    except OSError as error:
        raise ShardwiseError(f"data.path {folder} cannot be read: {error.strerror}.") from error
    found = {split: [path for path in files if _split_of(path) == split] for split in SPLITS}
    if missing := [f"{NAMES[split][0]}.txt" for split in SPLITS if not found[split]]:
        names = [path.name + "/" * path.is_dir() for path in paths[:8]] + ["..."] * (len(paths) > 8)
        raise ShardwiseError(
            f"data.path {folder} has no {' or '.join(missing)}; it holds {', '.join(names) or 'nothing'}. It needs "
            "one file for each of train, valid and test, named like train.txt, wiki.train.tokens or train.parquet."
        )
    for split in SPLITS:
        _require_one_text(folder, split, found[split])
    return found


def _split_of(path: Path) -> Split | None:
    name = path.name.lower()
    _, dot, suffix = name.rpartition(".")
    if dot and suffix not in SUFFIXES and suffix not in _SPLIT_BY_NAME:
        return None
    return next((_SPLIT_BY_NAME[part] for part in reversed(re.split(r"[-_. ]", name)) if part in _SPLIT_BY_NAME), None)


def _require_one_text(folder: Path, split: Split, files: list[Path]) -> None:
    tables = {shard.groups() if (shard := _SHARD.fullmatch(path.name)) else (path.name, "1") for path in files}
    if len(tables) > 1:
        names = ", ".join(path.name for path in files)
        raise ShardwiseError(f"data.path {folder} holds several {split} texts ({names}): keep one, or join them.")
    _, shards = tables.pop()
    if len(files) != int(shards):
        raise ShardwiseError(f"data.path {folder} holds {len(files)} of the {int(shards)} {split} Parquet files.")
