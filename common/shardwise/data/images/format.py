"""The images that a model expects. A run stores this, so that `predict` prepares them as training did."""

import math
from dataclasses import dataclass, field
from typing import Any, Self

from shardwise.errors import ShardwiseError

MAX_SIZE = 2048


@dataclass(frozen=True)
class ImageFormat:
    channels: int
    """1 for grey, 3 for RGB."""
    size: int
    """The side of the square that the model sees."""
    mean: tuple[float, ...]
    """Of pixels from 0 to 1: one number, or one for each channel. So is `std`."""
    std: tuple[float, ...]
    whites: dict[str, float] = field(default_factory=dict, compare=False)
    """The value that is white in "integer" and "float" images of more than 8 bits. `load_images` fills this in."""

    def __post_init__(self) -> None:
        if self.channels not in (1, 3):
            raise ShardwiseError(f"Images must have 1 or 3 channels, not {self.channels}.")
        if not 1 <= self.size <= MAX_SIZE:
            raise ShardwiseError(f"The image size must be from 1 to {MAX_SIZE:,}, not {self.size:,}.")
        for name, values in (("mean", self.mean), ("std", self.std)):
            if len(values) not in (1, self.channels) or not all(map(math.isfinite, values)):
                raise ShardwiseError(f"The images' {name} must be one finite number, or one a channel, not {values}.")
        if min(self.std) <= 0:
            raise ShardwiseError(f"The images' std must be above 0, not {self.std}.")

    def to_dict(self) -> dict[str, Any]:
        values = {"channels": self.channels, "size": self.size, "mean": list(self.mean), "std": list(self.std)}
        return values | {"whites": dict(self.whites)} if self.whites else values

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        whites = dict(values.get("whites", {}))
        return cls(values["channels"], values["size"], tuple(values["mean"]), tuple(values["std"]), whites)
