"""A spectrum times complex weights in Tucker form, as a few real matrix products.

The channels are projected onto the in rank, multiplied by the core as expanded to each mode, and taken back from the
out rank, so the dense weights are never formed. The backward pass is written out, so that it too runs
under `fast_products` and its many small steps need no autograd bookkeeping.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from shardwise.models.onednn import fast_products
from shardwise.models.tfno.constants import constant
from shardwise.models.tfno.modes import as_rows, as_spectrum, multiply_modes, multiply_modes_backward
from shardwise.models.tfno.products import along_axis, weight_grad


def tucker_product(
    spectrum: Tensor, core: Tensor, in_factor: Tensor, out_factor: Tensor, mode_factors: Sequence[Tensor]
) -> Tensor:
    """Mix the channels of a (2, *modes, batch, channels) spectrum, in the precision of that spectrum.

    `core` holds (2, *mode ranks, out rank, in rank) in any shape, and each factor is (size, rank, 2).
    """
    return _TuckerProduct.apply(spectrum, core, in_factor, out_factor, *mode_factors)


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
        with fast_products(spectrum.device):
            in_matrix, out_matrix, *mode_matrices = [
                form.matrix(factor, spectrum.dtype) for form, factor in zip(_forms(len(modes)), factors, strict=True)
            ]
            cores = [core]
            for axis, matrix in enumerate(mode_matrices):
                cores.append(along_axis(matrix, cores[-1].to(matrix.dtype), math.prod(modes[:axis])))
            rows = as_rows(spectrum)
            projected = rows @ in_matrix
            mixed = multiply_modes(projected, cores[-1], modes)
            output = mixed @ out_matrix.T
        # The core itself is saved: a view or a cast copy would stay in memory after ZeRO-3 has released it.
        ctx.save_for_backward(rows, projected, mixed, in_matrix, out_matrix, *mode_matrices, *cores)
        return as_spectrum(output, spectrum.shape)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        shape, modes = grad.shape, grad.shape[1:-2]
        rows, projected, mixed, in_matrix, out_matrix, *saved = ctx.saved_tensors
        mode_matrices, cores = saved[: len(modes)], saved[len(modes) :]
        with fast_products(grad.device):
            grad = as_rows(grad)
            out_matrix_grad = weight_grad(grad, mixed)
            grad, core_grad = multiply_modes_backward(grad @ out_matrix, projected, cores[-1], modes)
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
        return as_spectrum(grad, shape), core_grad.view(cores[0].shape), *factor_grads
