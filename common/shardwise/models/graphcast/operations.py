"""The operations that the layers are made of, on (rows, batch, width) tensors."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from shardwise.kernels.dispatch import use_tuned
from shardwise.models.onednn import fast_products

# With fewer multiplications than this, changing route takes longer than it saves.
SMALLEST_FAST_PRODUCT = 1 << 20


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if (
        use_tuned(rows)
        and rows.numel() * len(weight) >= SMALLEST_FAST_PRODUCT
        and rows.is_cpu
        and weight.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
    ):
        return _Linear.apply(rows.flatten(0, -2), weight, bias).unflatten(0, rows.shape[:-1])
    return F.linear(rows, weight, bias)


class _Linear(torch.autograd.Function):
    """Autograd's own backward pass would run outside `fast_products`."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows, weight)
        with fast_products(rows.device):
            return F.linear(rows, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        for_rows, for_weight, for_bias = ctx.needs_input_grad
        with fast_products(grad.device):
            return (
                grad @ weight if for_rows else None,
                grad.T @ rows if for_weight else None,
                grad.sum(0) if for_bias else None,
            )


def sum_by_receiver(messages: Tensor, receivers: Tensor, nodes: int) -> Tensor:
    """In at least float32: near a pole, a mesh node receives thousands of messages."""
    messages = messages.to(torch.promote_types(messages.dtype, torch.float32))
    return messages.new_zeros(nodes, *messages.shape[1:]).index_add_(0, receivers, messages)
