"""Telling from the names of its files which layout a path has."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import filterfalse, islice
from pathlib import Path

from shardwise.data.images import cifar
from shardwise.data.images.folders import folder_source
from shardwise.data.images.idx import idx_source, is_idx
from shardwise.data.images.parquet import is_parquet, parquet_source, split_of
from shardwise.data.images.pixels import is_image
from shardwise.data.images.source import Source, Split
from shardwise.data.images.stock import Stock
from shardwise.data.listing import walk
from shardwise.errors import ShardwiseError

MAX_FILES = 2_000_000  # every rank lists them all
LAYOUTS = "a folder of class folders, of Parquet files, of MNIST's IDX files or of CIFAR-10's batches"


def find_source(path: Path, stock: Stock) -> Source:
    if not path.exists():
        raise ShardwiseError(f"data.path {path} does not exist.")
    if not path.is_dir():
        return _single_file(path)
    files = list(islice(walk(path), MAX_FILES + 1))
    if len(files) > MAX_FILES:
        raise ShardwiseError(f"data.path {path} holds more than the limit of {MAX_FILES:,} files.")
    images = list(filter(is_image, files))
    others = [Path(file) for file in filterfalse(is_image, files)]
    if source := _torchvision_source(path, others, stock):
        return source
    tables: dict[Split | None, list[Path]] = defaultdict(list)
    for file in filter(is_parquet, others):
        tables[split_of(file, path)].append(file)
    if "train" in tables:
        return parquet_source({split: paths for split, paths in tables.items() if split})
    if images:
        return folder_source(path, images)
    if list(tables) == [None]:
        return parquet_source({"train": tables[None]})
    raise ShardwiseError(f"data.path {path} holds no training images. It must be {LAYOUTS}.")


def _single_file(path: Path) -> Source:
    if path.is_file() and is_parquet(path):
        return parquet_source({"train": [path]})
    if path.is_file() and path.name.endswith((".tar.gz", ".tgz", ".tar")):
        return cifar.archive_source(path)
    raise ShardwiseError(f"data.path {path} is neither a Parquet file nor {cifar.ARCHIVE}. Give {LAYOUTS}.")


def _torchvision_source(root: Path, files: list[Path], stock: Stock) -> Source | None:
    """One root often holds several of torchvision's sets. The recipe's own is then the one meant."""
    idx = _by_folder(filter(is_idx, files))
    batches = _by_folder(file for file in files if file.name in cifar.NAMES)
    cifars = [*batches] or [file for file in files if file.name == cifar.ARCHIVE]
    own = cifars if stock.name == "CIFAR-10" else [folder for folder in idx if folder.parent.name == stock.name]
    places = own or [*idx, *cifars]
    if not places:
        return None
    if len(places) > 1:
        raise ShardwiseError(f"data.path {root} holds several sets: give one, such as {places[0]} or {places[1]}.")
    if (place := places[0]) not in cifars:
        return idx_source(idx[place])
    return cifar.batch_source(batches[place]) if batches else cifar.archive_source(place)


def _by_folder(files: Iterable[Path]) -> dict[Path, list[Path]]:
    folders = defaultdict(list)
    for file in files:
        folders[file.parent].append(file)
    return folders
