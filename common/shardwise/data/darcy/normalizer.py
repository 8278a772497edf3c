"""Channel-wise standardisation of fields shaped (samples, channels, *grid)."""

from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor


@dataclass
class ChannelStatistics:
    """Each channel's mean and std. A constant channel has a std of 0: it encodes to 0 and decodes to its mean."""

    mean: list[float]
    std: list[float]
    _on_device: dict[torch.device, Tensor] = field(default_factory=dict, init=False, repr=False, compare=False)

    @classmethod
    def measure(cls, fields: Tensor) -> Self:
        """Return the statistics of `fields`, over samples and grid points."""
        std, mean = torch.std_mean(fields, dim=[0, *range(2, fields.ndim)], correction=0)
        # A relative test, and no added epsilon, so that fields in tiny units are scaled like any others.
        constant = std <= torch.finfo(std.dtype).eps * mean.abs()
        return cls(mean.tolist(), std.masked_fill(constant, 0).tolist())

    def encode(self, fields: Tensor) -> Tensor:
        """Return `fields` standardised."""
        mean, _, divisor = self._broadcast_to(fields)
        return (fields - mean) / divisor

    def decode(self, fields: Tensor) -> Tensor:
        """Return standardised `fields` in physical units."""
        mean, std, _ = self._broadcast_to(fields)
        return fields * std + mean

    def _broadcast_to(self, fields: Tensor) -> Tensor:
        """Return mean, std and divisor on the device of `fields`. As float32, they promote half precision."""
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
        """Return the normaliser for these training inputs and targets."""
        return cls(ChannelStatistics.measure(x), ChannelStatistics.measure(y))

    def encode_input(self, x: Tensor) -> Tensor:
        """Standardise inputs for the model."""
        return self.input.encode(x)

    def encode_target(self, y: Tensor) -> Tensor:
        """Standardise targets, to compare them with the model's output."""
        return self.target.encode(y)

    def decode_target(self, y: Tensor) -> Tensor:
        """Return the model's output in physical units."""
        return self.target.decode(y)

    def to_dict(self) -> dict[str, list[float]]:
        """Return the statistics as JSON values."""
        return {
            "input_mean": list(self.input.mean),
            "input_std": list(self.input.std),
            "target_mean": list(self.target.mean),
            "target_std": list(self.target.std),
        }

    @classmethod
    def from_dict(cls, values: dict[str, list[float]]) -> Self:
        """Rebuild a normaliser from the result of `to_dict`."""
        return cls(
            ChannelStatistics(values["input_mean"], values["input_std"]),
            ChannelStatistics(values["target_mean"], values["target_std"]),
        )
