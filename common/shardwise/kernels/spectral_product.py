"""Multiplies each mode of a spectrum by its own complex matrix over the channels, as a few real matrix products.

A spectrum is (2, *modes, batch, channels), and results are in its precision. In between, it is held as rows of
(mode and batch, part and channel). The backward passes are written out, so that they too run under `fast_products` and
their many small steps need no autograd bookkeeping.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from shardwise.kernels.dispatch import constant
from shardwise.kernels.fourier import along_axis
from shardwise.kernels.linear import fast_products, weight_grad


def plain_dense_product(spectrum: Tensor, weights: Tensor) -> Tensor:
    """Mix the channels by weights that hold (*modes, 2, out, in) in any shape."""
    _, *modes, _, channels = spectrum.shape
    matrices = torch.complex(*weights.reshape(*modes, 2, -1, channels).unbind(-3))
    return torch.view_as_real(torch.complex(*spectrum) @ matrices.mT).movedim(-1, 0)


def plain_tucker_product(
    spectrum: Tensor, core: Tensor, in_factor: Tensor, out_factor: Tensor, mode_factors: Sequence[Tensor]
) -> Tensor:
    """Mix the channels by weights in Tucker form, without forming the dense ones.

    `core` holds (2, *mode ranks, out rank, in rank) in any shape, and each factor is (size, rank, 2).
    """
    into, out_of, *factors = (torch.complex(*factor.unbind(-1)) for factor in (in_factor, out_factor, *mode_factors))
    matrices = torch.complex(*core.view(2, *(factor.shape[1] for factor in (*factors, out_of, into))))
    for axis, factor in enumerate(factors):
        matrices = torch.tensordot(factor, matrices, ([1], [axis])).movedim(0, axis)
    return torch.view_as_real(torch.complex(*spectrum) @ into @ matrices.mT @ out_of.T).movedim(-1, 0)


def dense_product(spectrum: Tensor, weights: Tensor) -> Tensor:
    """Return `plain_dense_product`, without keeping a complex copy of the weights for the backward pass."""
    return _DenseProduct.apply(spectrum, weights)


def tucker_product(
    spectrum: Tensor, core: Tensor, in_factor: Tensor, out_factor: Tensor, mode_factors: Sequence[Tensor]
) -> Tensor:
    """Return `plain_tucker_product`."""
    return _TuckerProduct.apply(spectrum, core, in_factor, out_factor, *mode_factors)


def _as_rows(spectrum: Tensor) -> Tensor:
    return spectrum.movedim(0, -2).reshape(-1, 2 * spectrum.shape[-1])


def _as_spectrum(rows: Tensor, shape: Sequence[int]) -> Tensor:
    return rows.view(*shape[1:-1], 2, shape[-1]).movedim(-2, 0)


def _multiply_modes(rows: Tensor, weights: Tensor, modes: Sequence[int]) -> Tensor:
    """Form all four products of a real or imaginary part with another in one batched call, and join them."""
    rows, weights = _by_mode(rows, weights, modes)
    products = torch.bmm(rows, weights.mT).view(-1, 4, weights.shape[1] // 2)
    re_re, re_im, im_re, im_im = products.unbind(1)
    if torch.compiler.is_compiling():  # it does not take strided outputs
        return torch.cat([re_re - im_im, re_im + im_re], dim=1)
    result = products.new_empty(len(products), weights.shape[1])
    real, imaginary = result.chunk(2, dim=1)
    torch.sub(re_re, im_im, out=real)
    torch.add(re_im, im_re, out=imaginary)
    return result


def _multiply_modes_backward(
    grad: Tensor, rows: Tensor, weights: Tensor, modes: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Return the gradients of `rows` and of `weights`, the latter as (mode, part and out, in)."""
    rows_by_mode, weights = _by_mode(rows, weights, modes)
    real, imaginary = grad.chunk(2, dim=1)
    grad = torch.cat([grad, imaginary, -real], dim=1).view(*rows_by_mode.shape[:2], weights.shape[1])
    return torch.bmm(grad, weights).view(rows.shape), torch.bmm(grad.mT, rows_by_mode)


def _by_mode(rows: Tensor, weights: Tensor, modes: Sequence[int]) -> tuple[Tensor, Tensor]:
    count, channels = math.prod(modes), rows.shape[1] // 2
    return rows.reshape(count, -1, channels), weights.reshape(count, -1, channels).to(rows.dtype)


class _DenseProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, spectrum: Tensor, weights: Tensor) -> Tensor:
        rows = _as_rows(spectrum)
        # The parameter itself is saved: a view or a cast copy would stay in memory after ZeRO-3 has released it.
        ctx.save_for_backward(rows, weights)
        with fast_products(rows):
            return _as_spectrum(_multiply_modes(rows, weights, spectrum.shape[1:-2]), spectrum.shape)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        rows, weights = ctx.saved_tensors
        with fast_products(rows):
            rows_grad, weights_grad = _multiply_modes_backward(_as_rows(grad), rows, weights, grad.shape[1:-2])
        return _as_spectrum(rows_grad, grad.shape), weights_grad.view(weights.shape)


@dataclass(frozen=True)
class _RealForm:
    """A complex factor as a real matrix of 2 x 2 blocks, each of them plus or minus one of its parts."""

    blocks: tuple[tuple[int, int], ...]
    """Row by row, each block's coefficients of the real and of the imaginary part."""
    order: tuple[int, int, int, int]
    """The matrix's axes, two for its rows and two for its columns, out of (block row, block column, size, rank)."""

    def matrix(self, factor: Tensor, dtype: torch.dtype) -> Tensor:
        size, rank, _ = factor.shape
        blocks = constant(_coefficients, self.blocks, dtype, factor.device) @ factor.reshape(-1, 2).T.to(dtype)
        return blocks.view(2, 2, size, rank).permute(self.order).reshape(2 * size, 2 * rank)

    def factor_grad(self, matrix_grad: Tensor) -> Tensor:
        size, rank = matrix_grad.shape[0] // 2, matrix_grad.shape[1] // 2
        grad = matrix_grad.view([(2, 2, size, rank)[axis] for axis in self.order]).movedim((0, 1, 2, 3), self.order)
        coefficients = constant(_coefficients, self.blocks, grad.dtype, grad.device)
        return (grad.reshape(4, -1).T @ coefficients).view(size, rank, 2)


def _coefficients(blocks: Sequence[tuple[int, int]], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(blocks, dtype=dtype, device=device)


_RE, _IM, _MINUS_IM = (1, 0), (0, 1), (0, -1)
# From (part, channel) to (part, rank): the only one whose input runs along its rows.
_IN_FORM = _RealForm((_RE, _IM, _MINUS_IM, _RE), (0, 2, 1, 3))
# To (part, channel) from (part, rank).
_OUT_FORM = _RealForm((_RE, _MINUS_IM, _IM, _RE), (0, 2, 1, 3))
# To (mode, part) from (part, rank), which leaves the parts in front of the next axis to expand.
_MODE_FORM = _RealForm((_RE, _MINUS_IM, _IM, _RE), (2, 0, 1, 3))


def _forms(axes: int) -> list[_RealForm]:
    return [_IN_FORM, _OUT_FORM, *[_MODE_FORM] * axes]


class _TuckerProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, spectrum: Tensor, core: Tensor, *factors: Tensor) -> Tensor:
        modes = spectrum.shape[1:-2]
        with fast_products(spectrum):
            in_matrix, out_matrix, *mode_matrices = [
                form.matrix(factor, spectrum.dtype) for form, factor in zip(_forms(len(modes)), factors, strict=True)
            ]
            cores = [core]
            for axis, matrix in enumerate(mode_matrices):
                cores.append(along_axis(matrix, cores[-1].to(matrix.dtype), math.prod(modes[:axis])))
            rows = _as_rows(spectrum)
            projected = rows @ in_matrix
            mixed = _multiply_modes(projected, cores[-1], modes)
            output = mixed @ out_matrix.T
        # The core itself is saved: a view or a cast copy would stay in memory after ZeRO-3 has released it.
        ctx.save_for_backward(rows, projected, mixed, in_matrix, out_matrix, *mode_matrices, *cores)
        return _as_spectrum(output, spectrum.shape)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        shape, modes = grad.shape, grad.shape[1:-2]
        rows, projected, mixed, in_matrix, out_matrix, *saved = ctx.saved_tensors
        mode_matrices, cores = saved[: len(modes)], saved[len(modes) :]
        with fast_products(grad):
            grad = _as_rows(grad)
            out_matrix_grad = weight_grad(grad, mixed)
            grad, core_grad = _multiply_modes_backward(grad @ out_matrix, projected, cores[-1], modes)
            in_matrix_grad = weight_grad(grad, rows).T
            grad = grad @ in_matrix.T
            mode_matrix_grads: list[Tensor] = []
            for axis in reversed(range(len(modes))):
                matrix, leading = mode_matrices[axis], math.prod(modes[:axis])
                before = cores[axis].reshape(leading, matrix.shape[1], -1).to(matrix.dtype)
                mode_matrix_grads.insert(0, torch.bmm(core_grad.view(leading, len(matrix), -1), before.mT).sum(0))
                core_grad = along_axis(matrix.T, core_grad, leading)
            matrix_grads = [in_matrix_grad, out_matrix_grad, *mode_matrix_grads]
            factor_grads = [form.factor_grad(g) for form, g in zip(_forms(len(modes)), matrix_grads, strict=True)]
        return _as_spectrum(grad, shape), core_grad.view(cores[0].shape), *factor_grads
