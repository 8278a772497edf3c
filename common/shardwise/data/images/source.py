"""The types in which every image reader returns its images, labels and class names."""

import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from shardwise.data.images.pixels import Encoded
from shardwise.data.splits import Split
from shardwise.errors import ShardwiseError

MAX_CLASSES = 100_000
MAX_ARRAY_BYTES = 4 << 30  # of an IDX file or a CIFAR batch, which is read whole


@dataclass(frozen=True)
class Files:
    """Images that each have a file of their own."""

    paths: list[str]

    def __iter__(self) -> Iterator[Encoded]:
        return map(Encoded, self.paths)


@dataclass(frozen=True)
class SplitData:
    """The images and labels of one split, as the user's files have them."""

    images: np.ndarray | Iterable[Encoded]
    """uint8 [N,C,H,W], or images yet to be decoded, which can be gone through more than once."""
    labels: np.ndarray
    origin: Path
    """The file or folder that error messages name."""


@dataclass(frozen=True)
class Contents:
    """The class names and splits that a source holds. Creating it checks the labels against the classes."""

    classes: list[str]
    parts: dict[Split, SplitData]
    """Always has "train"."""
    unlabelled: Sequence[str] = ()
    """Files that are left out because their labels are withheld."""

    def __post_init__(self) -> None:
        train = self.parts["train"]
        for part in self.parts.values():
            if not len(part.labels):
                raise ShardwiseError(f"{part.origin} holds no images.")
            if (wrong := part.labels[(part.labels < 0) | (part.labels >= len(self.classes))]).size:
                raise ShardwiseError(f"{part.origin} has the label {wrong[0]}, which is not one of the classes.")
            if (unseen := np.setdiff1d(part.labels, train.labels)).size:
                raise unseen_class(part.origin, self.classes[unseen[0]], train.origin)
        if not 2 <= len(self.classes) <= MAX_CLASSES:
            raise ShardwiseError(f"{train.origin} needs from 2 to {MAX_CLASSES:,} classes, not {len(self.classes):,}.")


@dataclass(frozen=True)
class Source:
    """A data set's files, and a function that reads them, which is not called if the cache has their pixels."""

    files: Sequence[Path | str]
    read: Callable[[], Contents]
    can_stream: bool = False
    """Whether each image is a file of its own."""


def class_key(name: str) -> str:
    """Return a class's name in one Unicode form: macOS saves an accented letter as two characters, others as one."""
    return unicodedata.normalize("NFC", name)


def numbered_classes(train: SplitData) -> list[str]:
    """Return "0", "1", ... as the class names of labels that have none."""
    largest = int(train.labels.max(initial=0))
    if largest >= MAX_CLASSES:
        raise ShardwiseError(f"{train.origin} has the label {largest:,}: number the classes from 0, or name them.")
    return [str(label) for label in range(largest + 1)]


def unseen_class(origin: Path, name: str, train: Path) -> ShardwiseError:
    """Return the error for a class that has validation or test images, but no training images."""
    return ShardwiseError(f"{origin} has images of the class {name!r}, but {train} has none to learn it from.")
