"""Channel-wise standardisation of fields shaped (samples, channels, *grid)."""

from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor


@dataclass
class ChannelStatistics:
    mean: list[float]
    std: list[float]
    _on_device: dict[torch.device, Tensor] = field(default_factory=dict, init=False, repr=False, compare=False)

    @classmethod
    def measure(cls, fields: Tensor) -> Self:
        std, mean = torch.std_mean(fields, dim=[0, *range(2, fields.ndim)], correction=0)
        # A relative test, and no added epsilon, so that fields in tiny units are scaled like any others.
        constant = std <= torch.finfo(std.dtype).eps * mean.abs()
        return cls(mean.tolist(), std.masked_fill(constant, 1).tolist())

    def broadcast_to(self, fields: Tensor) -> tuple[Tensor, Tensor]:
        """Mean and std on the device of `fields`. They stay float32, which promotes half-precision fields."""
        if fields.device not in self._on_device:
            with torch.inference_mode(False):  # the first call may evaluate, and a later one train
                values = torch.tensor([self.mean, self.std], dtype=torch.float32, device=fields.device)
            self._on_device[fields.device] = values
        mean, std = self._on_device[fields.device].view(2, -1, *[1] * (fields.ndim - 2))
        return mean, std


@dataclass
class Normalizer:
    """Maps between physical units and the model's units, on whatever device a batch is on."""

    input: ChannelStatistics
    target: ChannelStatistics

    @classmethod
    def fit(cls, x: Tensor, y: Tensor) -> Self:
        return cls(ChannelStatistics.measure(x), ChannelStatistics.measure(y))

    def encode_input(self, x: Tensor) -> Tensor:
        mean, std = self.input.broadcast_to(x)
        return (x - mean) / std

    def encode_target(self, y: Tensor) -> Tensor:
        mean, std = self.target.broadcast_to(y)
        return (y - mean) / std

    def decode_target(self, y: Tensor) -> Tensor:
        mean, std = self.target.broadcast_to(y)
        return y * std + mean

    def to_dict(self) -> dict[str, list[float]]:
        return {
            "input_mean": list(self.input.mean),
            "input_std": list(self.input.std),
            "target_mean": list(self.target.mean),
            "target_std": list(self.target.std),
        }

    @classmethod
    def from_dict(cls, values: dict[str, list[float]]) -> Self:
        return cls(
            ChannelStatistics(values["input_mean"], values["input_std"]),
            ChannelStatistics(values["target_mean"], values["target_std"]),
        )
