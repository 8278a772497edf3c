"""Matrix products, forward and backward, by the fastest route that the device has."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# torch sends float32 products to MKL, which runs at half of oneDNN's speed on AMD processors with AVX-512.
USE_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
# Below this many multiplications, oneDNN's cost per call outweighs its speed.
ONEDNN_MIN_WORK = 1 << 21


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, addend: Tensor | None = None) -> Tensor:
    """`F.linear(x, weight, bias) + addend`, for a matrix `x`."""
    if _suits_onednn(x, weight.T):
        return _Linear.apply(x, weight, bias, addend)
    return _plain_linear(x, weight, bias, addend)


def multiply(left: Tensor, right: Tensor, right_shape: tuple[int, int, int]) -> Tensor:
    """`left @ right.reshape(right_shape)` in the precision of `left`, which is one matrix or a batch of them.

    `right` is reshaped and cast here so that the backward pass keeps the tensor itself: a saved view or copy of a
    parameter would hold its full size in memory after ZeRO-3 has released it.
    """
    if torch.compiler.is_compiling():
        return _batched_product(left, right.reshape(right_shape).to(left.dtype))
    return _Multiply.apply(left, right, right_shape)


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    return (
        USE_ONEDNN
        and not torch.compiler.is_compiling()
        and left.is_cpu
        and left.dtype == right.dtype == torch.float32
        and left.numel() * right.shape[1] >= ONEDNN_MIN_WORK
        and torch.backends.mkldnn.enabled
        and not torch.is_autocast_enabled("cpu")
    )


def _plain_linear(x: Tensor, weight: Tensor, bias: Tensor | None, addend: Tensor | None) -> Tensor:
    result = F.linear(x, weight, bias)
    return result if addend is None else result + addend.to(result.dtype)


def _product(left: Tensor, right: Tensor) -> Tensor:
    # oneDNN's operator has no derivative, which a backward pass needs under create_graph=True.
    if torch.is_grad_enabled() or not _suits_onednn(left, right):
        return left @ right
    return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")


def _batched_product(left: Tensor, right: Tensor) -> Tensor:
    if left.ndim == 2 and len(right) == 1:
        return _product(left, right[0]).unsqueeze(0)
    return torch.bmm(left.expand(len(right), -1, -1), right)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, addend: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        if addend is None:
            return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        return torch.ops.mkldnn._linear_pointwise.binary(x, addend, weight, bias, "add")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias, needs_addend = ctx.needs_input_grad
        return (
            _product(grad, weight) if needs_x else None,
            _product(grad.T, x) if needs_weight else None,
            grad.sum(0) if needs_bias else None,
            grad if needs_addend else None,
        )


class _Multiply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, right_shape: tuple[int, int, int]) -> Tensor:
        ctx.save_for_backward(left, right if ctx.needs_input_grad[0] else None)
        ctx.given_shape, ctx.right_shape = right.shape, right_shape
        return _batched_product(left, right.reshape(right_shape).to(left.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        left, right = ctx.saved_tensors
        grad_left = grad_right = None
        with torch.autocast(grad.device.type, enabled=False):
            if ctx.needs_input_grad[0]:
                right = right.reshape(ctx.right_shape).to(left.dtype)
                if left.ndim == 2 and len(right) == 1:
                    grad_left = _product(grad[0], right[0].T)
                else:
                    grad_left = torch.bmm(grad, right.mT).sum_to_size(left.shape)
            if ctx.needs_input_grad[1]:
                grad_right = _batched_product(left.mT, grad).reshape(ctx.given_shape)
        return grad_left, grad_right, None
