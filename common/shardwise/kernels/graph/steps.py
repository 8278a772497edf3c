"""Gather + add + SiLU, and LayerNorm + residual + sum by receiver: their plain forms and their fused gradients."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from shardwise.kernels.dispatch import use_triton
from shardwise.kernels.graph import operators
from shardwise.kernels.linear import linear

_WIDEST = 8192  # a kernel holds whole rows in registers


class EdgeEnds(NamedTuple):
    """The node at one end of each edge. Node n has the edges `order[offsets[n] : offsets[n + 1]]`."""

    nodes: Tensor
    node_count: int
    order: Tensor | None = None
    """None if the edges are sorted by this end."""
    offsets: Tensor | None = None
    """None if they are yet to be sorted, which only the fused forms need."""


class Gathered(NamedTuple):
    """Stands for `rows[ends.nodes]`."""

    rows: Tensor
    ends: EdgeEnds


def edge_ends(nodes: Tensor, count: int, is_sorted: bool = False) -> EdgeEnds:
    """Group the edges by their node, without waiting for the device."""
    ascending, order = (nodes, None) if is_sorted else nodes.int().sort(stable=True)
    bounds = torch.arange(count + 1, device=nodes.device, dtype=ascending.dtype)
    return EdgeEnds(nodes, count, order, torch.searchsorted(ascending, bounds))


def add_silu(*terms: Tensor | Gathered) -> Tensor:
    """Return the SiLU of the sum of up to three terms. A term with a batch of one is broadcast."""
    pairs = [(term.rows, term.ends) if isinstance(term, Gathered) else (term, None) for term in terms]
    if len(pairs) > 1 and _fuses(*(rows for rows, _ in pairs)):
        flat: list[Tensor | None] = []
        for rows, ends in pairs:
            flat += [rows.contiguous(), *_grouped(ends, rows.requires_grad)]
        return _AddSiLU.apply(*flat, *[None] * (12 - len(flat)))
    (total, ends), *others = pairs
    is_ours = ends is not None
    total = total if ends is None else total.index_select(0, ends.nodes)
    for rows, ends in others:
        term = rows if ends is None else rows.index_select(0, ends.nodes)
        if is_ours and total.shape[1] >= term.shape[1]:
            total = total.add_(term)
        else:
            total = total + term if ends is None or term.shape[1] < total.shape[1] else term.add_(total)
        is_ours = True
    return F.silu(total)


def linear_norm(rows: Tensor, parameters: tuple[Tensor, ...], residual: Tensor | None = None) -> Tensor:
    """Return `residual + layer_norm(linear(rows))`. The parameters are the two layers' weights and biases."""
    weight, shift, scale, bias = parameters
    if _fuses(rows, residual):
        return _Norm.apply(F.linear(rows, weight), shift, scale, bias, _contiguous(residual))
    hidden = linear(rows, weight, shift)
    # In low precision, the CPU kernel's sums for the parameters' gradients stall after a few hundred rows.
    result = F.layer_norm(hidden.float(), shift.shape, scale.float(), bias.float()).to(hidden.dtype)
    return result if residual is None else residual + result


def linear_norm_sum(
    rows: Tensor,
    parameters: tuple[Tensor, ...],
    receivers: EdgeEnds,
    dtype: torch.dtype,
    residual: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Return the messages' sums by receiver in `dtype` and, given a residual, `residual + messages`.

    The messages are `linear_norm(rows, parameters)`.
    They are summed in at least float32: near a pole, a mesh node receives thousands of messages.
    """
    if _fuses(rows, residual):
        weight, *vectors = parameters
        return _NormSum.apply(F.linear(rows, weight), *vectors, _contiguous(residual), *_grouped(receivers), dtype)
    messages = linear_norm(rows, parameters)
    wide = messages.to(torch.promote_types(messages.dtype, torch.float32))
    sums = wide.new_zeros(receivers.node_count, *wide.shape[1:]).index_add_(0, receivers.nodes, wide).to(dtype)
    return (sums,) if residual is None else (sums, residual + messages)


def _fuses(first: Tensor, *others: Tensor | None) -> bool:
    return (
        use_triton(first)
        and first.dtype in (torch.float32, torch.bfloat16, torch.float16)
        and first.shape[-1] <= _WIDEST
        and all(other is None or (other.dtype == first.dtype and other.numel() > 0) for other in (first, *others))
    )


def _grouped(ends: EdgeEnds | None, is_summed: bool = True) -> tuple[Tensor | None, ...]:
    if ends is None:
        return None, None, None
    if ends.offsets is None and is_summed:
        ends = edge_ends(ends.nodes, ends.node_count)
    return ends.nodes.contiguous(), ends.order, ends.offsets


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _for_batch(grad: Tensor, batch: int) -> Tensor:
    """Return the gradient of a term that may have been broadcast."""
    return grad if grad.shape[1] == batch else grad.sum(1, keepdim=True)


class _AddSiLU(torch.autograd.Function):
    """Takes rows, nodes, order and offsets for each of three terms."""

    @staticmethod
    def forward(ctx: Any, *terms: Any) -> Tensor:
        total, out = operators.add_silu(*terms[0:2], *terms[4:6], *terms[8:10])
        ctx.save_for_backward(total, *terms[2::4], *terms[3::4])
        ctx.batches = [None if rows is None or not rows.requires_grad else rows.shape[1] for rows in terms[::4]]
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        total, *groups = ctx.saved_tensors
        grads: list[Tensor | None] = [None] * 12
        # The first sum by node also takes the gradient through the SiLU.
        for term, batch in enumerate(ctx.batches):
            if batch is not None and groups[3 + term] is not None:
                sums, *through = operators.sum_by_node(grad.contiguous(), total, groups[term], groups[3 + term])
                grads[4 * term] = _for_batch(sums, batch)
                grad, total = through[0] if through else grad, None
        if total is not None:
            grad = torch.ops.aten.silu_backward(grad, total)
        for term, batch in enumerate(ctx.batches):
            if batch is not None and groups[3 + term] is None:
                grads[4 * term] = _for_batch(grad, batch)
        return tuple(grads)


class _Norm(torch.autograd.Function):
    """`shift` is the linear layer's bias, whose gradient costs no pass of its own here."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, shift: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, shift, weight)
        ctx.batch = None if residual is None else residual.shape[1]
        return operators.norm(x, shift, weight, bias, residual)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, shift, weight = ctx.saved_tensors
        return _norm_gradients(x, shift, weight, grad, None, None, ctx.batch)


class _NormSum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        shift: Tensor,
        weight: Tensor,
        bias: Tensor,
        residual: Tensor | None,
        nodes: Tensor,
        order: Tensor | None,
        offsets: Tensor,
        dtype: torch.dtype,
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(x, shift, weight, nodes)
        ctx.batch = None if residual is None else residual.shape[1]
        return tuple(operators.norm_sum(x, shift, weight, bias, residual, order, offsets, dtype))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_sums: Tensor, grad: Tensor | None = None) -> tuple[Tensor | None, ...]:
        x, shift, weight, nodes = ctx.saved_tensors
        return *_norm_gradients(x, shift, weight, grad, grad_sums, nodes, ctx.batch), None, None, None, None


def _norm_gradients(
    x: Tensor,
    shift: Tensor,
    weight: Tensor,
    grad: Tensor | None,
    grad_sums: Tensor | None,
    nodes: Tensor | None,
    residual_batch: int | None,
) -> tuple[Tensor | None, ...]:
    grad_x, partials = operators.norm_backward(x, shift, weight, _contiguous(grad), _contiguous(grad_sums), nodes)
    for_residual = None if grad is None or residual_batch is None else _for_batch(grad, residual_batch)
    return grad_x, *partials.sum(0).to(weight.dtype).chunk(3), for_residual
