"""Parse and convert units in their usual spellings, and check that values have a magnitude that suits them."""

import math
import re
from typing import NamedTuple

import numpy as np

UNKNOWN = "unknown"


class Unit(NamedTuple):
    """A unit, defined by its SI value: `scale` x value + `offset`."""

    scale: float
    powers: tuple[int, ...] = (0, 0, 0, 0, 0)
    """Of kilogram, metre, second, kelvin and radian."""
    offset: float = 0.0


_MASS, _LENGTH, _TIME, _TEMPERATURE, _ANGLE = (tuple(int(i == j) for j in range(5)) for i in range(5))
_PRESSURE, _SPEED = (1, -1, -2, 0, 0), (0, 1, -1, 0, 0)
_SPELLINGS = {
    "1 (0-1) 0-1 ~ - dimensionless fraction proportion unitless": Unit(1),
    "% percent": Unit(0.01),
    "kg kilogram": Unit(1, _MASS),
    "g gram": Unit(1e-3, _MASS),
    "m metre meter gpm": Unit(1, _LENGTH),
    "km kilometre kilometer": Unit(1e3, _LENGTH),
    "dam gpdm": Unit(10, _LENGTH),
    "cm centimetre centimeter": Unit(1e-2, _LENGTH),
    "mm millimetre millimeter": Unit(1e-3, _LENGTH),
    "in inch inches": Unit(0.0254, _LENGTH),
    "ft foot feet": Unit(0.3048, _LENGTH),
    "s sec second": Unit(1, _TIME),
    "h hr hour": Unit(3600, _TIME),
    "day": Unit(86400, _TIME),
    "kt kts kn knot": Unit(1852 / 3600, _SPEED),
    "mph": Unit(0.44704, _SPEED),
    "pa pascal": Unit(1, _PRESSURE),
    "hpa hectopascal mb mbar millibar": Unit(100, _PRESSURE),
    "kpa kilopascal cbar centibar": Unit(1e3, _PRESSURE),
    "bar": Unit(1e5, _PRESSURE),
    "atm": Unit(101325, _PRESSURE),
    "n newton": Unit(1, (1, 1, -2, 0, 0)),
    "j joule": Unit(1, (1, 2, -2, 0, 0)),
    "w watt": Unit(1, (1, 2, -3, 0, 0)),
    "k kelvin degk degkelvin": Unit(1, _TEMPERATURE),
    "c celsius degc degcelsius": Unit(1, _TEMPERATURE, 273.15),
    "f fahrenheit degf degfahrenheit": Unit(5 / 9, _TEMPERATURE, 459.67 * 5 / 9),
    "rad radian": Unit(1, _ANGLE),
    "deg degn degnorth deglatitude dege degeast deglongitude": Unit(math.pi / 180, _ANGLE),
}
_UNITS = {spelling: unit for spellings, unit in _SPELLINGS.items() for spelling in spellings.split()}
_FACTOR = r"[ .*]*(/?) *([a-z]+|^1)(-?\d)?"
# Variables that are given as either of two quantities, with the factor between those: gravity, or water's density.
_EITHER = {
    ("geopotential",): Unit(9.80665, (0, 1, -2, 0, 0)),
    ("total_precipitation", "total_column_water", "snow_depth"): Unit(1000, (1, -3, 0, 0, 0)),
}
# The root mean square that a global field can have in ERA5's units, where that tells them from other usual ones.
_SIZES = {"Pa": (2e4, 2e5), "K": (150, 400), "m2 s-2": (2e3, 1e6), "kg kg-1": (0, 0.1), "1": (0, 20), "m": (0, 0.2)}


def conversion(given: str, wanted: str, name: str = "") -> tuple[float, float] | None:
    """Return the scale and offset from `given` to `wanted` units for the variable `name`, or None."""
    if _plain(given) == _plain(wanted):
        return 1.0, 0.0
    source, target = _parse(given), _parse(wanted)
    if source is None or target is None:
        return None
    factors = [Unit(1), *(factor for prefixes, factor in _EITHER.items() if name.startswith(prefixes))]
    for factor in factors:
        for power in (1, -1):
            if (bridged := _times(source, factor, power)).powers == target.powers:
                scale = bridged.scale / target.scale
                return 1.0 if math.isclose(scale, 1) else scale, (source.offset - target.offset) / target.scale
    return None


def size(mean: np.ndarray | list[float], stddev: np.ndarray | list[float]) -> float:
    """Return the root mean square over all levels. A `stddev` of exactly 1 marks a constant field, and counts as 0."""
    return float(np.sqrt(np.mean(np.square(mean) + np.square(np.where(np.equal(stddev, 1), 0, stddev)))))


def can_be_in(units: str, name: str, root_mean_square: float) -> bool:
    """Return whether a variable of that magnitude can be in ERA5's `units`, assumed where a file states none."""
    if units not in _SIZES or (units == "m" and not name.startswith("total_precipitation")):
        return True
    return _SIZES[units][0] <= root_mean_square <= _SIZES[units][1]


def differ_in_size(
    name: str, field: np.ndarray, mean: np.ndarray | list[float], stddev: np.ndarray | list[float]
) -> bool:
    """Return whether a field is further in magnitude from statistics by level than weather can explain."""
    ours, theirs = float(np.sqrt(np.mean(np.square(field, dtype=np.float64)))), size(mean, stddev)
    if not (ours > 0 and theirs > 0):
        return False
    steady = abs(field.mean()) > 5 * field.std() or np.mean(np.abs(mean)) > 5 * np.mean(stddev)
    limit = 5 if name.startswith("geopotential") else 3 if steady and "precipitation" not in name else 30
    return not 1 / limit < ours / theirs < limit


def _plain(text: str) -> str:
    text = text.lower().replace("**", "").translate(str.maketrans("⁻¹²³·_", "-123  ", "^{}"))
    text = re.sub(r"(degrees?|deg|°) *", "deg", text.replace("(0 - 1)", "1"))
    text = re.sub(r" of water( equivalent)?|geopotential |decimal |arc ?(?=deg)", "", text)
    return text.replace(" per ", "/").strip()


def _parse(text: str) -> Unit | None:
    text = re.sub(r"\bms(?=-1)", "m s", _plain(text))  # metres a second, not milliseconds
    if whole := _named(text):  # only alone does a temperature keep its offset
        return whole
    if not re.fullmatch(f"(?:{_FACTOR})++", text):
        return None
    product = Unit(1)
    for divided, word, power in re.findall(_FACTOR, text):
        if (unit := _named(word)) is None:
            return None
        product = _times(product, unit, int(power or 1) * (-1 if divided else 1))
    return product


def _named(word: str) -> Unit | None:
    return _UNITS.get(word) or (_UNITS.get(word.removesuffix("s")) if len(word) > 3 else None)


def _times(one: Unit, other: Unit, power: int) -> Unit:
    powers = tuple(ours + power * theirs for ours, theirs in zip(one.powers, other.powers, strict=True))
    return Unit(one.scale * other.scale**power, powers)
