"""Spectral convolutions with real parameters, stored in the order in which they are contracted.

The big parameters are flattened to matrices with many rows, because FSDP cuts along the first axis.
Fields and spectra are laid out as `fourier` describes.
"""

import math
from collections.abc import Sequence

import torch
from tensorly.tucker_tensor import validate_tucker_rank
from torch import Tensor, nn

from shardwise.models.tfno.fourier import kept_modes, to_field, to_spectrum
from shardwise.models.tfno.modes import dense_product
from shardwise.models.tfno.tucker import tucker_product


def shifts(frequency_shift: str | None, grid: Sequence[int]) -> list[int]:
    """By how much the output's frequencies are lowered along each axis. The halved one is never shifted."""
    # neuraloperator 2.0.0 undoes its fftshift with another fftshift, which is one place off on an odd axis.
    return [size % 2 if frequency_shift == "odd_grids" else int(frequency_shift == "always") for size in grid[:-1]] + [
        0
    ]


def windows(frequency_shift: str | None, stored_modes: Sequence[int], modes: Sequence[int]) -> list[slice]:
    """The stored modes that a coarse grid uses: the first of the halved axis, and those around zero of the others."""
    # neuraloperator 2.0.0 takes the middle, which is one place off for an odd count out of an even one.
    starts = [
        (stored - kept) // 2 if frequency_shift == "odd_grids" else stored // 2 - kept // 2
        for stored, kept in zip(stored_modes, modes, strict=True)
    ]
    starts[-1] = 0
    return [slice(start, start + kept) for start, kept in zip(starts, modes, strict=True)]


class SpectralConv(nn.Module):
    """Multiplies each low Fourier mode of a field by its own complex matrix over the channels."""

    def __init__(self, stored_modes: Sequence[int], frequency_shift: str | None) -> None:
        super().__init__()
        self.stored_modes = tuple(stored_modes)
        self.frequency_shift = frequency_shift

    def forward(self, field: Tensor) -> Tensor:
        grid = field.shape[:-2]
        field = field.to(torch.promote_types(field.dtype, torch.float32))
        spectrum = to_spectrum(field, kept_modes(grid, self.stored_modes))
        return to_field(self.mix(spectrum), grid, shifts(self.frequency_shift, grid))

    def mix(self, spectrum: Tensor) -> Tensor:
        """Multiply each mode of a spectrum by its weights."""
        raise NotImplementedError


class DenseSpectralConv(SpectralConv):
    """`weight` is (*modes, 2, out, in), with all axes but the last flattened."""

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
    """The weights as a Tucker core and one factor for each of its axes.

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


def _complex_normal(shape: tuple[int, ...], std: float) -> nn.Parameter:
    """The parts of complex normal numbers, which share the variance equally."""
    return nn.Parameter(torch.empty(shape).normal_(0, std / math.sqrt(2)))
