"""The checks that several sets of options make."""

from shardwise.errors import ShardwiseError


class ModelOptions:
    def _require(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise ShardwiseError(f"model.{name} must be {expected}, but is {getattr(self, name)!r}.")


def is_count(value: object) -> bool:
    return type(value) is int and value > 0
