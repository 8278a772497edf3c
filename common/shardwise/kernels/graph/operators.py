"""The Triton kernels as operators in `torch.ops.shardwise`, so that torch.compile and the meta device can run them.

Each is exactly one kernel, and takes contiguous tensors. `programs.py` says what they compute.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwise.kernels.graph.checking import checked, partial_count

# The numbers in a tile, and the warps that share it.
TILES = {
    "add_silu": (2048, 4),
    "sum_by_node": (2048, 2),
    "norm": (2048, 4),
    "norm_sum": (1024, 2),
    "norm_backward": (1024, 2),
}

KERNELS: dict[str, Callable[..., list[Tensor]]] = {}  # without the check against their plain forms
_LIBRARY = torch.library.Library("shardwise", "FRAGMENT")
Launch = Callable[..., None]


def launch_options(name: str, width: int) -> dict[str, int]:
    """Return a kernel's compile-time arguments for rows of this width."""
    (numbers, warps), block = TILES[name], 1 << (width - 1).bit_length()
    tile = min(max(numbers // block, 1), 16)
    return {"WIDTH": width, "BLOCK": block, "TILE": tile, "num_warps": max(warps * tile * block // numbers, 1)}


def _launch(name: str, *arguments: Any, rows: int = 0, programs: int = 0) -> None:
    """Launch this many programs, or else one for each tile of the rows."""
    from shardwise.kernels.graph import programs as kernels

    options = launch_options(name, arguments[0].shape[-1])
    with torch.cuda.device_of(arguments[0]):
        getattr(kernels, name)[(programs or -(-rows // options["TILE"]),)](*arguments, **options)


def _operator(schema: str) -> Callable[[Callable[..., Any]], Any]:
    """Register a function that allocates its results and calls `launch`, which does nothing for fake tensors."""

    def register(function: Callable[..., Any]) -> Any:
        name = function.__name__
        _LIBRARY.define(name + schema)
        KERNELS[name] = partial(function, partial(_launch, name))
        for device in ("CUDA", "CPU"):  # the CPU through Triton's interpreter
            _LIBRARY.impl(name, checked(name, KERNELS[name]), device)
        _LIBRARY.impl(name, partial(function, lambda *arguments, **grid: None), "Meta")
        return getattr(torch.ops.shardwise, name).default

    return register


@_operator("(Tensor a, Tensor? a_index, Tensor b, Tensor? b_index, Tensor? c, Tensor? c_index) -> Tensor[]")
def add_silu(
    launch: Launch,
    a: Tensor,
    a_index: Tensor | None,
    b: Tensor,
    b_index: Tensor | None,
    c: Tensor | None,
    c_index: Tensor | None,
) -> list[Tensor]:
    rows, batch = (a if a_index is None else a_index).shape[0], max(a.shape[1], b.shape[1], _batch(c))
    total, out = a.new_empty(rows, batch, a.shape[2]), a.new_empty(rows, batch, a.shape[2])
    terms = a, a_index, _batch(a), b, b_index, _batch(b), c, c_index, _batch(c)
    launch(*terms, total, out, rows * batch, batch, rows=rows * batch)
    return [total, out]


@_operator("(Tensor x, Tensor? total, Tensor? order, Tensor offsets) -> Tensor[]")
def sum_by_node(launch: Launch, x: Tensor, total: Tensor | None, order: Tensor | None, offsets: Tensor) -> list[Tensor]:
    sums = x.new_empty(offsets.shape[0] - 1, *x.shape[1:])
    out = None if total is None else x.new_empty(x.shape)
    launch(x, total, order, offsets, out, sums, _batch(x), programs=sums.shape[0] * _batch(x))
    return [sums] if out is None else [sums, out]


@_operator("(Tensor x, Tensor shift, Tensor weight, Tensor bias, Tensor? residual) -> Tensor[]")
def norm(
    launch: Launch, x: Tensor, shift: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None
) -> list[Tensor]:
    out, rows = x.new_empty(x.shape), x.shape[0] * _batch(x)
    launch(x, shift, weight, bias, residual, _batch(residual), out, rows, _batch(x), rows=rows)
    return [out]


@_operator(
    "(Tensor x, Tensor shift, Tensor weight, Tensor bias, Tensor? residual, Tensor? order, Tensor offsets,"
    " ScalarType dtype) -> Tensor[]"
)
def norm_sum(
    launch: Launch,
    x: Tensor,
    shift: Tensor,
    weight: Tensor,
    bias: Tensor,
    residual: Tensor | None,
    order: Tensor | None,
    offsets: Tensor,
    dtype: torch.dtype,
) -> list[Tensor]:
    sums = x.new_empty(offsets.shape[0] - 1, *x.shape[1:], dtype=dtype)
    out = None if residual is None else x.new_empty(x.shape)
    inputs = x, shift, weight, bias, residual, _batch(residual), order, offsets
    launch(*inputs, out, sums, _batch(x), programs=sums.shape[0] * _batch(x))
    return [sums] if out is None else [sums, out]


@_operator("(Tensor x, Tensor shift, Tensor weight, Tensor? grad_out, Tensor? grad_sums, Tensor? index) -> Tensor[]")
def norm_backward(
    launch: Launch,
    x: Tensor,
    shift: Tensor,
    weight: Tensor,
    grad_out: Tensor | None,
    grad_sums: Tensor | None,
    index: Tensor | None,
) -> list[Tensor]:
    rows, programs = x.shape[0] * _batch(x), partial_count(x)
    grad_x, partials = x.new_empty(x.shape), x.new_empty(programs, 3 * x.shape[2], dtype=torch.float32)
    launch(x, shift, weight, grad_out, grad_sums, index, grad_x, partials, rows, _batch(x), programs=programs)
    return [grad_x, partials]


def _batch(tensor: Tensor | None) -> int:
    return 1 if tensor is None else tensor.shape[1]
