"""Matrix products that take the fast route in the backward pass too, which autograd's own would not."""

from typing import Any

import torch
from torch import Tensor

from shardwise.models.tfno.onednn import fast_products


def as_real_matrix(real: Tensor, imaginary: Tensor) -> Tensor:
    """A complex matrix as the real one of shape (2, rows, 2, columns) that acts on real and imaginary parts."""
    return torch.stack([torch.stack([real, -imaginary], dim=1), torch.stack([imaginary, real], dim=1)])


def multiply(left: Tensor, right: Tensor, right_shape: tuple[int, int, int]) -> Tensor:
    """`left @ right.reshape(right_shape)` in the precision of `left`, which is one matrix or a batch of them.

    `right` is reshaped and cast here so that the backward pass keeps the tensor itself: a saved view or copy of a
    parameter would hold its full size in memory after ZeRO-3 has released it.
    """
    if torch.compiler.is_compiling():
        return _batched_product(left, right.reshape(right_shape).to(left.dtype))
    return _Multiply.apply(left, right, right_shape)


def _batched_product(left: Tensor, right: Tensor) -> Tensor:
    return torch.bmm(left.expand(len(right), -1, -1), right)


class _Multiply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, right_shape: tuple[int, int, int]) -> Tensor:
        ctx.save_for_backward(left, right if ctx.needs_input_grad[0] else None)
        ctx.given_shape, ctx.right_shape = right.shape, right_shape
        with fast_products(left.device):
            return _batched_product(left, right.reshape(right_shape).to(left.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        left, right = ctx.saved_tensors
        grad_left = grad_right = None
        with fast_products(left.device):
            if ctx.needs_input_grad[0]:
                grad_left = torch.bmm(grad, right.reshape(ctx.right_shape).to(left.dtype).mT).sum_to_size(left.shape)
            if ctx.needs_input_grad[1]:
                grad_right = _batched_product(left.mT, grad).reshape(ctx.given_shape)
        return grad_left, grad_right, None
