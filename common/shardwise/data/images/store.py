"""A source's images, decoded once into the cache, or left in their files if they are too many for memory."""

import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import xxhash
from tqdm import tqdm

from shardwise.cache import cache_folder, cached
from shardwise.data.images.format import ImageFormat
from shardwise.data.images.pixels import decode, dimensions, fit_arrays, kept_side
from shardwise.data.images.sets import Prepared, Stored
from shardwise.data.images.source import SPLITS, Contents, Files, Part, Source
from shardwise.data.listing import prefix, unreadable
from shardwise.errors import ShardwiseError

logger = logging.getLogger(__name__)

VERSION = 1  # part of the cache's names: raise it with any change to the pixels, the labels or their order
BLOCK_IMAGES = 256


def prepare(source: Source, format: ImageFormat, memory_gb: float) -> Prepared:
    source = replace(source, read=cache(source.read))
    stamp, sizes = _stamp_and_sizes(source.files)
    name = f"images/v{VERSION}-{stamp}"

    def fits(count: int, side: int) -> bool:
        needed = count * format.channels * side**2 / 1e9
        if needed > memory_gb and not source.can_stream:
            raise ShardwiseError(
                f"The {count:,} images in {Path(source.files[0]).parent} take at least {needed:.3g} GB, and "
                f"data.memory_gb is {memory_gb:g}. Raise it, or save them as a folder of class folders, which is "
                "streamed."
            )
        return needed <= memory_gb

    survey = cached(f"{name}-{format.size}.json", partial(_survey, source, format.size, fits))
    count, side = _from_cache(survey, lambda: json.loads(survey.read_text()))
    if not fits(count, side):
        return _streamed(source, sizes, format.channels, side)
    folder = cached(f"{name}-{format.channels}x{side}", partial(_decode_all, source, format.channels, side))
    return _from_cache(folder, lambda: _load(folder, format.channels, side))


def _stamp_and_sizes(files: Sequence[Path | str]) -> tuple[str, list[int]]:
    """The stamp changes when a file does, and costs no reading."""
    digest, sizes = xxhash.xxh3_128(), []
    start = "" if Path(files[0]).is_absolute() else prefix(Path.cwd())
    for file in files:
        try:
            stat = os.stat(file)  # noqa: PTH116 (a Path costs more than the call)
        except OSError as error:
            raise unreadable(file, error) from error
        digest.update(os.fsencode(f"{start}{file}\0{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}\0"))
        sizes.append(stat.st_size)
    return digest.hexdigest(), sizes


def _survey(source: Source, size: int, fits: Callable[[int, int], bool], path: Path) -> None:
    """Write down how many images there are, and the side at which they are kept."""
    parts = source.read().parts.values()
    count, side = sum(len(part.labels) for part in parts), 0
    for own in _progress((own for part in parts for own in _sides(part, size)), count):
        side = own if side in (0, own) else size
        # Files that will be streamed are all opened now, so that one which is no image does not end a long run.
        if fits(count, side) and side == size:
            break
    path.write_text(json.dumps([count, side]))


def _sides(part: Part, size: int) -> Iterable[int]:
    if isinstance(part.images, np.ndarray):
        return [kept_side(part.images.shape[3], part.images.shape[2], size)]
    return (kept_side(*dimensions(image), size) for image in part.images)


def _decode_all(source: Source, channels: int, side: int, folder: Path) -> None:
    logger.info("Decoding the images, once, into %s", cache_folder())
    contents = source.read()
    digest = _label_digest(contents)
    folder.mkdir()
    for split in filter(contents.parts.__contains__, SPLITS):
        part = contents.parts[split]
        np.save(folder / f"{split}-labels.npy", part.labels)
        with (folder / f"{split}.uint8").open("wb") as file:
            for block in _blocks(part, channels, side):
                digest.update(pixels := block.tobytes())
                file.write(pixels)
    about = {"classes": contents.classes, "splits": list(contents.parts), "digest": digest.hexdigest()}
    (folder / "about.json").write_text(json.dumps(about))


def _blocks(part: Part, channels: int, side: int) -> Iterator[np.ndarray]:
    if isinstance(part.images, np.ndarray):
        for start in range(0, len(part.images), BLOCK_IMAGES):
            yield fit_arrays(part.images[start : start + BLOCK_IMAGES], channels, side)
    else:
        for image in _progress(part.images, len(part.labels)):
            yield decode(image, channels, side)


def _load(folder: Path, channels: int, side: int) -> Prepared:
    about = json.loads((folder / "about.json").read_text())
    labels = {split: np.load(folder / f"{split}-labels.npy") for split in about["splits"]}
    images = {
        split: Stored(folder / f"{split}.uint8", (len(rows), channels, side, side)) for split, rows in labels.items()
    }
    return Prepared(about["classes"], images, labels, channels, side, about["digest"])


def _streamed(source: Source, sizes: list[int], channels: int, side: int) -> Prepared:
    contents = source.read()
    digest = _label_digest(contents)
    digest.update(json.dumps([sizes, [*map(os.path.basename, source.files)]]).encode())
    paths = {
        split: np.array([*map(os.fsencode, cast(Files, part.images).paths)]) for split, part in contents.parts.items()
    }
    labels = {split: part.labels for split, part in contents.parts.items()}
    return Prepared(contents.classes, paths, labels, channels, side, digest.hexdigest(), streamed=True)


def _label_digest(contents: Contents) -> xxhash.xxh3_128:
    labels = [contents.parts[split].labels.tolist() for split in SPLITS if split in contents.parts]
    return xxhash.xxh3_128(json.dumps([contents.classes, labels]).encode())


def _from_cache(entry: Path, read: Callable[[], Any]) -> Any:
    try:
        return read()
    except (OSError, EOFError, ValueError) as error:
        raise ShardwiseError(f"{entry} cannot be read ({error}): delete it, and it is built again.") from error


def _progress(images: Iterable[Any], count: int) -> Iterable[Any]:
    return tqdm(images, total=count, unit="image", delay=2, leave=False, disable=None)
