"""The parts of the model that treat each grid point alone, on (points, channels) matrices.

On a CPU their time goes to passes over memory. So each has, beside its plain form, a tiled one, which takes a
cache-sized run of points through all steps before it starts the next, forward and backward.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from shardwise.models.tfno.onednn import FastProducts

TILE_NUMBERS_PER_THREAD = 1 << 19


def mlp(points: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """Two linear layers with a GELU between them. `weights` are the weight and bias of each."""
    if _can_tile(points, *weights):
        return _TiledMLP.apply(points, *weights)
    return _plain_mlp(points, weights, dropout=0.0)


def finish_layer(
    points: Tensor, convolved: Tensor, weights: Sequence[Tensor], activate: bool, dropout: float
) -> Tensor:
    """A Fourier layer's output, from its input and the spectral convolution of that input.

    `weights` are the skip's weight, the convolution's bias, the gate, and then those of the MLP.
    """
    if not dropout and _can_tile(points, convolved, *weights):
        return _TiledLayer.apply(activate, points, convolved, *weights)
    skip_weight, bias, gate, *mlp_weights = weights
    skipped = F.linear(points, skip_weight, bias)
    mixed = skipped + convolved.to(skipped.dtype)
    mixed = _plain_mlp(F.gelu(mixed) if activate else mixed, mlp_weights, dropout)
    mixed = torch.addcmul(mixed, points, gate)
    return F.gelu(mixed) if activate else mixed


def _plain_mlp(points: Tensor, weights: Sequence[Tensor], dropout: float) -> Tensor:
    hidden_weight, hidden_bias, output_weight, output_bias = weights
    hidden = F.dropout(F.gelu(F.linear(points, hidden_weight, hidden_bias)), dropout)
    return F.dropout(F.linear(hidden, output_weight, output_bias), dropout)


def _can_tile(*tensors: Tensor) -> bool:
    return (
        not torch.compiler.is_compiling()
        and not torch.is_autocast_enabled("cpu")
        and all(tensor.is_cpu and tensor.dtype == torch.float32 for tensor in tensors)
    )


def _tiles(points: int, channels: int) -> list[slice]:
    most_rows = max(TILE_NUMBERS_PER_THREAD * torch.get_num_threads() // channels, 1)
    return [slice(start, start + most_rows) for start in range(0, points, most_rows)]


def _gelu_backward_(grad: Tensor, before: Tensor) -> Tensor:
    return torch.ops.aten.gelu_backward.grad_input(grad, before, grad_input=grad)


def _linear_backward(grad: Tensor, points: Tensor, weight_grad: Tensor, bias_grad: Tensor) -> None:
    weight_grad.addmm_(grad.T, points)
    bias_grad.add_(grad.sum(0))


def _mlp_backward(
    grad: Tensor, points: Tensor, hidden: Tensor, active: Tensor, output_weight: Tensor, grads: Sequence[Tensor]
) -> Tensor:
    """Add one tile's share to the gradients of the MLP's weights, and return the gradient of `hidden`."""
    _linear_backward(grad, active, *grads[2:])
    hidden_grad = _gelu_backward_(grad @ output_weight, hidden)
    _linear_backward(hidden_grad, points, *grads[:2])
    return hidden_grad


class _TiledMLP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, points: Tensor, *weights: Tensor) -> Tensor:
        hidden_weight, hidden_bias, output_weight, output_bias = weights
        ctx.tiles = _tiles(len(points), len(hidden_bias))
        output = points.new_empty(len(points), len(output_bias))
        kept: list[Tensor] = []
        with FastProducts(points.device):
            for tile in ctx.tiles:
                hidden = F.linear(points[tile], hidden_weight, hidden_bias)
                active = F.gelu(hidden)
                torch.addmm(output_bias, active, output_weight.T, out=output[tile])
                kept += hidden, active
        ctx.save_for_backward(points, *weights, *kept)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        points, *saved = ctx.saved_tensors
        weights, kept = saved[:4], saved[4:]
        hidden_weight, _, output_weight, _ = weights
        grads = [torch.zeros_like(weight) for weight in weights]
        points_grad = points.new_empty(points.shape) if ctx.needs_input_grad[0] else None
        with FastProducts(points.device):
            for tile, hidden, active in zip(ctx.tiles, kept[::2], kept[1::2], strict=True):
                hidden_grad = _mlp_backward(grad[tile], points[tile], hidden, active, output_weight, grads)
                if points_grad is not None:
                    torch.mm(hidden_grad, hidden_weight, out=points_grad[tile])
        return points_grad, *grads


class _TiledLayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, activate: bool, points: Tensor, convolved: Tensor, *weights: Tensor) -> Tensor:
        skip_weight, bias, gate, hidden_weight, hidden_bias, output_weight, output_bias = weights
        ctx.activate, ctx.tiles = activate, _tiles(*points.shape)
        output = points.new_empty(points.shape)
        kept: list[Tensor | None] = []
        with FastProducts(points.device):
            for tile in ctx.tiles:
                mixed = (convolved[tile] + bias).addmm_(points[tile], skip_weight.T)
                mlp_input = F.gelu(mixed) if activate else mixed
                hidden = F.linear(mlp_input, hidden_weight, hidden_bias)
                active = F.gelu(hidden)
                gated = torch.addcmul(output_bias, points[tile], gate, out=None if activate else output[tile])
                gated.addmm_(active, output_weight.T)
                if activate:
                    torch.ops.aten.gelu.out(gated, out=output[tile])
                kept += mixed, mlp_input, hidden, active, gated if activate else None
        ctx.save_for_backward(points, *weights, *kept)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        points, *saved = ctx.saved_tensors
        weights, kept = saved[:7], saved[7:]
        skip_weight, _, gate, hidden_weight, _, output_weight, _ = weights
        skip_grad, bias_grad, gate_grad, *mlp_grads = grads = [torch.zeros_like(weight) for weight in weights]
        points_grad, convolved_grad = points.new_empty(points.shape), points.new_empty(points.shape)
        with FastProducts(points.device):
            for index, tile in enumerate(ctx.tiles):
                mixed, mlp_input, hidden, active, gated = kept[5 * index : 5 * index + 5]
                gated_grad = torch.ops.aten.gelu_backward(grad[tile], gated) if ctx.activate else grad[tile]
                gate_grad.add_((gated_grad * points[tile]).sum(0))
                hidden_grad = _mlp_backward(gated_grad, mlp_input, hidden, active, output_weight, mlp_grads)
                mixed_grad = torch.mm(hidden_grad, hidden_weight, out=convolved_grad[tile])
                if ctx.activate:
                    _gelu_backward_(mixed_grad, mixed)
                _linear_backward(mixed_grad, points[tile], skip_grad, bias_grad)
                torch.mul(gated_grad, gate, out=points_grad[tile]).addmm_(mixed_grad, skip_weight)
        return None, points_grad, convolved_grad, *grads
