"""The model and its blocks. Between blocks, a field is laid out as `fourier` describes."""

from collections.abc import Sequence
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwise.errors import ShardwiseError
from shardwise.models.tfno.config import TFNOConfig
from shardwise.models.tfno.products import linear
from shardwise.models.tfno.spectral import DenseSpectralConv, SpectralConv, TuckerSpectralConv


class TFNO(nn.Module):
    """Maps (batch, in_channels, *grid) to (batch, out_channels, *grid) on any grid, as `neuralop.models.TFNO` does."""

    _no_split_modules: ClassVar[list[str]] = ["FourierLayer", "PointwiseMLP"]

    def __init__(self, config: TFNOConfig, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.config = config
        self.in_channels = in_channels
        self.out_channels = out_channels
        width = config.hidden_channels
        self.lifting = PointwiseMLP(in_channels + len(config.n_modes), config.lifting_channels, width)
        self.layers = nn.ModuleList(
            FourierLayer(config, is_last=index == config.n_layers - 1) for index in range(config.n_layers)
        )
        self.projection = PointwiseMLP(width, config.projection_channels, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        axes = len(self.config.n_modes)
        if x.ndim != axes + 2 or x.shape[1] != self.in_channels:
            raise ShardwiseError(
                f"The model takes (batch, {self.in_channels} channels, a {axes}-D grid) with "
                f"model.n_modes={self.config.n_modes}, but the input has shape {tuple(x.shape)}."
            )
        field = self.lifting(_with_positions(x.permute(*range(axes + 1, 1, -1), 0, 1)))
        margins = [round(share * size) for share, size in zip(self.config.padding_fractions, x.shape[2:], strict=True)]
        field = _pad(field, margins)
        for layer in self.layers:
            field = layer(field)
        field = self.projection(_pad(field, [-margin for margin in margins]))
        return field.permute(axes, axes + 1, *reversed(range(axes))).clone(memory_format=torch.contiguous_format)


class PointwiseMLP(nn.Module):
    """The lifting or the projection: two layers over the channels, or one if there are no hidden channels."""

    def __init__(self, in_channels: int, hidden_channels: int, out_channels: int) -> None:
        super().__init__()
        self.hidden = Pointwise(in_channels, hidden_channels) if hidden_channels else None
        self.output = Pointwise(hidden_channels or in_channels, out_channels)

    def forward(self, field: Tensor) -> Tensor:
        points = field.flatten(0, -2)
        if self.hidden is not None:
            points = F.gelu(self.hidden(points))
        return self.output(points).unflatten(0, field.shape[:-1])


class FourierLayer(nn.Module):
    """A spectral convolution beside a linear skip, then an MLP beside a gated skip."""

    def __init__(self, config: TFNOConfig, is_last: bool) -> None:
        super().__init__()
        width = config.hidden_channels
        self.is_last = is_last
        self.spectral: SpectralConv = (
            TuckerSpectralConv(width, config.stored_modes, config.rank)
            if config.factorization == "tucker"
            else DenseSpectralConv(width, config.stored_modes)
        )
        # The skip carries the spectral convolution's bias, which costs nothing there.
        self.skip = Pointwise(width, width)
        nn.init.normal_(self.skip.bias, std=width**-0.5)
        self.mlp_hidden = Pointwise(width, config.mlp_channels)
        self.mlp_output = Pointwise(config.mlp_channels, width)
        self.dropout = nn.Dropout(config.channel_mlp_dropout)
        self.gate = nn.Parameter(torch.ones(width))

    def forward(self, field: Tensor) -> Tensor:
        points = field.flatten(0, -2)
        mixed = self.skip(points, self.spectral(field).flatten(0, -2))
        if not self.is_last:
            mixed = F.gelu(mixed)
        mixed = self.dropout(F.gelu(self.mlp_hidden(mixed)))
        mixed = self.dropout(self.mlp_output(mixed))
        mixed = torch.addcmul(mixed, points, self.gate).view(field.shape)
        return mixed if self.is_last else F.gelu(mixed)


class Pointwise(nn.Linear):
    """A linear layer on (points, channels) that can add a second tensor in the same pass."""

    def forward(self, points: Tensor, addend: Tensor | None = None) -> Tensor:
        if not torch.is_autocast_enabled(points.device.type):
            points = points.to(self.weight.dtype)
        return linear(points, self.weight, self.bias, addend)


def _with_positions(field: Tensor) -> Tensor:
    """Append each point's coordinates in [0, 1) as channels, in the order of the input's axes."""
    *grid, batch, _ = field.shape
    dtype = torch.promote_types(field.dtype, torch.float32)
    lines = [torch.arange(size, dtype=dtype, device=field.device) / size for size in grid]
    positions = torch.stack(torch.meshgrid(*lines, indexing="ij")[::-1], dim=-1)
    return torch.cat([field, positions.unsqueeze(-2).expand(*grid, batch, -1)], dim=-1)


def _pad(field: Tensor, margins: Sequence[int]) -> Tensor:
    """Add zeros at both ends of each grid axis, or crop where the margin is negative."""
    if not any(margins):
        return field
    return F.pad(field, [0, 0, 0, 0, *(margin for margin in margins for _ in range(2))])
