"""Matrix products that take the fast route in the backward pass too, which autograd's own would not."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.models.tfno.onednn import FastProducts


def along_axis(matrix: Tensor, values: Tensor, leading: int) -> Tensor:
    """`matrix` applied to the middle axis of `values` seen as (leading, matrix columns, the rest)."""
    # Not matmul, which would transpose and copy the batch in order to treat it as one matrix.
    return torch.bmm(matrix.expand(leading, -1, -1), values.reshape(leading, matrix.shape[1], -1))


def along_axes(values: Tensor, matrices: Sequence[Tensor], leading: Sequence[int], shape: Sequence[int]) -> Tensor:
    """`along_axis` with each constant matrix in turn, giving a tensor of `shape`."""
    return _AlongAxes.apply(values, tuple(leading), tuple(shape), *matrices)


def times_weights(rows: Tensor, weights: Tensor) -> Tensor:
    """`torch.bmm`, with `weights` reshaped to fit and cast to the precision of `rows`."""
    return _TimesWeights.apply(rows, weights)


class _AlongAxes(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, leading: Sequence[int], shape: Sequence[int], *matrices: Tensor) -> Tensor:
        ctx.save_for_backward(*matrices)
        ctx.leading, ctx.given_shape = leading, values.shape
        with FastProducts(values.device):
            for matrix, count in zip(matrices, leading, strict=True):
                values = along_axis(matrix, values, count)
        return values.view(shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        matrices = ctx.saved_tensors
        with FastProducts(grad.device):
            for matrix, count in zip(matrices[::-1], ctx.leading[::-1], strict=True):
                grad = along_axis(matrix.T, grad, count)
        return grad.view(ctx.given_shape), None, None, *[None] * len(matrices)


class _TimesWeights(torch.autograd.Function):
    # The parameter itself is saved: a view or a cast copy would stay in memory after ZeRO-3 has released it.
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weights)
        with FastProducts(rows.device):
            return torch.bmm(rows, weights.reshape(len(rows), rows.shape[2], -1).to(rows.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        rows, weights = ctx.saved_tensors
        with FastProducts(rows.device):
            rows_grad = torch.bmm(grad, weights.reshape(len(rows), rows.shape[2], -1).to(rows.dtype).mT)
            return rows_grad, torch.bmm(rows.mT, grad).view(weights.shape)
