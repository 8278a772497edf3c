"""The Fourier neural operator and its blocks.

Between blocks a field is (*grid, batch, channels), and a spectrum is (2, *modes, batch, channels). Complex weights are
stored as real numbers, in the order in which they are contracted. The big ones are flattened to matrices with many
rows, because FSDP cuts along the first axis.
"""

import math
from collections.abc import Sequence
from typing import ClassVar

import torch
import torch.nn.functional as F
from tensorly.tucker_tensor import validate_tucker_rank
from torch import Tensor, nn

from shardwise.errors import ShardwiseError
from shardwise.kernels.fourier import fix_grid_size, kept_modes, to_field, to_spectrum
from shardwise.kernels.pointwise import finish_layer, mlp
from shardwise.kernels.spectral_product import dense_product, tucker_product
from shardwise.options.models import TFNOConfig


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
        field = self.lifting(_with_positions(x.movedim((0, 1), (-2, -1))))  # (*grid, batch, width)
        margins = [round(share * size) for share, size in zip(self.config.padding_fractions, x.shape[2:], strict=True)]
        field = _pad(field, margins)
        for layer in self.layers:
            field = layer(field)
        field = self.projection(_pad(field, [-margin for margin in margins]))  # (*grid, batch, out_channels)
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
        hidden = [] if self.is_linear else [self.hidden_weight, self.hidden_bias]
        points = mlp(field.flatten(0, -2), [*hidden, self.output_weight, self.output_bias])
        return points.unflatten(0, field.shape[:-1])


class FourierLayer(nn.Module):
    """A spectral convolution beside a linear skip, then an MLP beside a gated skip.

        mixed = gelu(spectral(field) + skip_weight @ field + bias)
        field = gelu(mlp(mixed) + gate * field)

    The last layer has neither GELU.
    """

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
        fix_grid_size(field)
        mlp_weights = [self.hidden_weight, self.hidden_bias, self.output_weight, self.output_bias]
        points = finish_layer(
            field.flatten(0, -2),
            self.spectral(field).flatten(0, -2),
            [self.skip_weight, self.bias, self.gate, *mlp_weights],
            activate=not self.is_last,
            dropout=self.dropout if self.training else 0.0,
            batch=field.shape[-2],
        )
        return points.view(field.shape)


class SpectralConv(nn.Module):
    """Multiplies each low Fourier mode of a field by its own complex matrix over the channels."""

    def __init__(self, stored_modes: Sequence[int], frequency_shift: str | None) -> None:
        super().__init__()
        self.stored_modes = tuple(stored_modes)
        self.frequency_shift = frequency_shift

    def forward(self, field: Tensor) -> Tensor:
        grid = field.shape[:-2]
        field = field.to(torch.promote_types(field.dtype, torch.float32))
        spectrum = to_spectrum(field, kept_modes(grid, self.stored_modes))  # (2, *modes, batch, width)
        return to_field(self.mix(spectrum), grid, shifts(self.frequency_shift, grid))  # (*grid, batch, width)

    def mix(self, spectrum: Tensor) -> Tensor:
        """Multiply each mode of a spectrum by its weights."""
        raise NotImplementedError


class DenseSpectralConv(SpectralConv):
    """A spectral convolution whose `weight` is (*modes, 2, out, in), with all axes but the last flattened."""

    def __init__(self, channels: int, stored_modes: Sequence[int], frequency_shift: str | None) -> None:
        super().__init__(stored_modes, frequency_shift)
        self.weight = _complex_normal((math.prod(stored_modes) * 2 * channels, channels), channels**-0.5)

    def mix(self, spectrum: Tensor) -> Tensor:
        modes = spectrum.shape[1:-2]
        weight: Tensor = self.weight
        if tuple(modes) != self.stored_modes:
            weight = weight.view(*self.stored_modes, -1)[tuple(windows(self.frequency_shift, self.stored_modes, modes))]
        return dense_product(spectrum, weight)


class TuckerSpectralConv(SpectralConv):
    """A spectral convolution whose weights are a Tucker core and one factor for each of its axes.

    `core` is (2, *mode ranks, out rank, in rank), with all axes but the last flattened.
    `in_factor`, `out_factor` and `mode_factor_<axis>` are (size, rank, 2).
    """

    def __init__(self, channels: int, stored_modes: Sequence[int], rank: float, frequency_shift: str | None) -> None:
        super().__init__(stored_modes, frequency_shift)
        ranks = [int(size) for size in validate_tucker_rank((channels, channels, *stored_modes), rank)]
        in_rank, out_rank, *mode_ranks = ranks
        # TensorLy-Torch's rule, which gives the full weights the spread of the dense ones.
        std = (channels * math.prod(ranks)) ** (-0.5 / (len(ranks) + 1))
        self.core = _complex_normal((2 * math.prod(mode_ranks) * out_rank, in_rank), std)
        self.in_factor = _complex_normal((channels, in_rank, 2), std)
        self.out_factor = _complex_normal((channels, out_rank, 2), std)
        # Not a ParameterList: ZeRO-3 gathers a module's parameters when it is called, and a list never is.
        for axis, (size, mode_rank) in enumerate(zip(self.stored_modes, mode_ranks, strict=True)):
            self.register_parameter(f"mode_factor_{axis}", _complex_normal((size, mode_rank, 2), std))

    @property
    def mode_factors(self) -> list[Tensor]:
        return [getattr(self, f"mode_factor_{axis}") for axis in range(len(self.stored_modes))]

    def mix(self, spectrum: Tensor) -> Tensor:
        modes, mode_factors = spectrum.shape[1:-2], self.mode_factors
        if tuple(modes) != self.stored_modes:
            used = windows(self.frequency_shift, self.stored_modes, modes)
            mode_factors = [factor[window] for factor, window in zip(mode_factors, used, strict=True)]
        return tucker_product(spectrum, self.core, self.in_factor, self.out_factor, mode_factors)


def shifts(frequency_shift: str | None, grid: Sequence[int]) -> list[int]:
    """Return by how much the output's frequencies are lowered along each axis. The halved one is never shifted."""
    # neuraloperator 2.0.0 undoes its fftshift with another fftshift, which is one place off on an odd axis.
    lowered = [size % 2 if frequency_shift == "odd_grids" else int(frequency_shift == "always") for size in grid[:-1]]
    return [*lowered, 0]


def windows(frequency_shift: str | None, stored_modes: Sequence[int], modes: Sequence[int]) -> list[slice]:
    """Return the stored modes that a coarse grid uses: the halved axis's first, and the others' around zero."""
    # neuraloperator 2.0.0 takes the middle, which is one place off for an odd count out of an even one.
    starts = [
        (stored - kept) // 2 if frequency_shift == "odd_grids" else stored // 2 - kept // 2
        for stored, kept in zip(stored_modes, modes, strict=True)
    ]
    starts[-1] = 0
    return [slice(start, start + kept) for start, kept in zip(starts, modes, strict=True)]


def _complex_normal(shape: tuple[int, ...], std: float) -> nn.Parameter:
    """Draw the parts of complex normal numbers, which share the variance equally."""
    return nn.Parameter(torch.empty(shape).normal_(0, std / math.sqrt(2)))


def _linear_parameters(in_channels: int, out_channels: int) -> tuple[nn.Parameter, nn.Parameter]:
    """Return a weight and a bias for a block to own: ZeRO-3 gathers a submodule's only when it is called."""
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
