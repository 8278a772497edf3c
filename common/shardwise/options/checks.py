"""The checks that the sections of options share."""

import math
from typing import ClassVar

from shardwise.errors import ShardwiseError


class Section:
    """A base for a dataclass of options, whose checks name the option as the user writes it."""

    _prefix: ClassVar[str]

    def _require(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise ShardwiseError(f"{self._prefix}.{name} must be {expected}, not {getattr(self, name)!r}.")

    def _require_range(self, name: str, minimum: int, maximum: float = math.inf) -> None:
        """Refuse a value outside these inclusive bounds. An unset one passes."""
        expected = f"at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum:,}"
        self._require(name, (value := getattr(self, name)) is None or minimum <= value <= maximum, expected)

    def _require_counts(self, *names: str) -> None:
        for name in names:
            self._require(name, is_count(getattr(self, name)), "a positive integer")

    def _require_probabilities(self, *names: str) -> None:
        for name in names:
            self._require(name, is_amount(value := getattr(self, name)) and value < 1, "at least 0 and below 1")

    def _require_entries(self, *names: str) -> None:
        for name in names:
            if getattr(self, name) == []:
                raise ShardwiseError(f"{self._prefix}.{name} is empty: list at least one, or leave it unset.")


def is_count(value: object) -> bool:
    """Return whether it is a positive integer."""
    return type(value) is int and value > 0


def are_counts(values: object, *lengths: int) -> bool:
    """Return whether it is a list of positive integers, of one of these lengths."""
    return isinstance(values, list | tuple) and len(values) in lengths and all(map(is_count, values))


def is_amount(value: object) -> bool:
    """Return whether it is a finite number that is not negative."""
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf
