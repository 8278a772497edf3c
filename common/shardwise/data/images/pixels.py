"""Decode an image of any mode, depth and size into a square of uint8 [C,H,W], alike for training and `predict`.

Images of more than 8 bits are scaled by a white level, the value that becomes 255, which all of a set share.
"""

import io
import logging
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from statistics import median_high
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from shardwise.errors import ShardwiseError

logger = logging.getLogger(__name__)

# Not all that Pillow knows: it would hand PostScript to Ghostscript, whatever the file's name.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_READ_SUFFIXES = "jpg jpeg jpe jfif png bmp gif tif tiff webp ppm pgm pbm pnm"
_REFUSED_SUFFIXES = "heic heif avif jxl jp2"  # photos too, so they get a message and are not passed over
SUFFIXES = tuple(f".{suffix}" for suffix in f"{_READ_SUFFIXES} {_REFUSED_SUFFIXES}".split())
USUAL_WHITES = {("integer", 65535), ("float", 1), ("float", 255)}
OVERSHOOT = 0.05  # of white: resampling leaves values a little outside the range, which are clipped
DARK = 1 / 16  # of white: an image below this keeps 16 grey levels at most
ADVICE = "Scale all the images alike, and save them with 8 bits."


class Encoded(NamedTuple):
    """An image that is not yet decoded: a file, or its bytes."""

    name: str
    """The file's path, unless there are `data`."""
    data: bytes | None = None


class ValueRange(NamedTuple):
    """The lowest and highest value of an image of more than 8 bits."""

    name: str
    kind: str
    """Either integer or float."""
    lowest: float
    highest: float


class BadImage(ShardwiseError):
    """The error for an image that cannot be decoded. Its message survives a DataLoader's worker."""

    def __init__(self, message: str) -> None:
        # A DataLoader raises a worker's error anew, with the worker's whole traceback as the message.
        super().__init__(message.rpartition(f"{__name__}.BadImage: ")[2].strip())


def is_image(path: str) -> bool:
    """Return whether a file is named as an image."""
    return path.lower().endswith(SUFFIXES)


def stored_side(width: int, height: int, size: int) -> int:
    """Return the side at which to store an image. Small squares stay small, and are enlarged by the batch."""
    return width if width == height <= size else size


def dimensions(encoded: Encoded) -> tuple[int, int]:
    """Return an image's width and height, from its header alone."""
    with _opened(encoded) as image:
        return image.size


def value_range(encoded: Encoded) -> ValueRange | None:
    """Return the range of an image's values, or None, from the header alone, if it has 8 bits."""
    with _opened(encoded) as image:
        if not (kind := _deep_kind(image)):
            return None
        if len(image.getbands()) > 1:  # the high bytes tell how many bits are used
            return ValueRange(encoded.name, kind, 0, int(np.asarray(image)[..., :3].max()) << 8 | 255)
        values = _grey_values(image)
        if not np.isfinite(values).all():
            raise ValueError("it has NaN or infinite values, which must be filled in")
        return ValueRange(encoded.name, kind, values.min().item(), values.max().item())


def decode(
    encoded: Encoded, channels: int, size: int, whites: Mapping[str, float], *, enlarge: bool = True
) -> np.ndarray:
    """Read an image. `whites` has the value that is white in integer and in float images of more than 8 bits."""
    with _opened(encoded) as image:
        side = size if enlarge else stored_side(*image.size, size)
        image.draft(None, (2 * side, 2 * side))  # a JPEG decodes several times faster at a fraction of its size
        if kind := _deep_kind(image):
            return _fit(_opaque(_eight_bit(image, encoded, whites[kind])), channels, side)
        ImageOps.exif_transpose(image, in_place=True)
        return _fit(_opaque(image), channels, side)


def fit_arrays(images: np.ndarray, channels: int, side: int) -> np.ndarray:
    """Give uint8 [N,C,H,W] images the channels and side that `decode` would."""
    if images.shape[2:] == (side, side) and images.shape[1] in (1, channels):
        return np.broadcast_to(images, (len(images), channels, side, side))
    planes = images[:, 0] if images.shape[1] == 1 else images.transpose(0, 2, 3, 1)
    return np.stack([_fit(Image.fromarray(plane), channels, side) for plane in planes])


@contextmanager
def _opened(encoded: Encoded) -> Iterator[ImageFile.ImageFile]:
    file = encoded.name if encoded.data is None else io.BytesIO(encoded.data)
    try:
        # Pillow warns of odd metadata, which does not matter here.
        with warnings.catch_warnings(action="ignore"), Image.open(file, formats=FORMATS) as image:
            yield image
    except ShardwiseError:
        raise
    except UnidentifiedImageError as error:
        raise BadImage(f"{encoded.name} is damaged, or in none of the formats {', '.join(FORMATS)}.") from error
    except Exception as error:  # its decoders raise errors of many classes
        reason = str(getattr(error, "strerror", None) or error).rstrip(".")
        raise BadImage(f"{encoded.name} cannot be read as an image: {reason}.") from error


def _raw_mode(image: ImageFile.ImageFile) -> str:
    """Return Pillow's name for how the file stores a pixel, such as RGB;16B. Loading the image erases it."""
    arguments = image.tile[0].args if image.tile else ""
    if isinstance(arguments, tuple) and arguments:
        return "PPM;16B" if image.format == "PPM" and arguments[-1] == 65535 else str(arguments[0])
    return str(arguments)


def _deep_kind(image: ImageFile.ImageFile) -> str | None:
    if image.mode == "F":
        return "float"
    return "integer" if image.mode.startswith("I") or _raw_mode(image).endswith((";16B", ";16L", ";16N")) else None


def _grey_values(image: ImageFile.ImageFile) -> np.ndarray:
    is_unsigned = _raw_mode(image) in ("I;32", "I;32B", "I;32N")  # Pillow holds these as signed too
    ImageOps.exif_transpose(image, in_place=True)
    return np.asarray(image).view(np.uint32) if is_unsigned else np.asarray(image)


def _eight_bit(image: ImageFile.ImageFile, encoded: Encoded, white: float) -> Image.Image:
    """Scale an image to 8 bits. Pillow's own conversion clips grey at 255, and keeps only colour's high bytes."""

    def scaled(values: np.ndarray) -> np.ndarray:
        return (values.astype(np.float32) * (255 / white)).round().clip(0, 255).astype(np.uint8)

    if len(image.getbands()) == 1:
        return Image.fromarray(scaled(_grey_values(image)))
    mode = _raw_mode(image)
    ImageOps.exif_transpose(image, in_place=True)
    if white == 65535:
        return image
    if not re.fullmatch("RGB[AX]?;16.", mode):
        raise ValueError(f"its 16 bits hold values up to {white:g} only. Save it as 8-bit, or as a grey or RGB PNG")
    # Read in the other byte order, the file gives its low bytes.
    swapped = mode[:-1] + {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}[mode[-1]]
    with _opened(encoded) as low:
        low.tile = [
            tile._replace(args=(swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped)
            for tile in low.tile
        ]
        ImageOps.exif_transpose(low, in_place=True)
        pixels = np.array(image)
        pixels[..., :3] = scaled(pixels[..., :3].astype(np.uint16) << 8 | np.asarray(low)[..., :3])
    return Image.fromarray(pixels)


def _opaque(image: Image.Image) -> Image.Image:
    """Lay an image on white, as a viewer does, since the colour under a transparent pixel is arbitrary."""
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


def _fit(image: Image.Image, channels: int, side: int) -> np.ndarray:
    """Apply torchvision's Resize(side) and CenterCrop(side), without computing what the crop drops."""
    image = image.convert("L" if channels == 1 else "RGB")
    if image.size != (side, side):
        (left, right), (top, bottom) = (_central_span(length, min(image.size), side) for length in image.size)
        image = image.resize((side, side), Image.Resampling.BILINEAR, (left, top, right, bottom))
    return np.asarray(image).reshape(side, side, channels).transpose(2, 0, 1)


def _central_span(length: int, shorter: int, side: int) -> tuple[float, float]:
    resized = side * length // shorter
    start = round((resized - side) / 2)
    return start * length / resized, (start + side) * length / resized


class WhiteLevels(dict[str, float]):
    """The white levels of "integer" and "float" images, measured on first use so that 8-bit sets pay nothing."""

    def __init__(self, measure: Callable[[], Mapping[str, float]]) -> None:
        self._measure = measure

    def __missing__(self, kind: str) -> float:
        self.update(found := self._measure())
        return found[kind]


def training_whites(*splits: Iterable[Encoded]) -> dict[str, float]:
    """Return the white level that covers all the images of each kind. Refuse a split that is on another scale."""
    measured = [_by_kind(images) for images in splits]
    whites = {}
    for kind in dict.fromkeys(kind for split in measured for kind in split):
        groups = [split[kind] for split in measured if kind in split]
        everything = [image for group in groups for image in group]
        whites[kind] = white = _checked(everything, _white_level(kind, everything))
        brightest = [max(group, key=lambda image: image.highest) for group in groups]
        top = max(brightest, key=lambda image: image.highest)
        for group, image in zip(groups, brightest, strict=True):
            if len(group) > 1 and 0 < image.highest <= DARK * white and top.highest > white / 4:
                raise ShardwiseError(
                    f"{image.name} and the rest of its split stay within {image.highest:g}, but {top.name} has values "
                    f"up to {top.highest:g}, so on one scale they would be nearly black. {ADVICE}"
                )
    return whites


def prediction_whites(images: Iterable[Encoded], trained: Mapping[str, float]) -> dict[str, float]:
    """Return the model's white levels. Images of a kind that it was not trained on must fill a usual range."""
    whites = dict(trained)
    for kind, group in _by_kind(images).items():
        brightest = max(group, key=lambda image: image.highest)
        if kind in trained:
            _require_within(group, trained[kind])
            if brightest.highest <= DARK * trained[kind]:
                logger.warning(
                    "Even the brightest input, %s, is nearly black to this model, which takes %g as white. If it has "
                    "fewer bits than the training images, scale it to their range.",
                    brightest.name,
                    trained[kind],
                )
            continue
        whites[kind] = _checked(group, _white_level(kind, group))
        if (kind, whites[kind]) not in USUAL_WHITES:
            raise ShardwiseError(
                f"{brightest.name} holds {kind}s that fill no usual range (0 to 65535 for integers, 0 to 1 or to 255 "
                f"for floats), and the model has no scale for them from its training. {ADVICE}"
            )
    return whites


def _by_kind(images: Iterable[Encoded]) -> dict[str, list[ValueRange]]:
    groups: dict[str, list[ValueRange]] = {}
    for image in filter(None, map(value_range, images)):
        groups.setdefault(image.kind, []).append(image)
    return groups


def _white_level(kind: str, group: list[ValueRange]) -> float:
    """Return the white level: the top of 8, 10, 12, ... bits; for floats 1, 255 or else the highest value."""
    highest = max(image.highest for image in group)
    if kind == "integer":
        return next(2**bits - 1 for bits in range(8, 34, 2) if highest < 2**bits)
    return next((white for white in (1, 255) if white / 4 < highest <= white), highest if highest > 0 else 1)


def _checked(group: list[ValueRange], white: float) -> float:
    _require_within(group, white)
    typical = median_high([image.highest for image in group if image.highest > 0] or [white])
    brightest = max(group, key=lambda image: image.highest)
    if typical <= DARK * white and brightest.highest > white / 4:
        raise ShardwiseError(
            f"{brightest.name} has values up to {brightest.highest:g}, but most images stay within {typical:g}, so on "
            f"one scale they would be nearly black. Clip its outliers, scale it like the others, or remove it."
        )
    return white


def _require_within(group: list[ValueRange], white: float) -> None:
    for image in group:
        if image.lowest < -OVERSHOOT * white or image.highest > (1 + OVERSHOOT) * white:
            raise ShardwiseError(
                f"{image.name} has values from {image.lowest:g} to {image.highest:g}, but the model takes 0 as black "
                f"and {white:g} as white. {ADVICE}"
            )
