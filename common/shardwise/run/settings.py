"""A run's settings in the form in which they are compared: between launches, machines and runs."""

from collections.abc import Iterable, Iterator
from typing import Any

_LONGEST_LIST_SHOWN = 8


def flatten(values: dict[str, Any], prefix: str = "", depth: int = 1) -> Iterator[tuple[str, Any]]:
    """Under dotted keys. A mapping below `depth` is one setting, so that an entry which it lacks is a difference."""
    for key, value in values.items():
        if depth and isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.", depth - 1)
        else:
            yield f"{prefix}{key}", value


def pinpoint(key: str, one: Any, other: Any) -> tuple[str, Any, Any]:
    """What to show of two values that differ. Of long lists, their lengths or the first entries that differ."""
    if not (isinstance(one, list) and isinstance(other, list)) or max(len(one), len(other)) <= _LONGEST_LIST_SHOWN:
        return key, one, other
    if len(one) != len(other):
        return f"the length of {key}", len(one), len(other)
    index = next(index for index in range(len(one)) if one[index] != other[index])
    return pinpoint(f"{key}[{index}]", one[index], other[index])


def with_later_options(config: dict[str, Any], options: Iterable[str]) -> dict[str, Any]:
    """A release from before one of `options`, such as the sorter, ran as its default in `RunConfig` does."""
    if not (later := set(options) - config.keys()):
        return config
    from shardwise.config import RunConfig  # slow to import, and `shardwise compare` seldom needs it

    return config | {key: default for key, default in RunConfig().resolved().items() if key in later}
