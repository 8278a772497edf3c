"""Channel-wise standardisation of fields shaped (samples, channels, *grid)."""

from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor


@dataclass
class ChannelStatistics:
    """A constant channel has a std of 0: it is encoded as zero, and decoded as its value."""

    mean: list[float]
    std: list[float]
    _on_device: dict[torch.device, Tensor] = field(default_factory=dict, init=False, repr=False, compare=False)

    @classmethod
    def measure(cls, fields: Tensor) -> Self:
        std, mean = torch.std_mean(fields, dim=[0, *range(2, fields.ndim)], correction=0)
        # A relative test, and no added epsilon, so that fields in tiny units are scaled like any others.
        constant = std <= torch.finfo(std.dtype).eps * mean.abs()
        return cls(mean.tolist(), std.masked_fill(constant, 0).tolist())

    def encode(self, fields: Tensor) -> Tensor:
        mean, _, divisor = self._broadcast_to(fields)
        return (fields - mean) / divisor

    def decode(self, fields: Tensor) -> Tensor:
        mean, std, _ = self._broadcast_to(fields)
        return fields * std + mean

    def _broadcast_to(self, fields: Tensor) -> Tensor:
        """Mean, std and divisor on the device of `fields`, in float32, which promotes half-precision fields."""
        if fields.device not in self._on_device:
            with torch.inference_mode(False):  # the first call may evaluate, and a later one train
                divisor = [std or torch.inf for std in self.std]
                values = torch.tensor([self.mean, self.std, divisor], dtype=torch.float32, device=fields.device)
            self._on_device[fields.device] = values
        return self._on_device[fields.device].view(3, -1, *[1] * (fields.ndim - 2))


@dataclass
class Normalizer:
    """Maps between physical units and the model's units, on whatever device a batch is on."""

    input: ChannelStatistics
    target: ChannelStatistics

    @classmethod
    def fit(cls, x: Tensor, y: Tensor) -> Self:
        return cls(ChannelStatistics.measure(x), ChannelStatistics.measure(y))

    def encode_input(self, x: Tensor) -> Tensor:
        return self.input.encode(x)

    def encode_target(self, y: Tensor) -> Tensor:
        return self.target.encode(y)

    def decode_target(self, y: Tensor) -> Tensor:
        return self.target.decode(y)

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
