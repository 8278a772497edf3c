"""The model and its blocks. Between blocks, a field is laid out as `fourier` describes."""

from collections.abc import Sequence
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwise.errors import ShardwiseError
from shardwise.models.tfno.pointwise import finish_layer, mlp
from shardwise.models.tfno.spectral import DenseSpectralConv, SpectralConv, TuckerSpectralConv
from shardwise.options.tfno import TFNOConfig


class TFNO(nn.Module):
    """Maps (batch, in_channels, *grid) to (batch, out_channels, *grid) on any grid, like `neuralop.models.TFNO`."""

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
        field = self.lifting(_with_positions(x.movedim((0, 1), (-2, -1))))
        margins = [round(share * size) for share, size in zip(self.config.padding_fractions, x.shape[2:], strict=True)]
        field = _pad(field, margins)
        for layer in self.layers:
            field = layer(field)
        field = self.projection(_pad(field, [-margin for margin in margins]))
        return field.movedim((-2, -1), (0, 1)).clone(memory_format=torch.contiguous_format)


class PointwiseMLP(nn.Module):
    """The lifting or the projection: two layers over the channels, or one if there are no hidden channels."""

    def __init__(self, in_channels: int, hidden_channels: int, out_channels: int) -> None:
        super().__init__()
        self.is_linear = hidden_channels == 0
        if not self.is_linear:
            self.hidden_weight, self.hidden_bias = _linear_parameters(in_channels, hidden_channels)
        self.output_weight, self.output_bias = _linear_parameters(hidden_channels or in_channels, out_channels)

    def forward(self, field: Tensor) -> Tensor:
        points = field.flatten(0, -2)
        if not torch.is_autocast_enabled(field.device.type):
            points = points.to(self.output_weight.dtype)
        if self.is_linear:
            points = F.linear(points, self.output_weight, self.output_bias)
        else:
            points = mlp(points, [self.hidden_weight, self.hidden_bias, self.output_weight, self.output_bias])
        return points.unflatten(0, field.shape[:-1])


class FourierLayer(nn.Module):
    """A spectral convolution beside a linear skip, then an MLP beside a gated skip."""

    def __init__(self, config: TFNOConfig, is_last: bool) -> None:
        super().__init__()
        width = config.hidden_channels
        self.is_last = is_last
        self.dropout = config.channel_mlp_dropout
        self.spectral: SpectralConv = (
            TuckerSpectralConv(width, config.stored_modes, config.rank, config.frequency_shift)
            if config.factorization == "tucker"
            else DenseSpectralConv(width, config.stored_modes, config.frequency_shift)
        )
        self.skip_weight, _ = _linear_parameters(width, width)
        self.bias = nn.Parameter(torch.randn(width) * width**-0.5)
        self.gate = nn.Parameter(torch.ones(width))
        self.hidden_weight, self.hidden_bias = _linear_parameters(width, config.mlp_channels)
        self.output_weight, self.output_bias = _linear_parameters(config.mlp_channels, width)

    def forward(self, field: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            # One graph for each grid: with symbolic grid sizes, compiling the transforms takes minutes.
            for axis in range(field.ndim - 2):
                torch._dynamo.mark_static(field, axis)
        mlp_weights = [self.hidden_weight, self.hidden_bias, self.output_weight, self.output_bias]
        points = finish_layer(
            field.flatten(0, -2),
            self.spectral(field).flatten(0, -2),
            [self.skip_weight, self.bias, self.gate, *mlp_weights],
            activate=not self.is_last,
            dropout=self.dropout if self.training else 0.0,
        )
        return points.view(field.shape)


def _linear_parameters(in_channels: int, out_channels: int) -> tuple[nn.Parameter, nn.Parameter]:
    """A weight and a bias for a block to own: ZeRO-3 gathers a submodule's parameters only when it is called."""
    layer = nn.Linear(in_channels, out_channels)
    return nn.Parameter(layer.weight.data), nn.Parameter(layer.bias.data)


def _with_positions(field: Tensor) -> Tensor:
    """Append each point's coordinates in [0, 1) as channels."""
    *grid, batch, _ = field.shape
    dtype = torch.promote_types(field.dtype, torch.float32)
    lines = [torch.arange(size, dtype=dtype, device=field.device) / size for size in grid]
    positions = torch.stack(torch.meshgrid(*lines, indexing="ij"), dim=-1)
    return torch.cat([field, positions.unsqueeze(-2).expand(*grid, batch, -1)], dim=-1)


def _pad(field: Tensor, margins: Sequence[int]) -> Tensor:
    """Add zeros at both ends of each grid axis, or crop where the margin is negative."""
    if not any(margins):
        return field
    return F.pad(field, [0, 0, 0, 0, *(margin for margin in reversed(margins) for _ in range(2))])
