"""The parts of a Fourier neural operator that treat each grid point alone, on (points, channels) matrices.

On a CPU their time goes to passes over memory. So each has, beside its plain form, a tiled one, which takes a
cache-sized run of points through all steps before it starts the next, forward and backward.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from shardwise.kernels.dispatch import use_tuned_float32
from shardwise.kernels.linear import fast_products, weight_grad

TILE_NUMBERS_PER_THREAD = 1 << 19


def mlp(points: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """Apply one linear layer, or two with a GELU between them. `weights` are the weight and bias of each."""
    if not torch.is_autocast_enabled(points.device.type):
        points = points.to(weights[-1].dtype)
    if len(weights) == 2:
        return F.linear(points, *weights)
    if use_tuned_float32(points, *weights):
        return _TiledMLP.apply(points, *weights)
    return _plain_mlp(points, weights)


def finish_layer(
    points: Tensor, convolved: Tensor, weights: Sequence[Tensor], activate: bool, dropout: float, batch: int = 1
) -> Tensor:
    """Return a Fourier layer's output, from its input and the spectral convolution of that input.

    `weights` are the skip's weight, the convolution's bias, the gate, and then those of the MLP. The points are
    (grid, batch) flattened.
    """
    if not dropout and use_tuned_float32(points, convolved, *weights):
        return _TiledLayer.apply(activate, points, convolved, *weights)
    skip_weight, bias, gate, *mlp_weights = weights
    skipped = F.linear(points, skip_weight, bias)
    mixed = skipped + convolved.to(skipped.dtype)
    mixed = _plain_mlp(F.gelu(mixed) if activate else mixed, mlp_weights, dropout, batch)
    mixed = torch.addcmul(mixed, points, gate)
    return F.gelu(mixed) if activate else mixed


def _plain_mlp(points: Tensor, weights: Sequence[Tensor], dropout: float = 0.0, batch: int = 1) -> Tensor:
    def drop(x: Tensor) -> Tensor:
        # With the batch first, a sample's mask does not depend on which others this rank has.
        return F.dropout(x.unflatten(0, (-1, batch)).transpose(0, 1), dropout).transpose(0, 1).flatten(0, 1)

    hidden_weight, hidden_bias, output_weight, output_bias = weights
    hidden = F.gelu(F.linear(points, hidden_weight, hidden_bias))
    output = F.linear(drop(hidden) if dropout else hidden, output_weight, output_bias)
    return drop(output) if dropout else output


def _tile_rows(channels: int) -> int:
    return max(TILE_NUMBERS_PER_THREAD * torch.get_num_threads() // channels, 1)


def _tiles(rows: int, *matrices: Tensor) -> list[tuple[Tensor, ...]]:
    """Split the matrices into the same runs of rows."""
    if len(matrices[0]) <= rows:
        return [matrices]
    return list(zip(*(matrix.split(rows) for matrix in matrices), strict=True))


def _total(shares: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """Sum each weight's gradient over the tiles."""
    return [functools.reduce(torch.Tensor.add_, grads).contiguous() for grads in zip(*shares, strict=True)]


def _gelu_backward_(grad: Tensor, before: Tensor) -> Tensor:
    return torch.ops.aten.gelu_backward.grad_input(grad, before, grad_input=grad)


def _mlp_backward(
    grad: Tensor, points: Tensor, hidden: Tensor, active: Tensor, output_weight: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """Return the gradient of `hidden`, and those of the MLP's weights."""
    output_grads = weight_grad(grad, active), grad.sum(0)
    grad = _gelu_backward_(grad @ output_weight, hidden)
    return grad, [weight_grad(grad, points), grad.sum(0), *output_grads]


class _TiledMLP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, points: Tensor, *weights: Tensor) -> Tensor:
        hidden_weight, hidden_bias, output_weight, output_bias = weights
        output = points.new_empty(len(points), len(output_bias))
        ctx.rows = _tile_rows(len(hidden_bias))
        kept: list[Tensor] = []
        with fast_products(points):
            for tile, output_tile in _tiles(ctx.rows, points, output):
                hidden = F.linear(tile, hidden_weight, hidden_bias)
                active = F.gelu(hidden)
                torch.addmm(output_bias, active, output_weight.T, out=output_tile)
                kept += hidden, active
        ctx.save_for_backward(points, hidden_weight, output_weight, *kept)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        points, hidden_weight, output_weight, *kept = ctx.saved_tensors
        points_grad = points.new_empty(points.shape)
        shares = []
        with fast_products(points):
            for index, (tile, output_grad, tile_grad) in enumerate(_tiles(ctx.rows, points, grad, points_grad)):
                hidden, active = kept[2 * index : 2 * index + 2]
                hidden_grad, mlp_grads = _mlp_backward(output_grad, tile, hidden, active, output_weight)
                shares.append(mlp_grads)
                if ctx.needs_input_grad[0]:
                    torch.mm(hidden_grad, hidden_weight, out=tile_grad)
        return points_grad if ctx.needs_input_grad[0] else None, *_total(shares)


class _TiledLayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, activate: bool, points: Tensor, convolved: Tensor, *weights: Tensor) -> Tensor:
        skip_weight, bias, gate, hidden_weight, hidden_bias, output_weight, output_bias = weights
        output = points.new_empty(points.shape)
        ctx.activate, ctx.rows = activate, _tile_rows(len(bias))
        kept: list[Tensor | None] = []
        with fast_products(points):
            for tile, convolved_tile, output_tile in _tiles(ctx.rows, points, convolved, output):
                mixed = (convolved_tile + bias).addmm_(tile, skip_weight.T)
                mlp_input = F.gelu(mixed) if activate else mixed
                hidden = F.linear(mlp_input, hidden_weight, hidden_bias)
                active = F.gelu(hidden)
                gated = torch.addcmul(output_bias, tile, gate, out=None if activate else output_tile)
                gated.addmm_(active, output_weight.T)
                if activate:
                    torch.ops.aten.gelu.out(gated, out=output_tile)
                kept += mixed, mlp_input, hidden, active, gated if activate else None
        ctx.save_for_backward(points, skip_weight, gate, hidden_weight, output_weight, *kept)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        points, skip_weight, gate, hidden_weight, output_weight, *kept = ctx.saved_tensors
        points_grad, convolved_grad = points.new_empty(points.shape), points.new_empty(points.shape)
        tiles = _tiles(ctx.rows, points, grad, points_grad, convolved_grad)
        shares = []
        with fast_products(points):
            for index, (tile, output_grad, tile_grad, mixed_grad) in enumerate(tiles):
                mixed, mlp_input, hidden, active, gated = kept[5 * index : 5 * index + 5]
                # The two results serve as scratch space first, so that a tile touches less memory.
                if ctx.activate:
                    output_grad = torch.ops.aten.gelu_backward.grad_input(output_grad, gated, grad_input=tile_grad)
                gate_grad = torch.mul(output_grad, tile, out=mixed_grad).sum(0)
                hidden_grad, mlp_grads = _mlp_backward(output_grad, mlp_input, hidden, active, output_weight)
                torch.mm(hidden_grad, hidden_weight, out=mixed_grad)
                if ctx.activate:
                    _gelu_backward_(mixed_grad, mixed)
                shares.append([weight_grad(mixed_grad, tile), mixed_grad.sum(0), gate_grad, *mlp_grads])
                torch.mul(output_grad, gate, out=tile_grad).addmm_(mixed_grad, skip_weight)
        return None, points_grad, convolved_grad, *_total(shares)
