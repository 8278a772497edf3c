"""Fourier transforms that compute only the modes which a layer keeps.

A field is (*grid, batch, channels). Its spectrum is (2, *modes, batch, channels), real part then imaginary, and holds
half of the last axis's frequencies. In these layouts each stage of a transform is one matrix product, with no copy.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.kernels.dispatch import constant
from shardwise.kernels.linear import fast_products

# A DFT matrix costs in proportion to the modes kept, and an FFT does not. They cross at about this n_modes.
MAX_MATRIX_MODES = 96


def kept_modes(grid: Sequence[int], stored_modes: Sequence[int]) -> list[int]:
    """Return how many of the stored modes a grid resolves along each axis."""
    available = [*grid[:-1], grid[-1] // 2 + 1]
    return [min(count, limit) for count, limit in zip(stored_modes, available, strict=True)]


def fix_grid_size(field: Tensor) -> None:
    """Make torch.compile build one graph for each grid. With symbolic sizes, compiling the transforms takes minutes."""
    if torch.compiler.is_compiling():
        for axis in range(field.ndim - 2):
            torch._dynamo.mark_static(field, axis)


def to_spectrum(field: Tensor, modes: Sequence[int]) -> Tensor:
    """Return the lowest `modes` Fourier coefficients of a field, divided by the number of grid points."""
    *grid, batch, channels = field.shape
    if _prefers_fft(modes, batch):
        return _fft(field, modes)
    return _by_matrices(field, grid, modes, [0] * len(grid), False, (2, *modes, batch, channels))


def to_field(spectrum: Tensor, grid: Sequence[int], shifts: Sequence[int]) -> Tensor:
    """Return the real field on `grid` with only these coefficients, each axis's frequencies lowered by its shift."""
    _, *modes, batch, channels = spectrum.shape
    if _prefers_fft(modes, batch):
        return _inverse_fft(spectrum, grid, shifts)
    return _by_matrices(spectrum, grid, modes, shifts, True, (*grid, batch, channels))


def _prefers_fft(modes: Sequence[int], batch: int) -> bool:
    return max([*modes[:-1], 2 * modes[-1]]) > MAX_MATRIX_MODES and batch > 0  # the FFT libraries refuse an empty batch


def _by_matrices(
    values: Tensor,
    grid: Sequence[int],
    modes: Sequence[int],
    shifts: Sequence[int],
    inverse: bool,
    shape: Sequence[int],
) -> Tensor:
    """Transform one axis at a time. The axes in front of it are on the grid, and those behind it are modes."""
    last = len(grid) - 1
    axes = range(last + 1) if inverse else range(last, -1, -1)
    matrices = [
        constant(_dft_matrix, grid[axis], modes[axis], shifts[axis], axis == last, inverse, values.dtype, values.device)
        for axis in axes
    ]
    return _AlongAxes.apply(values, tuple(math.prod(grid[:axis]) for axis in axes), tuple(shape), *matrices)


def _frequencies(size: int, count: int, shift: int, device: torch.device) -> Tensor:
    """Return where the kept modes lie in the full spectrum of an axis that is not halved."""
    return (torch.arange(count, device=device) - count // 2 - shift) % size


def _mirrored(size: int, count: int, device: torch.device) -> Tensor:
    """Mark the modes of the halved axis that also stand for a negative frequency: all but the constant and Nyquist."""
    return 2 * torch.arange(count, device=device) % size != 0


def _dft_matrix(
    size: int, count: int, shift: int, halved: bool, inverse: bool, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Return the map from (point, part) to (part, mode), or back. The halved axis's points are real: one part."""
    frequencies = torch.arange(count, device=device) if halved else _frequencies(size, count, shift, device)
    angles = (frequencies[:, None] * torch.arange(size, device=device) % size).double() * (-2 * math.pi / size)
    cos, sin = angles.cos(), angles.sin()
    matrix = torch.stack([torch.stack([cos, -sin], dim=-1), torch.stack([sin, cos], dim=-1)])
    if halved:
        matrix = matrix[..., 0]
        if inverse:
            matrix = matrix * (1 + _mirrored(size, count, device))[:, None]
    matrix = matrix.reshape(2 * count, -1)
    return (matrix.T if inverse else matrix / size).to(dtype).contiguous()


def _fft(field: Tensor, modes: Sequence[int]) -> Tensor:
    *grid, batch, channels = field.shape
    signals = _Transpose.apply(field.reshape(-1, batch * channels)).view(batch, channels, *grid)
    values = torch.view_as_complex(_TruncatedRealFFT.apply(signals, modes[-1]))
    for axis in range(len(grid) - 1):
        kept = _frequencies(grid[axis], modes[axis], 0, field.device)
        values = torch.fft.fft(values, dim=axis + 2, norm="forward").index_select(axis + 2, kept)
    return torch.view_as_real(values).movedim((-1, 0, 1), (0, -2, -1))


def _inverse_fft(spectrum: Tensor, grid: Sequence[int], shifts: Sequence[int]) -> Tensor:
    _, *modes, batch, channels = spectrum.shape
    values = torch.complex(*spectrum.movedim((-2, -1), (1, 2)).contiguous().unbind())
    for axis in range(len(grid) - 1):
        kept = _frequencies(grid[axis], modes[axis], shifts[axis], values.device)
        full = values.new_zeros(batch, channels, *grid[: axis + 1], *modes[axis + 1 :])
        values = torch.fft.ifft(full.index_copy_(axis + 2, kept, values), dim=axis + 2, norm="forward")
    signals = _inverse_real_fft(values.real, values.imag, grid[-1])
    return _Transpose.apply(signals.reshape(batch * channels, -1)).view(*grid, batch, channels)


def _inverse_real_fft(real: Tensor, imaginary: Tensor, size: int) -> Tensor:
    # cuFFT's result is undefined unless the modes that are their own mirror image are real.
    values = torch.complex(real, imaginary * _mirrored(size, real.shape[-1], real.device))
    return torch.fft.irfft(values, n=size, norm="forward")


class _Transpose(torch.autograd.Function):
    """A transposed copy of a matrix, and of its gradient: that and a contiguous FFT beat an FFT with strides."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor) -> Tensor:
        return matrix.T.contiguous()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad.T.contiguous()


class _TruncatedRealFFT(torch.autograd.Function):
    """The first modes along the last axis, as (..., mode, 2). Autograd's backward would be a full complex FFT."""

    @staticmethod
    def forward(ctx: Any, signals: Tensor, count: int) -> Tensor:
        ctx.size = signals.shape[-1]
        return torch.view_as_real(torch.fft.rfft(signals))[..., :count, :] / ctx.size

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        repeats = 1 + _mirrored(ctx.size, grad.shape[-2], grad.device)
        real, imaginary = (grad / (repeats * ctx.size)[:, None]).unbind(-1)
        return _inverse_real_fft(real, imaginary, ctx.size), None


def along_axis(matrix: Tensor, values: Tensor, leading: int) -> Tensor:
    """Apply `matrix` to the middle axis of `values` seen as (leading, matrix columns, the rest)."""
    if leading == 1:
        return matrix @ values.reshape(matrix.shape[1], -1)
    # Not matmul, which would transpose and copy the batch in order to treat it as one matrix.
    return torch.bmm(matrix.expand(leading, -1, -1), values.reshape(leading, matrix.shape[1], -1))


class _AlongAxes(torch.autograd.Function):
    """`along_axis` with each constant matrix in turn. Autograd's backward would run outside `fast_products`."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, leading: Sequence[int], shape: Sequence[int], *matrices: Tensor) -> Tensor:
        ctx.save_for_backward(*matrices)
        ctx.leading, ctx.given_shape = leading, values.shape
        with fast_products(values):
            for matrix, count in zip(matrices, leading, strict=True):
                values = along_axis(matrix, values, count)
        return values.view(shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        matrices = ctx.saved_tensors
        with fast_products(grad):
            for matrix, count in zip(matrices[::-1], ctx.leading[::-1], strict=True):
                grad = along_axis(matrix.T, grad, count)
        return grad.view(ctx.given_shape), None, None, *[None] * len(matrices)
