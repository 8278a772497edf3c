"""Tell from the names of its files whether a path holds class folders, Parquet, IDX or CIFAR-10's batches."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import filterfalse, islice
from pathlib import Path

from shardwise.data.images import cifar
from shardwise.data.images.folders import folder_source
from shardwise.data.images.idx import idx_source, is_idx
from shardwise.data.images.parquet import parquet_source
from shardwise.data.images.pixels import is_image
from shardwise.data.images.source import Source
from shardwise.data.images.stock import StandardSet
from shardwise.data.listing import report_unused, unused, walk
from shardwise.data.reading import is_parquet
from shardwise.data.splits import by_split, usual_split
from shardwise.errors import ShardwiseError

MAX_FILES = 2_000_000  # every rank lists them all
LAYOUTS = "a folder of class folders, of Parquet files, of MNIST's IDX files or of CIFAR-10's batches"


def find_source(path: Path, stock: StandardSet) -> Source:
    """Return the source for the images at `path`, and warn of the files that it leaves out."""
    if not path.exists():
        raise ShardwiseError(f"data.path {path} does not exist.")
    if not path.is_dir():
        return _single_file(path)
    files = list(islice(walk(path), MAX_FILES + 1))
    if len(files) > MAX_FILES:
        raise ShardwiseError(f"data.path {path} holds more than the limit of {MAX_FILES:,} files.")
    source = _folder_source(path, files, stock)
    if len(source.files) < len(files):
        # torchvision keeps the packed files beside the unpacked ones.
        packed = {f"{file}.gz" for file in source.files[:4]} | {str(path / cifar.ARCHIVE)}
        others = unused((file for file in files if file not in packed), source.files, path)
        report_unused(others, "not among the images or tables of train, val and test")
    return source


def _folder_source(path: Path, files: list[str], stock: StandardSet) -> Source:
    images = list(filter(is_image, files))
    others = [Path(file) for file in filterfalse(is_image, files)]
    if source := _torchvision_source(path, others, stock):
        return source
    names = {file: file.relative_to(path).as_posix() for file in filter(is_parquet, others)}
    tables = by_split(names)
    if "train" in tables and (not images or usual_split(names[tables["train"][0]])):
        return parquet_source(tables)
    if images:
        return folder_source(path, images)
    if names and not tables:
        return parquet_source({"train": list(names)})
    if tables:
        found = ", ".join(names[paths[0]] for paths in tables.values())
        raise ShardwiseError(f"data.path {path} has {found} but no training table: name that train.parquet.")
    raise ShardwiseError(f"data.path {path} holds no training images. It must be {LAYOUTS}.")


def _single_file(path: Path) -> Source:
    if path.is_file() and is_parquet(path):
        return parquet_source({"train": [path]})
    if path.is_file() and path.name.endswith((".tar.gz", ".tgz", ".tar")):
        return cifar.archive_source(path)
    raise ShardwiseError(f"data.path {path} is neither a Parquet file nor {cifar.ARCHIVE}. Give {LAYOUTS}.")


def _torchvision_source(root: Path, files: list[Path], stock: StandardSet) -> Source | None:
    """Return the source for IDX or CIFAR files, if any. Of several sets, the recipe's own is chosen."""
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
