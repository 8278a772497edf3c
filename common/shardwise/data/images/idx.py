"""Read MNIST's IDX files, gzipped or not."""

import gzip
import re
import struct
import zlib
from collections.abc import Iterator
from math import prod
from pathlib import Path

import numpy as np

from shardwise.data.images.source import MAX_ARRAY_BYTES, Contents, Source, SplitData, numbered_classes
from shardwise.data.reading import unreadable
from shardwise.data.splits import Split
from shardwise.errors import ShardwiseError

BLOCK_BYTES = 1 << 22
FASHION = ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]
_NAME = re.compile(r"[-.](idx[13]-ubyte|idx)(\.gz)?$", re.IGNORECASE)
_STEMS: dict[Split, str] = {"train": "train", "test": "(t10k|test)"}


def is_idx(path: Path) -> bool:
    """Return whether a file is named as MNIST's are."""
    return bool(_NAME.search(path.name))


def idx_source(files: list[Path]) -> Source:
    """Return the source for the IDX files of one folder."""
    pairs = {
        split: (_one(files, f"{stem}-images"), _one(files, f"{stem}-labels"))
        for split, stem in _STEMS.items()
        if split == "train" or any(re.search(f"{stem}-", file.name.lower()) for file in files)
    }

    def read() -> Contents:
        parts = {split: _read_part(*pair) for split, pair in pairs.items()}
        classes = numbered_classes(parts["train"])
        # Its files have MNIST's names, so only the folder tells the two apart.
        is_fashion = "fashion" in "/".join(files[0].absolute().parts[-3:]).lower() and len(classes) == len(FASHION)
        return Contents(FASHION if is_fashion else classes, parts)

    return Source([file for pair in pairs.values() for file in pair], read)


def image_blocks(path: Path) -> Iterator[np.ndarray]:
    """Yield an IDX file's images as uint8 [N,1,H,W], a few megabytes at a time."""
    return (block[:, None] for block in _blocks(path, dimensions=3))


def _one(files: list[Path], stem: str) -> Path:
    found = [file for file in files if re.search(stem, file.name.lower())]
    if not found:
        raise ShardwiseError(f"{files[0].parent} has no {stem.replace('(t10k|test)', 't10k')} file.")
    if len({_NAME.sub("", file.name) for file in found}) > 1:
        raise ShardwiseError(f"{files[0].parent} holds several sets ({found[0].name}, {found[-1].name}): keep one.")
    return found[0]  # torchvision keeps the packed file beside the unpacked one


def _read_part(image_file: Path, label_file: Path) -> SplitData:
    images, labels = _joined(image_blocks(image_file)), _joined(_blocks(label_file, dimensions=1))
    if len(images) != len(labels):
        raise ShardwiseError(f"{image_file} has {len(images):,} images, but {label_file} has {len(labels):,} labels.")
    return SplitData(images, labels.astype(np.int64), label_file)


def _joined(blocks: Iterator[np.ndarray]) -> np.ndarray:
    """Concatenate blocks in a bytearray, which grows in place where np.concatenate would hold all twice."""
    first = next(blocks)
    data = bytearray(first.data)
    for block in blocks:
        data += block.data
    return np.frombuffer(data, np.uint8).reshape(-1, *first.shape[1:])


def _blocks(path: Path, dimensions: int) -> Iterator[np.ndarray]:
    try:
        with path.open("rb") as raw:
            # By content: browsers unpack a download and keep its name.
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            if file.read(4) != bytes([0, 0, 8, dimensions]):
                raise ShardwiseError(f"{path} is not an IDX file of 8-bit {'images' if dimensions > 1 else 'labels'}.")
            count, *shape = struct.unpack(f">{dimensions}I", file.read(4 * dimensions))
            if not 0 < count * prod(shape) <= MAX_ARRAY_BYTES:
                raise ShardwiseError(
                    f"{path} is empty, or declares more than the limit of {MAX_ARRAY_BYTES >> 30} GiB."
                )
            step = max(1, BLOCK_BYTES // prod(shape))
            for start in range(0, count, step):
                rows = min(step, count - start)
                yield np.frombuffer(file.read(rows * prod(shape)), np.uint8).reshape(rows, *shape)
            file.read(1)  # gzip compares its checksum at the end
    except (EOFError, ValueError, struct.error, zlib.error, gzip.BadGzipFile) as error:
        raise ShardwiseError(f"{path} is truncated or damaged: fetch it again.") from error
    except OSError as error:
        raise unreadable(path, error) from error
