"""Read Parquet tables of encoded images, as the Hugging Face hub has them."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from shardwise.data.images.pixels import Encoded
from shardwise.data.images.source import Contents, Source, SplitData, class_key, numbered_classes, unseen_class
from shardwise.data.reading import open_parquet, require_all_shards
from shardwise.data.splits import Split
from shardwise.errors import ShardwiseError

IMAGE_COLUMNS = ("img", "image")
LABEL_COLUMNS = ("label", "labels", "fine_label")
BLOCK_ROWS = 64
UNLABELLED = -1  # the hub's mark for a test set whose labels are withheld


@dataclass(frozen=True)
class Rows:
    """The encoded images in some Parquet files, read a few rows at a time."""

    files: list[Path]

    def __iter__(self) -> Iterator[Encoded]:
        for path in self.files:
            with open_parquet(path) as table:
                batches = table.iter_batches(BLOCK_ROWS, columns=[_column(table, IMAGE_COLUMNS, path)])
                for row, value in enumerate(value for batch in batches for value in batch[0].to_pylist()):
                    data = value.get("bytes") if isinstance(value, dict) else value
                    if not isinstance(data, bytes):
                        raise ShardwiseError(f"{path}#{row} does not hold the bytes of an image file.")
                    yield Encoded(f"{path}#{row}", data)


def parquet_source(files: dict[Split, list[Path]]) -> Source:
    """Return the source for each split's Parquet files."""
    for split, paths in files.items():
        if others := [path for path in paths if path.parent != paths[0].parent]:
            raise ShardwiseError(f"{paths[0]} and {others[0]} are two {split} tables: give the folder of one of them.")
        require_all_shards(paths, split, paths[0].parent)
    return Source([path for paths in files.values() for path in paths], lambda: _read(files))


def _read(files: dict[Split, list[Path]]) -> Contents:
    first = files["train"][0]
    values = {split: [label for path in paths for label in _labels(path)] for split, paths in files.items()}
    withheld = [split for split, labels in values.items() if split != "train" and set(labels) == {UNLABELLED}]
    values = {split: labels for split, labels in values.items() if split not in withheld}
    spellings: dict[str, str] = {}
    for name in sorted({label for label in values["train"] if isinstance(label, str)}):
        spellings.setdefault(class_key(name), name)
    classes = _class_names(first) or list(spellings.values())
    numbers = {class_key(name): number for number, name in enumerate(classes)}
    parts = {}
    for split, labels in values.items():
        origin = files[split][0]
        if unseen := [label for label in labels if isinstance(label, str) and class_key(label) not in numbers]:
            raise unseen_class(origin, unseen[0], first)
        numbered = [numbers[class_key(label)] if isinstance(label, str) else label for label in labels]
        parts[split] = SplitData(Rows(files[split]), np.array(numbered).astype(np.int64), origin)
    unlabelled = [path.name for split in withheld for path in files[split]]
    return Contents(classes or numbered_classes(parts["train"]), parts, unlabelled)


def _labels(path: Path) -> list[int | str]:
    """Return a file's labels, as names if it has them, since two files may number the same classes differently."""
    with open_parquet(path) as table:
        _column(table, IMAGE_COLUMNS, path)
        labels = table.read([_column(table, LABEL_COLUMNS, path)])[0].to_pylist()
    for row, label in enumerate(labels):
        if not isinstance(label, int | str):
            raise ShardwiseError(f"{path}#{row} has the label {label!r}: it must be a whole number or a name.")
    names: dict[int | str, str] = dict(enumerate(_class_names(path)))
    return [names.get(label, label) for label in labels]


def _class_names(path: Path) -> list[str]:
    with open_parquet(path) as table:
        column, metadata = _column(table, LABEL_COLUMNS, path), table.schema_arrow.metadata
    try:
        return [str(name) for name in json.loads(metadata[b"huggingface"])["info"]["features"][column]["names"]]
    except (KeyError, TypeError, ValueError):
        return []


def _column(table: Any, names: tuple[str, ...], path: Path) -> str:
    present = table.schema_arrow.names
    if found := [name for name in names if name in present]:
        return found[0]
    raise ShardwiseError(f"{path} needs a column named {' or '.join(names)}; its columns are {present}.")
