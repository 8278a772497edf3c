"""Finding a folder's training, validation and test files by their names."""

import re
from pathlib import Path

from shardwise.data.listing import children, report_unused
from shardwise.data.splits import SPLITS, Split, by_split, split_of
from shardwise.errors import ShardwiseError

SUFFIXES = ("txt", "text", "tokens", "raw", "parquet")
_SHARD = re.compile(r"(.*)-[0-9]+-of-([0-9]+)\.parquet", re.IGNORECASE)


def find_files(folder: Path) -> dict[Split, list[Path]]:
    """One file a split, or all the shards of one Parquet table in their order."""
    if not folder.exists():
        raise ShardwiseError(f"data.path {folder} does not exist.")
    if not folder.is_dir():
        raise ShardwiseError(
            f"data.path {folder} is not a folder: give the folder that holds train.txt, valid.txt and test.txt."
        )
    paths = [folder / entry.name for entry in children(folder)]
    found = by_split({path: path.name for path in paths if _may_be_text(path)})
    if missing := [f"{split.removesuffix('ation')}.txt" for split in SPLITS if split not in found]:
        names = [path.name + "/" * path.is_dir() for path in paths[:8]] + ["..."] * (len(paths) > 8)
        raise ShardwiseError(
            f"data.path {folder} has no {' or '.join(missing)}; it holds {', '.join(names) or 'nothing'}. It needs "
            "one file for each of train, valid and test, named like train.txt, wiki.train.tokens or train.parquet."
        )
    for split in SPLITS:
        _require_one_text(folder, split, found[split])
    report_unused(set(paths).difference(*found.values()), "not the train, valid or test text")
    return {split: found[split] for split in SPLITS}


def _may_be_text(path: Path) -> bool:
    suffix = path.suffix[1:].lower()
    return not path.is_dir() and (not suffix or suffix in SUFFIXES or split_of(suffix) is not None)


def _require_one_text(folder: Path, split: Split, files: list[Path]) -> None:
    tables = {shard.groups() if (shard := _SHARD.fullmatch(path.name)) else (path.name, "1") for path in files}
    if len(tables) > 1:
        names = ", ".join(path.name for path in files)
        raise ShardwiseError(f"data.path {folder} holds several {split} texts ({names}): keep one, or join them.")
    _, shards = tables.pop()
    if len(files) != int(shards):
        raise ShardwiseError(f"data.path {folder} holds {len(files)} of the {int(shards)} {split} Parquet files.")
