"""A spectrum times complex weights in Tucker form, as a few real matrix products.

The channels are projected onto the in rank, multiplied by the core as expanded to each mode, and taken back from the
out rank, so the dense weights are never formed. The backward pass is written out because at the default size
autograd's bookkeeping for the many small steps would take a tenth of a training step.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from shardwise.models.tfno.constants import constant
from shardwise.models.tfno.onednn import FastProducts
from shardwise.models.tfno.products import along_axis


def tucker_product(
    spectrum: Tensor, core: Tensor, in_factor: Tensor, out_factor: Tensor, mode_factors: Sequence[Tensor]
) -> Tensor:
    """Mix the channels of a (2, *modes, batch, channels) spectrum, in the precision of that spectrum.

    `core` holds (2, *mode ranks, in rank, out rank) in any shape, and each factor is (size, rank, 2).
    """
    return _TuckerProduct.apply(spectrum, core, in_factor, out_factor, *mode_factors)


@dataclass(frozen=True)
class _RealForm:
    """A real matrix made of two rows of blocks, each block being plus or minus one part of a complex factor."""

    blocks: tuple[tuple[int, int], ...]
    """Row by row, each block's coefficients of the real and of the imaginary part."""
    order: tuple[int, int, int, int]
    """The matrix's axes, two for its rows and two for its columns, out of (block row, block column, size, rank)."""

    def matrix(self, factor: Tensor, dtype: torch.dtype) -> Tensor:
        blocks = constant(_coefficients, self.blocks, dtype, factor.device) @ factor.reshape(-1, 2).T.to(dtype)
        return blocks.view(2, -1, *factor.shape[:2]).permute(self.order).reshape(2 * len(factor), -1)

    def factor_grad(self, matrix_grad: Tensor, factor: Tensor) -> Tensor:
        sizes = (2, len(self.blocks) // 2, *factor.shape[:2])
        grad = matrix_grad.view([sizes[axis] for axis in self.order]).movedim((0, 1, 2, 3), self.order)
        coefficients = constant(_coefficients, self.blocks, grad.dtype, grad.device)
        return (grad.reshape(len(self.blocks), -1).T @ coefficients).view(factor.shape)


def _coefficients(blocks: Sequence[tuple[int, int]], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(blocks, dtype=dtype, device=device)


_RE, _IM, _MINUS_RE, _MINUS_IM = (1, 0), (0, 1), (-1, 0), (0, -1)
# (part, channel) by (4, rank). A product z comes out as the two rows (re z, -im z) and (im z, re z), which times the
# core's stacked parts give the real and the imaginary part of the next product.
_IN_FORM = _RealForm((_RE, _MINUS_IM, _IM, _RE, _MINUS_IM, _MINUS_RE, _RE, _MINUS_IM), (0, 2, 1, 3))
# (part, channel) by (part, rank).
_OUT_FORM = _RealForm((_RE, _MINUS_IM, _IM, _RE), (0, 2, 1, 3))
# (mode, part) by (part, rank), which leaves the parts in front of the next axis to expand.
_MODE_FORM = _RealForm((_RE, _MINUS_IM, _IM, _RE), (2, 0, 1, 3))


def _forms(axes: int) -> list[_RealForm]:
    return [_IN_FORM, _OUT_FORM, *[_MODE_FORM] * axes]


def _as_rows(spectrum: Tensor) -> Tensor:
    """(mode and batch, part and channel)."""
    return spectrum.movedim(0, -2).reshape(-1, 2 * spectrum.shape[-1])


def _as_spectrum(rows: Tensor, shape: Sequence[int]) -> Tensor:
    return rows.view(*shape[1:-1], 2, shape[-1]).movedim(-2, 0)


class _TuckerProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, spectrum: Tensor, core: Tensor, *factors: Tensor) -> Tensor:
        _, *modes, batch, _ = spectrum.shape
        count, in_rank, out_rank = math.prod(modes), factors[0].shape[1], factors[1].shape[1]
        with FastProducts(spectrum.device):
            matrices = [form.matrix(f, spectrum.dtype) for form, f in zip(_forms(len(modes)), factors, strict=True)]
            in_matrix, out_matrix, *mode_matrices = matrices
            cores = [core]
            for axis, matrix in enumerate(mode_matrices):
                cores.append(along_axis(matrix, cores[-1].to(matrix.dtype), math.prod(modes[:axis])))
            rows = _as_rows(spectrum)
            projected = (rows @ in_matrix).view(count, 2 * batch, 2 * in_rank)
            mixed = torch.bmm(projected, cores[-1].view(count, 2 * in_rank, out_rank)).view(-1, 2 * out_rank)
            output = mixed @ out_matrix.T
        # The core itself is saved: a view or a cast copy would stay in memory after ZeRO-3 has released it.
        ctx.save_for_backward(rows, projected, mixed, *factors, *matrices, *cores)
        return _as_spectrum(output, spectrum.shape)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        _, *modes, batch, _ = grad.shape
        rows, projected, mixed, *saved = ctx.saved_tensors
        forms = _forms(len(modes))
        factors, matrices, cores = saved[: len(forms)], saved[len(forms) : 2 * len(forms)], saved[2 * len(forms) :]
        in_matrix, out_matrix, *mode_matrices = matrices
        count, in_rank, out_rank = math.prod(modes), factors[0].shape[1], factors[1].shape[1]
        with FastProducts(grad.device):
            # One name for the running gradient frees each step's memory for the next, while it is still in cache.
            shape, grad = grad.shape, _as_rows(grad)
            out_matrix_grad = grad.T @ mixed
            grad = (grad @ out_matrix).view(count, 2 * batch, out_rank)
            core_grad = torch.bmm(projected.mT, grad)
            grad = torch.bmm(grad, cores[-1].view(count, 2 * in_rank, out_rank).mT).view(-1, 4 * in_rank)
            in_matrix_grad = rows.T @ grad
            grad = grad @ in_matrix.T
            mode_matrix_grads: list[Tensor] = []
            for axis in reversed(range(len(modes))):
                matrix, leading = mode_matrices[axis], math.prod(modes[:axis])
                before = cores[axis].reshape(leading, matrix.shape[1], -1).to(matrix.dtype)
                mode_matrix_grads.insert(0, torch.bmm(core_grad.view(leading, len(matrix), -1), before.mT).sum(0))
                core_grad = along_axis(matrix.T, core_grad, leading)
            matrix_grads = [in_matrix_grad, out_matrix_grad, *mode_matrix_grads]
            factor_grads = [form.factor_grad(g, f) for form, g, f in zip(forms, matrix_grads, factors, strict=True)]
        return _as_spectrum(grad, shape), core_grad.view(cores[0].shape), *factor_grads
