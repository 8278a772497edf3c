"""Matrix products, each in the form that is fastest for its shape."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.models.onednn import fast_products


def weight_grad(grad: Tensor, rows: Tensor) -> Tensor:
    """`grad.T @ rows` for tall matrices. The transposed operand gets copied, so that is the narrower one."""
    return (rows.T @ grad).T if rows.shape[1] < grad.shape[1] else grad.T @ rows


def along_axis(matrix: Tensor, values: Tensor, leading: int) -> Tensor:
    """`matrix` applied to the middle axis of `values` seen as (leading, matrix columns, the rest)."""
    if leading == 1:
        return matrix @ values.reshape(matrix.shape[1], -1)
    # Not matmul, which would transpose and copy the batch in order to treat it as one matrix.
    return torch.bmm(matrix.expand(leading, -1, -1), values.reshape(leading, matrix.shape[1], -1))


def along_axes(values: Tensor, matrices: Sequence[Tensor], leading: Sequence[int], shape: Sequence[int]) -> Tensor:
    """`along_axis` with each constant matrix in turn, giving a tensor of `shape`."""
    return _AlongAxes.apply(values, tuple(leading), tuple(shape), *matrices)


class _AlongAxes(torch.autograd.Function):
    """Autograd's own backward pass would run outside `fast_products`."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, leading: Sequence[int], shape: Sequence[int], *matrices: Tensor) -> Tensor:
        ctx.save_for_backward(*matrices)
        ctx.leading, ctx.given_shape = leading, values.shape
        with fast_products(values.device):
            for matrix, count in zip(matrices, leading, strict=True):
                values = along_axis(matrix, values, count)
        return values.view(shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        matrices = ctx.saved_tensors
        with fast_products(grad.device):
            for matrix, count in zip(matrices[::-1], ctx.leading[::-1], strict=True):
                grad = along_axis(matrix.T, grad, count)
        return grad.view(ctx.given_shape), None, None, *[None] * len(matrices)
