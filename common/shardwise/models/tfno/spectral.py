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
from shardwise.models.tfno.products import as_real_matrix, multiply


class SpectralConv(nn.Module):
    """Multiplies each low Fourier mode of a field by its own complex matrix over the channels."""

    def __init__(self, channels: int, stored_modes: Sequence[int]) -> None:
        super().__init__()
        self.channels = channels
        self.stored_modes = tuple(stored_modes)

    def forward(self, field: Tensor) -> Tensor:
        *grid, batch, channels = field.shape
        modes = kept_modes(grid, self.stored_modes)
        with torch.autocast(field.device.type, enabled=False):
            spectrum = to_spectrum(field.to(torch.promote_types(field.dtype, torch.float32)), modes)
            spectrum = spectrum.reshape(2, math.prod(modes), batch, channels)
            spectrum = self.mix(spectrum, modes)
            return to_field(spectrum.reshape(2, *modes, batch, channels), grid)

    def mix(self, spectrum: Tensor, modes: Sequence[int]) -> Tensor:
        """Apply the weights of `modes` to a spectrum of shape (2, mode, batch, channels)."""
        raise NotImplementedError

    def windows(self, modes: Sequence[int]) -> list[slice]:
        """The stored modes that a coarse grid uses: the first of the halved axis, and the middle of the others."""
        starts = [(stored - kept) // 2 for stored, kept in zip(self.stored_modes, modes, strict=True)]
        starts[-1] = 0
        return [slice(start, start + kept) for start, kept in zip(starts, modes, strict=True)]


class DenseSpectralConv(SpectralConv):
    """`weight` is (*modes, 2, in, out), with all axes but the last flattened."""

    def __init__(self, channels: int, stored_modes: Sequence[int]) -> None:
        super().__init__(channels, stored_modes)
        self.weight = _complex_normal((math.prod(stored_modes) * 2 * channels, channels), channels**-0.5)

    def mix(self, spectrum: Tensor, modes: Sequence[int]) -> Tensor:
        _, count, batch, channels = spectrum.shape
        weight: Tensor = self.weight
        if tuple(modes) != self.stored_modes:
            weight = weight.view(*self.stored_modes, -1)[tuple(self.windows(modes))]
        real, imaginary = spectrum.unbind()
        rows = torch.stack([real, -imaginary, imaginary, real], dim=2).view(count, 2 * batch, 2 * channels)
        mixed = multiply(rows, weight, (count, 2 * channels, channels))
        return mixed.view(count, batch, 2, channels).permute(2, 0, 1, 3)


class TuckerSpectralConv(SpectralConv):
    """The weights as a Tucker core and one factor for each of its axes. The dense weights are never formed.

    `core` is (first mode rank, 2, *other mode ranks, in rank, out rank), with all axes but the last flattened.
    `in_factor`, `out_factor` and `mode_factor_<axis>` are (size, rank, 2).
    """

    def __init__(self, channels: int, stored_modes: Sequence[int], rank: float) -> None:
        super().__init__(channels, stored_modes)
        ranks = [int(size) for size in validate_tucker_rank((channels, channels, *stored_modes), rank)]
        self.in_rank, self.out_rank = ranks[:2]
        self.mode_ranks = tuple(ranks[2:])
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
        _, count, batch, channels = spectrum.shape
        rows = spectrum.permute(1, 2, 0, 3).reshape(1, count * batch, 2 * channels)
        rows = multiply(rows, self._in_matrix(rows.dtype), (1, 2 * channels, 4 * self.in_rank))
        rows = rows.view(count, 2 * batch, 2 * self.in_rank)
        rows = multiply(rows, self._core_at(modes, rows.dtype), (count, 2 * self.in_rank, self.out_rank))
        rows = rows.view(1, count * batch, 2 * self.out_rank)
        rows = multiply(rows, self._out_matrix(rows.dtype), (1, 2 * self.out_rank, 2 * channels))
        return rows.view(count, batch, 2, channels).permute(2, 0, 1, 3)

    def _core_at(self, modes: Sequence[int], dtype: torch.dtype) -> Tensor:
        """The core with its mode ranks expanded to the modes in use: (*modes, 2, in rank, out rank), flattened."""
        core: Tensor = self.core
        for axis, (factor, window) in enumerate(zip(self.mode_factors, self.windows(modes), strict=True)):
            matrix = as_real_matrix(*factor[window].to(dtype).unbind(-1)).transpose(0, 1)
            if axis == 0:
                matrix = matrix.transpose(2, 3)  # the stored core has the parts after its first axis
            matrix = matrix.reshape(2 * modes[axis], -1)
            rest = math.prod(self.mode_ranks[axis + 1 :]) * self.in_rank * self.out_rank
            core = multiply(matrix, core, (math.prod(modes[:axis]), matrix.shape[1], rest))
        return core

    def _in_matrix(self, dtype: torch.dtype) -> Tensor:
        """Projects onto the in rank, giving (re, -im) and (im, re): the rows of a complex product in real numbers."""
        real, imaginary = self.in_factor.to(dtype).unbind(-1)
        from_real = torch.cat([real, -imaginary, imaginary, real], dim=1)
        from_imaginary = torch.cat([-imaginary, -real, real, -imaginary], dim=1)
        return torch.cat([from_real, from_imaginary])

    def _out_matrix(self, dtype: torch.dtype) -> Tensor:
        return as_real_matrix(*self.out_factor.to(dtype).unbind(-1)).permute(2, 3, 0, 1).contiguous()


def _complex_normal(shape: tuple[int, ...], std: float) -> nn.Parameter:
    """The parts of complex normal numbers, which share the variance equally."""
    return nn.Parameter(torch.empty(shape).normal_(0, std / math.sqrt(2)))
