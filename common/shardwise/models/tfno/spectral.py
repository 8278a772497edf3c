"""Spectral convolutions with real parameters, stored in the order in which they are contracted.

The big parameters are flattened to matrices with many rows, because FSDP cuts along the first axis.
Fields and spectra are laid out as `fourier` describes, and so modes are listed last axis first.
"""

import math
from collections.abc import Sequence

import torch
from tensorly.tucker_tensor import validate_tucker_rank
from torch import Tensor, nn

from shardwise.models.tfno.fourier import as_real_matrix, kept_modes, to_field, to_spectrum
from shardwise.models.tfno.products import linear, multiply


class SpectralConv(nn.Module):
    """Multiplies each low Fourier mode of a field by its own complex matrix over the channels."""

    def __init__(self, channels: int, stored_modes: Sequence[int]) -> None:
        super().__init__()
        self.channels = channels
        self.stored_modes = tuple(reversed(stored_modes))

    def forward(self, field: Tensor) -> Tensor:
        *grid, batch, channels = field.shape
        modes = kept_modes(grid, self.stored_modes)
        with torch.autocast(field.device.type, enabled=False):
            spectrum = to_spectrum(field.to(torch.promote_types(field.dtype, torch.float32)), modes)
            spectrum = spectrum.reshape(math.prod(modes), 2, batch, channels)
            spectrum = self.mix(spectrum, modes)
            return to_field(spectrum.reshape(*modes, 2, batch, channels), grid)

    def mix(self, spectrum: Tensor, modes: Sequence[int]) -> Tensor:
        """Apply the weights of `modes` to a spectrum of shape (mode, 2, batch, channels)."""
        raise NotImplementedError

    def windows(self, modes: Sequence[int]) -> list[slice]:
        """The stored modes that a coarse grid uses: the first of the halved axis, and the middle of the others."""
        starts = [
            (stored - kept) // 2 if axis else 0 for axis, (stored, kept) in enumerate(zip(self.stored_modes, modes))
        ]
        return [slice(start, start + kept) for start, kept in zip(starts, modes, strict=True)]


class DenseSpectralConv(SpectralConv):
    """`weight` is (*modes, 2, in, out), with all axes but the last flattened."""

    def __init__(self, channels: int, stored_modes: Sequence[int]) -> None:
        super().__init__(channels, stored_modes)
        self.weight = _complex_normal((math.prod(stored_modes) * 2 * channels, channels), channels**-0.5)

    def mix(self, spectrum: Tensor, modes: Sequence[int]) -> Tensor:
        count, _, batch, channels = spectrum.shape
        weight: Tensor = self.weight
        if tuple(modes) != self.stored_modes:
            weight = weight.view(*self.stored_modes, -1)[tuple(self.windows(modes))]
        real, imaginary = spectrum.unbind(1)
        rows = torch.stack([torch.cat([real, -imaginary], dim=2), torch.cat([imaginary, real], dim=2)], dim=1)
        mixed = multiply(rows.flatten(1, 2), weight, (count, 2 * channels, channels))
        return mixed.view(count, 2, batch, channels)


class TuckerSpectralConv(SpectralConv):
    """The weights as a Tucker core and one factor for each of its axes. The dense weights are never formed.

    `core` is (first mode rank, 2, *other mode ranks, in rank, out rank), with all axes but the last flattened.
    `in_factor`, `out_factor` and `mode_factor_<axis>` are (size, rank, 2).
    """

    def __init__(self, channels: int, stored_modes: Sequence[int], rank: float) -> None:
        super().__init__(channels, stored_modes)
        ranks = [int(size) for size in validate_tucker_rank((channels, channels, *stored_modes), rank)]
        self.in_rank, self.out_rank = ranks[:2]
        self.mode_ranks = tuple(reversed(ranks[2:]))
        # TensorLy-Torch's rule, which gives the full weights the spread of the dense ones.
        std = (channels * math.prod(ranks)) ** (-0.5 / (len(ranks) + 1))
        self.core = _complex_normal((2 * math.prod(self.mode_ranks) * self.in_rank, self.out_rank), std)
        self.in_factor = _complex_normal((channels, self.in_rank, 2), std)
        self.out_factor = _complex_normal((channels, self.out_rank, 2), std)
        # Not a ParameterList: ZeRO-3 gathers a module's parameters when it is called, and a list never is.
        for axis, (size, mode_rank) in enumerate(zip(self.stored_modes, self.mode_ranks, strict=True)):
            self.register_parameter(f"mode_factor_{axis}", _complex_normal((size, mode_rank, 2), std))

    @property
    def mode_factors(self) -> list[Tensor]:
        return [getattr(self, f"mode_factor_{axis}") for axis in range(len(self.mode_ranks))]

    def mix(self, spectrum: Tensor, modes: Sequence[int]) -> Tensor:
        count, _, batch, channels = spectrum.shape
        rows = spectrum.transpose(1, 2).reshape(count * batch, 2 * channels)
        rows = linear(rows, self._in_matrix(rows.dtype)).view(count, 2 * batch, 2 * self.in_rank)
        rows = multiply(rows, self._core_at(modes, rows.dtype), (count, 2 * self.in_rank, self.out_rank))
        rows = linear(rows.view(count * batch, 2 * self.out_rank), self._out_matrix(rows.dtype))
        return rows.view(count, batch, 2, channels).transpose(1, 2)

    def _core_at(self, modes: Sequence[int], dtype: torch.dtype) -> Tensor:
        """The core with its mode ranks expanded to the modes in use: (*modes, 2, in rank, out rank), flattened."""
        core: Tensor = self.core
        for axis, (factor, window) in enumerate(zip(self.mode_factors, self.windows(modes), strict=True)):
            matrix = as_real_matrix(*factor[window].to(dtype).unbind(-1))
            if axis == 0:
                matrix = matrix.transpose(2, 3)  # the stored core has the parts after its first axis
            matrix = matrix.reshape(2 * modes[axis], -1)
            rest = math.prod(self.mode_ranks[axis + 1 :]) * self.in_rank * self.out_rank
            core = multiply(matrix, core, (math.prod(modes[:axis]), matrix.shape[1], rest))
        return core

    def _in_matrix(self, dtype: torch.dtype) -> Tensor:
        """Projects onto the in rank, giving (re, -im) and (im, re): the rows of a complex product in real numbers."""
        real, imaginary = self.in_factor.to(dtype).permute(2, 1, 0)
        to_real, to_imaginary = as_real_matrix(real, imaginary).flatten(2).unbind(1)
        return torch.cat([to_real, -to_imaginary, to_imaginary, to_real])

    def _out_matrix(self, dtype: torch.dtype) -> Tensor:
        matrix = as_real_matrix(*self.out_factor.to(dtype).unbind(-1))
        return matrix.transpose(0, 1).reshape(2 * self.channels, 2 * self.out_rank)


def _complex_normal(shape: tuple[int, ...], std: float) -> nn.Parameter:
    """The parts of complex normal numbers, which share the variance equally."""
    return nn.Parameter(torch.empty(shape).normal_(0, std / math.sqrt(2)))
