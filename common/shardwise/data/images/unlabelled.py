"""Images to classify, read one after another."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from shardwise.data.images.format import ImageFormat
from shardwise.data.images.idx import image_blocks, is_idx
from shardwise.data.images.parquet import Rows, is_parquet
from shardwise.data.images.pixels import Encoded, decode, fit_arrays, is_image, kept_side
from shardwise.data.images.scale import Whites, prediction_whites
from shardwise.data.listing import report_unused, unused, walk
from shardwise.errors import ShardwiseError


def read_images(path: Path, format: ImageFormat) -> Iterator[tuple[str, np.ndarray]]:
    """Names and uint8 [C,H,W] of an image, a folder's images, or the rows of a Parquet or IDX file."""
    images: Iterable[Encoded]
    if path.is_dir():
        files = list(walk(path))
        if found := list(filter(is_image, files)):
            report_unused(unused(files, found, path), "not images. To classify a Parquet or IDX file, give the file")
        images = list(map(Encoded, found))
    elif not path.is_file():
        raise ShardwiseError(f"The input {path} is a device or a pipe: give a file or a folder.")
    elif is_idx(path):
        return _idx_images(path, format)
    else:
        images = Rows([path]) if is_parquet(path) else [Encoded(str(path))]
    whites = Whites(lambda: prediction_whites(images, format.whites))
    return ((image.name, decode(image, format.channels, format.size, whites, enlarge=False)) for image in images)


def _idx_images(path: Path, format: ImageFormat) -> Iterator[tuple[str, np.ndarray]]:
    for row, image in enumerate(image for block in image_blocks(path) for image in block):
        side = kept_side(image.shape[2], image.shape[1], format.size)
        yield f"{path}#{row}", fit_arrays(image[None], format.channels, side)[0]
