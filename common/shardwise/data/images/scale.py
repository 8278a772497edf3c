"""Choosing the value that is white in images of more than 8 bits. All of a set share it."""

import logging
from collections.abc import Callable, Iterable, Mapping
from statistics import median_high

from shardwise.data.images.pixels import Encoded, Extremes, extremes
from shardwise.errors import ShardwiseError

logger = logging.getLogger(__name__)

USUAL_WHITES = {("integer", 65535), ("float", 1), ("float", 255)}
OVERSHOOT = 0.05  # of white: resampling leaves values a little outside the range, which are clipped
DARK = 1 / 16  # of white: an image below this keeps 16 grey levels at most
ADVICE = "Scale all the images alike, and save them with 8 bits."


class Whites(dict[str, float]):
    """White for "integer" and "float" images, measured when first asked for. A set of 8-bit images never asks."""

    def __init__(self, measure: Callable[[], Mapping[str, float]]) -> None:
        self._measure = measure

    def __missing__(self, kind: str) -> float:
        self.update(found := self._measure())
        return found[kind]


def training_whites(images: Iterable[Encoded]) -> dict[str, float]:
    """Return the white that covers all the images of each kind."""
    return {kind: _checked(group, _covering(kind, group)) for kind, group in _by_kind(images).items()}


def prediction_whites(images: Iterable[Encoded], trained: Mapping[str, float]) -> dict[str, float]:
    """Return the model's whites. Images of a kind that it was not trained on must fill a usual range."""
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
        whites[kind] = _checked(group, _covering(kind, group))
        if (kind, whites[kind]) not in USUAL_WHITES:
            raise ShardwiseError(
                f"{brightest.name} holds {kind}s that fill no usual range (0 to 65535 for integers, 0 to 1 or to 255 "
                f"for floats), and the model has no scale for them from its training. {ADVICE}"
            )
    return whites


def _by_kind(images: Iterable[Encoded]) -> dict[str, list[Extremes]]:
    groups: dict[str, list[Extremes]] = {}
    for image in filter(None, map(extremes, images)):
        groups.setdefault(image.kind, []).append(image)
    return groups


def _covering(kind: str, group: list[Extremes]) -> float:
    """The top of 8, 10, 12, 14, ... bits; for floats 1 or 255 if they fill a quarter of that, or else the highest."""
    highest = max(image.highest for image in group)
    if kind == "integer":
        return next(2**bits - 1 for bits in range(8, 34, 2) if highest < 2**bits)
    return next((white for white in (1, 255) if white / 4 < highest <= white), highest if highest > 0 else 1)


def _checked(group: list[Extremes], white: float) -> float:
    _require_within(group, white)
    typical = median_high([image.highest for image in group if image.highest > 0] or [white])
    brightest = max(group, key=lambda image: image.highest)
    if typical <= DARK * white and brightest.highest > white / 4:
        raise ShardwiseError(
            f"{brightest.name} has values up to {brightest.highest:g}, but most images stay within {typical:g}, so on "
            f"one scale they would be nearly black. Clip its outliers, scale it like the others, or remove it."
        )
    return white


def _require_within(group: list[Extremes], white: float) -> None:
    for image in group:
        if image.lowest < -OVERSHOOT * white or image.highest > (1 + OVERSHOOT) * white:
            raise ShardwiseError(
                f"{image.name} has values from {image.lowest:g} to {image.highest:g}, but the model takes 0 as black "
                f"and {white:g} as white. {ADVICE}"
            )
