"""Fourier transforms that compute only the modes which a layer keeps.

A field is (*grid, batch, channels) and its spectrum is (*modes, 2, batch, channels), with the real and imaginary
parts along the axis of 2. Both list the grid's axes last to first: the axis whose spectrum is halved then leads, and
every stage of a transform is one matrix product on contiguous memory.
"""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from shardwise.models.tfno.products import multiply

# A DFT matrix costs in proportion to the modes kept, and an FFT does not. This is about where they cross.
MAX_MATRIX_MODES = 96


def kept_modes(grid: Sequence[int], stored_modes: Sequence[int]) -> list[int]:
    """How many of the stored modes a grid resolves along each axis."""
    available = [grid[0] // 2 + 1, *grid[1:]]
    return [min(count, limit) for count, limit in zip(stored_modes, available, strict=True)]


def to_spectrum(field: Tensor, modes: Sequence[int]) -> Tensor:
    """The lowest `modes` Fourier coefficients of a field, divided by the number of grid points."""
    *grid, batch, channels = field.shape
    if _prefers_fft(modes, batch):
        return _fft(field, modes)
    values = field
    for axis in range(len(grid)):
        matrix = _dft_matrix(grid[axis], modes[axis], axis == 0, False, field.dtype, field.device)
        values = _along_axis(matrix, values, modes[:axis], field.shape[axis + 1 :])
    return values.view(*modes, 2, batch, channels)


def to_field(spectrum: Tensor, grid: Sequence[int]) -> Tensor:
    """The real field on `grid` that has these coefficients and no others."""
    *modes, _, batch, channels = spectrum.shape
    if _prefers_fft(modes, batch):
        return _inverse_fft(spectrum, grid)
    values = spectrum
    for axis in reversed(range(len(grid))):
        matrix = _dft_matrix(grid[axis], modes[axis], axis == 0, True, spectrum.dtype, spectrum.device)
        values = _along_axis(matrix, values, modes[:axis], (*grid[axis + 1 :], batch, channels))
    return values.view(*grid, batch, channels)


def as_real_matrix(real: Tensor, imaginary: Tensor) -> Tensor:
    """A complex (rows, columns) matrix as a real one of shape (rows, 2, 2, columns): output part, then input part."""
    return torch.stack([real, -imaginary, imaginary, real], dim=1).unflatten(1, (2, 2))


def _along_axis(matrix: Tensor, values: Tensor, before: Sequence[int], after: Sequence[int]) -> Tensor:
    return multiply(matrix, values, (_count(before), matrix.shape[1], _count(after)))


def _count(sizes: Sequence[int]) -> int:
    return math.prod(list(sizes))


def _prefers_fft(modes: Sequence[int], batch: int) -> bool:
    return max(modes) > MAX_MATRIX_MODES and batch > 0  # the FFT libraries refuse an empty batch


def _frequencies(size: int, count: int, inverse: bool, device: torch.device) -> Tensor:
    """Where the kept modes lie in the full spectrum of an axis that is not halved."""
    # neuraloperator undoes its fftshift with another fftshift, which on an odd axis lowers every frequency by one.
    lowest = -(count // 2) - (size % 2 if inverse else 0)
    return (torch.arange(count, device=device) + lowest) % size


def _mirrored(size: int, count: int, device: torch.device) -> Tensor:
    """Which modes of the halved axis also stand for their negative frequency: all but the constant and Nyquist."""
    return 2 * torch.arange(count, device=device) % size != 0


def _build_dft_matrix(
    size: int, count: int, halved: bool, inverse: bool, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """One stage of a transform. Its mode side is ordered (mode, part); its grid side (part, point), or just points."""
    frequencies = torch.arange(count, device=device) if halved else _frequencies(size, count, inverse, device)
    turns = (frequencies[:, None] * torch.arange(size, device=device) % size).double() / size
    matrix = as_real_matrix(torch.cos(2 * math.pi * turns), -torch.sin(2 * math.pi * turns))
    if halved:
        matrix = matrix[:, :, 0]
        if inverse:
            matrix = matrix * (1 + _mirrored(size, count, device))[:, None, None]
    matrix = matrix.reshape(2 * count, -1)
    return (matrix.T if inverse else matrix / size).to(dtype).contiguous()


@functools.lru_cache(maxsize=128)
def _cached_dft_matrix(
    size: int, count: int, halved: bool, inverse: bool, dtype: torch.dtype, device: torch.device
) -> Tensor:
    with torch.inference_mode(False):  # training could not use a tensor that was made in inference mode
        return _build_dft_matrix(size, count, halved, inverse, dtype, device)


def _dft_matrix(size: int, count: int, halved: bool, inverse: bool, dtype: torch.dtype, device: torch.device) -> Tensor:
    source = _build_dft_matrix if torch.compiler.is_compiling() else _cached_dft_matrix
    return source(size, count, halved, inverse, dtype, device)


def _fft(field: Tensor, modes: Sequence[int]) -> Tensor:
    values = torch.fft.rfft(field, dim=0, norm="forward")[: modes[0]]
    for axis in range(1, len(modes)):
        kept = _frequencies(field.shape[axis], modes[axis], False, field.device)
        values = torch.fft.fft(values, dim=axis, norm="forward").index_select(axis, kept)
    return torch.view_as_real(values).movedim(-1, -3)


def _inverse_fft(spectrum: Tensor, grid: Sequence[int]) -> Tensor:
    values = torch.complex(*spectrum.unbind(-3))
    for axis in reversed(range(1, len(grid))):
        kept = _frequencies(grid[axis], values.shape[axis], True, values.device)
        full = values.new_zeros(*values.shape[:axis], grid[axis], *values.shape[axis + 1 :])
        values = torch.fft.ifft(full.index_copy(axis, kept, values), dim=axis, norm="forward")
    # cuFFT's result is undefined unless the modes that are their own mirror image are real.
    mirrored = _mirrored(grid[0], len(values), values.device).view(-1, *[1] * (values.ndim - 1))
    values = torch.complex(values.real, values.imag * mirrored)
    return torch.fft.irfft(values, n=grid[0], dim=0, norm="forward")
