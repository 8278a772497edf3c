"""From an image in any mode and size to a square of uint8 [C,H,W]. Training and `predict` share these rules."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from shardwise.errors import ShardwiseError

# Not all that Pillow knows: it would hand PostScript to Ghostscript, whatever the file's name.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_READ_SUFFIXES = "jpg jpeg jpe jfif png bmp gif tif tiff webp ppm pgm pbm pnm"
_REFUSED_SUFFIXES = "heic heif avif jxl jp2"  # photos too, so they get a message and are not passed over
SUFFIXES = tuple(f".{suffix}" for suffix in f"{_READ_SUFFIXES} {_REFUSED_SUFFIXES}".split())


class Encoded(NamedTuple):
    name: str
    """The file's path, unless there are `data`."""
    data: bytes | None = None


class BadImage(ShardwiseError):
    def __init__(self, message: str) -> None:
        # A DataLoader raises a worker's error anew, with the worker's whole traceback as the message.
        super().__init__(message.rpartition(f"{__name__}.BadImage: ")[2].strip())


def is_image(path: str) -> bool:
    return path.lower().endswith(SUFFIXES)


def kept_side(width: int, height: int, size: int) -> int:
    """Small squares stay small, and are enlarged by the batch."""
    return width if width == height <= size else size


def dimensions(encoded: Encoded) -> tuple[int, int]:
    """From the header alone."""
    with _opened(encoded) as image:
        return image.size


def decode(encoded: Encoded, channels: int, size: int, *, enlarge: bool = True) -> np.ndarray:
    with _opened(encoded) as image:
        side = size if enlarge else kept_side(*image.size, size)
        image.draft(None, (2 * side, 2 * side))  # a JPEG decodes several times faster at a fraction of its size
        ImageOps.exif_transpose(image, in_place=True)
        return _fit(_opaque(_eight_bit(image)), channels, side)


def fit_arrays(images: np.ndarray, channels: int, side: int) -> np.ndarray:
    """The same for uint8 [N,C,H,W]."""
    if images.shape[2:] == (side, side) and images.shape[1] in (1, channels):
        return np.broadcast_to(images, (len(images), channels, side, side))
    planes = images[:, 0] if images.shape[1] == 1 else images.transpose(0, 2, 3, 1)
    return np.stack([_fit(Image.fromarray(plane), channels, side) for plane in planes])


@contextmanager
def _opened(encoded: Encoded) -> Iterator[Image.Image]:
    file = encoded.name if encoded.data is None else io.BytesIO(encoded.data)
    try:
        # Pillow warns of odd metadata, which does not matter here.
        with warnings.catch_warnings(action="ignore"), Image.open(file, formats=FORMATS) as image:
            yield image
    except UnidentifiedImageError as error:
        raise BadImage(f"{encoded.name} is damaged, or in none of the formats {', '.join(FORMATS)}.") from error
    except Exception as error:  # its decoders raise errors of many classes
        reason = str(getattr(error, "strerror", None) or error).rstrip(".")
        raise BadImage(f"{encoded.name} cannot be read as an image: {reason}.") from error


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit image white."""
    if image.mode != "F" and not image.mode.startswith("I"):
        return image
    values = np.nan_to_num(np.asarray(image, np.float32))
    white = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
    return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))


def _opaque(image: Image.Image) -> Image.Image:
    """On white, as a viewer shows it: the colour under a transparent pixel is arbitrary."""
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


def _fit(image: Image.Image, channels: int, side: int) -> np.ndarray:
    """torchvision's Resize(side) and CenterCrop(side), without computing what the crop drops."""
    image = image.convert("L" if channels == 1 else "RGB")
    if image.size != (side, side):
        (left, right), (top, bottom) = (_central_span(length, min(image.size), side) for length in image.size)
        image = image.resize((side, side), Image.Resampling.BILINEAR, (left, top, right, bottom))
    return np.asarray(image).reshape(side, side, channels).transpose(2, 0, 1)


def _central_span(length: int, shorter: int, side: int) -> tuple[float, float]:
    resized = side * length // shorter
    start = round((resized - side) / 2)
    return start * length / resized, (start + side) * length / resized
