"""Decode a source's images once into the cache, or stream them from their files if they do not fit in memory."""

import json
import logging
import os
from collections.abc import Buffer, Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import chain
from math import prod
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

from shardwise.data.images.pixels import (
    USUAL_WHITES,
    Encoded,
    WhiteLevels,
    decode,
    dimensions,
    fit_arrays,
    stored_side,
    training_whites,
)
from shardwise.data.images.source import Contents, Files, Source, SplitData
from shardwise.data.images.transform import ImageFormat
from shardwise.data.listing import report_unused
from shardwise.data.reading import progress, reading_cache
from shardwise.data.splits import SPLITS, Split
from shardwise.errors import ShardwiseError
from shardwise.utils.cache import cache_folder, cached
from shardwise.utils.fingerprint import Fingerprint, file_contents, fingerprint, remembered, stamp

logger = logging.getLogger(__name__)

GATHERED_BYTES = 16 << 20
VERSION = 2  # part of the cache's names: raise it with any change to the pixels, the labels or their order
BLOCK_IMAGES = 256


class CachedPixels:
    """A cached file of uint8 [N,C,side,side], from which rows are copied into memory."""

    def __init__(self, path: Path, shape: tuple[int, ...]) -> None:
        self._path, self._shape = path, shape
        self._mapped()  # fails now if the file is short

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        images = np.empty((len(rows), *self._shape[1:]), np.uint8)
        step = max(1, GATHERED_BYTES // prod(self._shape[1:]))
        for start in range(0, len(rows), step):
            # Mapped anew, or the file's pages would stay resident beside their copy.
            images[start : start + step] = self._mapped()[rows[start : start + step]]
        return images

    def _mapped(self) -> np.ndarray:
        return np.memmap(self._path, mode="r", shape=self._shape)


@dataclass(frozen=True)
class PreparedImages:
    """A source's splits, ready to be made into data sets, before any images are held out."""

    classes: list[str]
    images: Mapping[Split, np.ndarray | CachedPixels]
    """uint8 [N,C,side,side] or, if `streamed`, the files' paths."""
    labels: dict[Split, np.ndarray]
    channels: int
    side: int
    digest: str
    streamed: bool = False
    whites: dict[str, float] = field(default_factory=dict)

    def dataset(self, split: Split, rows: np.ndarray) -> "TensorDataset | StreamedImages":
        """Return the data set of some rows of a split."""
        images, labels = self.images[split][rows], torch.from_numpy(self.labels[split][rows])
        if self.streamed:
            return StreamedImages(images, labels, self.channels, self.side, self.whites)
        return TensorDataset(torch.from_numpy(images), labels, torch.arange(len(rows)))


class StreamedImages(Dataset):
    """A data set that decodes each image file when it is asked for.

    `paths` is an array of bytes, since a worker would copy a list's pages just by counting references to its items.
    """

    def __init__(self, paths: np.ndarray, labels: Tensor, channels: int, side: int, whites: dict[str, float]) -> None:
        self._paths, self._labels, self._channels, self._side, self._whites = paths, labels, channels, side, whites

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor, Tensor]:
        pixels = decode(Encoded(os.fsdecode(self._paths[index])), self._channels, self._side, self._whites)
        return torch.from_numpy(pixels.copy()), self._labels[index], torch.tensor(index)


def prepare(source: Source, format: ImageFormat, memory_gb: float) -> PreparedImages:
    """Return a source's images: decoded, if they take no more than `memory_gb`, or else as files to stream."""
    source = replace(source, read=cache(source.read))
    name = f"images/v{VERSION}-{stamp(source.files)}"

    def fits(count: int, side: int) -> bool:
        needed = count * format.channels * side**2 / 1e9
        if needed > memory_gb and not source.can_stream:
            raise ShardwiseError(
                f"The {count:,} images in {Path(source.files[0]).parent} take at least {needed:.3g} GB, and "
                f"data.memory_gb is {memory_gb:g}. Raise it, or save them as a folder of class folders, which is "
                "streamed."
            )
        return needed <= memory_gb

    sizes_file = cached(f"{name}-{format.size}.json", partial(_write_count_and_side, source, format.size, fits))
    with reading_cache(sizes_file):
        count, side = json.loads(sizes_file.read_text())
    if not fits(count, side):
        return _streamed(source, name, format.channels, side)
    folder = cached(f"{name}-{format.channels}x{side}", partial(_decode_all, source, format.channels, side))
    with reading_cache(folder):
        return _load(folder, format.channels, side)


def _write_count_and_side(source: Source, size: int, fits: Callable[[int, int], bool], path: Path) -> None:
    """Write to `path` how many images there are, and the side at which they are stored."""
    parts = source.read().parts.values()
    count, side = sum(len(part.labels) for part in parts), 0
    for own in progress((own for part in parts for own in _sides(part, size)), "image", count):
        side = own if side in (0, own) else size
        fits(count, side)  # refuses a set that is too large before all of it is opened
        if side == size:
            break
    path.write_text(json.dumps([count, side]))


def _sides(part: SplitData, size: int) -> Iterable[int]:
    if isinstance(part.images, np.ndarray):
        return [stored_side(part.images.shape[3], part.images.shape[2], size)]
    return (stored_side(*dimensions(image), size) for image in part.images)


def _decode_all(source: Source, channels: int, side: int, folder: Path) -> None:
    logger.info("Decoding the images, once, into %s", cache_folder())
    contents = source.read()
    whites = WhiteLevels(partial(_whites, contents))
    folder.mkdir()

    def written() -> Iterator[bytes | str]:
        yield _labels_text(contents)
        for split in filter(contents.parts.__contains__, SPLITS):
            part = contents.parts[split]
            np.save(folder / f"{split}-labels.npy", part.labels)
            with (folder / f"{split}.uint8").open("wb") as file:
                for block in _blocks(part, channels, side, whites):
                    file.write(pixels := block.tobytes())
                    yield pixels

    about = {"digest": _digest(written()), "classes": contents.classes, "splits": list(contents.parts)}
    (folder / "about.json").write_text(json.dumps({**about, "whites": whites, "unlabelled": contents.unlabelled}))


def _whites(contents: Contents) -> dict[str, float]:
    parts = [part for part in contents.parts.values() if not isinstance(part.images, np.ndarray)]
    return training_whites(*(progress(part.images, "image", len(part.labels)) for part in parts))


def _blocks(part: SplitData, channels: int, side: int, whites: Mapping[str, float]) -> Iterator[np.ndarray]:
    if isinstance(part.images, np.ndarray):
        for start in range(0, len(part.images), BLOCK_IMAGES):
            yield fit_arrays(part.images[start : start + BLOCK_IMAGES], channels, side)
    else:
        for image in progress(part.images, "image", len(part.labels)):
            yield decode(image, channels, side, whites)


def _load(folder: Path, channels: int, side: int) -> PreparedImages:
    about = json.loads((folder / "about.json").read_text())
    labels = {split: np.load(folder / f"{split}-labels.npy") for split in about["splits"]}
    images = {
        split: CachedPixels(folder / f"{split}.uint8", (len(rows), channels, side, side))
        for split, rows in labels.items()
    }
    report_unused(about["unlabelled"], "the labels are withheld")
    return PreparedImages(about["classes"], images, labels, channels, side, about["digest"], whites=about["whites"])


def _streamed(source: Source, name: str, channels: int, side: int) -> PreparedImages:
    contents = source.read()
    files = {split: cast(Files, contents.parts[split].images).paths for split in SPLITS if split in contents.parts}

    def measure() -> tuple[dict[str, float], str]:
        logger.info("Reading the images, once, to check and fingerprint them")
        whites = _whites(contents)  # this opens every file, so that one which is no image does not end a long run
        everything = progress(chain.from_iterable(files.values()), "image", len(source.files))
        return whites, _digest(chain([_labels_text(contents), *files], file_contents(everything)))

    def in_format_1() -> str:
        sizes, names = [*map(os.path.getsize, source.files)], [*map(os.path.basename, source.files)]
        return _digest([_labels_text(contents), json.dumps([sizes, names])])

    whites, digest = remembered(name, measure)
    if USUAL_WHITES.issuperset(whites.items()):  # format 1 read other ranges as other pixels
        digest = Fingerprint(digest, in_format_1)
    paths = {split: np.array([*map(os.fsencode, paths)]) for split, paths in files.items()}
    labels = {split: part.labels for split, part in contents.parts.items()}
    return PreparedImages(contents.classes, paths, labels, channels, side, digest, streamed=True, whites=whites)


def _labels_text(contents: Contents) -> str:
    labels = [contents.parts[split].labels.tolist() for split in SPLITS if split in contents.parts]
    return json.dumps([contents.classes, labels])


def _digest(parts: Iterable[Buffer | str]) -> str:
    return fingerprint(parts).removeprefix("xxh3-")
