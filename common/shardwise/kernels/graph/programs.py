# mypy: allow-untyped-defs
"""The Triton kernels. A program takes whole rows, TILE at a time, and computes in float32 with 64-bit offsets.

Tensors are contiguous (rows, batch, WIDTH), and `row` counts over their first two dimensions. An argument that is None
is compiled out. There are no atomics, so results repeat exactly.
"""

import triton
import triton.language as tl


@triton.jit
def _load(tensor, row, valid, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)[None, :]
    return tl.load(tensor + row[:, None] * WIDTH + column, valid[:, None] & (column < WIDTH), 0.0).to(tl.float32)


@triton.jit
def _store(tensor, row, valid, values, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)[None, :]
    tl.store(tensor + row[:, None] * WIDTH + column, values, valid[:, None] & (column < WIDTH))


@triton.jit
def _load_vector(vector, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)[None, :]
    return tl.load(vector + column, column < WIDTH, 0.0).to(tl.float32)


@triton.jit
def _store_sum(tensor, row, values, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    tl.store(tensor + row * WIDTH + column, tl.sum(values, 0), column < WIDTH)


@triton.jit
def _gather(tensor, index, own_batch, row, batch, valid, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Load `tensor[index]`, broadcast if its own batch is 1."""
    source = row // batch
    if index is not None:
        source = tl.load(index + source, valid, 0).to(tl.int64)
    return _load(tensor, source * own_batch + row % batch % own_batch, valid, WIDTH, BLOCK)


@triton.jit
def _standardize(x, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Return the rows with mean 0 and variance 1, and the factor that scaled them."""
    centred = tl.where(tl.arange(0, BLOCK)[None, :] < WIDTH, x - tl.sum(x, 1)[:, None] / WIDTH, 0.0)
    scale = tl.rsqrt(tl.sum(centred * centred, 1) / WIDTH + 1e-5)[:, None]
    return centred * scale, scale


@triton.jit
def add_silu(
    a, a_index, a_batch, b, b_index, b_batch, c, c_index, c_batch, total, out, rows, batch,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """total = a[a_index] + b[b_index] + c[c_index]; out = silu(total)"""
    row = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    valid = row < rows
    x = _gather(a, a_index, a_batch, row, batch, valid, WIDTH, BLOCK)
    x += _gather(b, b_index, b_batch, row, batch, valid, WIDTH, BLOCK)
    if c is not None:
        x += _gather(c, c_index, c_batch, row, batch, valid, WIDTH, BLOCK)
    _store(total, row, valid, x, WIDTH, BLOCK)
    _store(out, row, valid, x * tl.sigmoid(x), WIDTH, BLOCK)


@triton.jit
def sum_by_node(
    x, total, order, offsets, out, sums, batch,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Sum x over each node's edges. Given `total`, sum out = x * silu'(total). One program a node and sample."""
    program = tl.program_id(0).to(tl.int64)
    start, stop = tl.load(offsets + program // batch), tl.load(offsets + program // batch + 1)
    summed = tl.zeros((TILE, BLOCK), tl.float32)
    while start < stop:
        edge = start + tl.arange(0, TILE)
        valid = edge < stop
        if order is not None:
            edge = tl.load(order + edge, valid, 0)
        row = edge * batch + program % batch
        values = _load(x, row, valid, WIDTH, BLOCK)
        if total is not None:
            before = _load(total, row, valid, WIDTH, BLOCK)
            gate = tl.sigmoid(before)
            values *= gate * (1 + before * (1 - gate))
            _store(out, row, valid, values, WIDTH, BLOCK)
        summed += values
        start += TILE
    _store_sum(sums, program, summed, WIDTH, BLOCK)


@triton.jit
def norm(
    x, shift, weight, bias, residual, residual_batch, out, rows, batch,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """out = residual + layer_norm(x + shift)"""
    row = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    valid = row < rows
    y, _ = _standardize(_load(x, row, valid, WIDTH, BLOCK) + _load_vector(shift, WIDTH, BLOCK), WIDTH, BLOCK)
    y = y * _load_vector(weight, WIDTH, BLOCK) + _load_vector(bias, WIDTH, BLOCK)
    if residual is not None:
        y += _gather(residual, None, residual_batch, row, batch, valid, WIDTH, BLOCK)
    _store(out, row, valid, y, WIDTH, BLOCK)


@triton.jit
def norm_sum(
    x, shift, weight, bias, residual, residual_batch, order, offsets, out, sums, batch,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Sum y = layer_norm(x + shift) over each node's edges; out = residual + y. One program a node and sample."""
    program = tl.program_id(0).to(tl.int64)
    start, stop = tl.load(offsets + program // batch), tl.load(offsets + program // batch + 1)
    shifts = _load_vector(shift, WIDTH, BLOCK)
    weights, biases = _load_vector(weight, WIDTH, BLOCK), _load_vector(bias, WIDTH, BLOCK)
    summed = tl.zeros((TILE, BLOCK), tl.float32)
    while start < stop:
        edge = start + tl.arange(0, TILE)
        valid = edge < stop
        if order is not None:
            edge = tl.load(order + edge, valid, 0)
        row = edge * batch + program % batch
        if residual is not None:  # asked for early, so that both loads are in flight together
            kept = _load(residual, edge * residual_batch + program % batch % residual_batch, valid, WIDTH, BLOCK)
        y, _ = _standardize(_load(x, row, valid, WIDTH, BLOCK) + shifts, WIDTH, BLOCK)
        y = tl.where(valid[:, None], y * weights + biases, 0.0)
        if residual is not None:
            _store(out, row, valid, kept + y, WIDTH, BLOCK)
        summed += y
        start += TILE
    _store_sum(sums, program, summed, WIDTH, BLOCK)


@triton.jit
def norm_backward(
    x, shift, weight, grad_out, grad_sums, index, grad_x, partials, rows, batch,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Write the gradient of x, and this program's part of those of shift, weight and bias."""
    program = tl.program_id(0).to(tl.int64)
    shifts, weights = _load_vector(shift, WIDTH, BLOCK), _load_vector(weight, WIDTH, BLOCK)
    for_shift = tl.zeros((TILE, BLOCK), tl.float32)
    for_weight = tl.zeros((TILE, BLOCK), tl.float32)
    for_bias = tl.zeros((TILE, BLOCK), tl.float32)
    start = program * TILE
    while start < rows:
        row = start + tl.arange(0, TILE)
        valid = row < rows
        grad = tl.zeros((TILE, BLOCK), tl.float32)
        if grad_out is not None:
            grad += _load(grad_out, row, valid, WIDTH, BLOCK)
        if grad_sums is not None:
            grad += _gather(grad_sums, index, batch, row, batch, valid, WIDTH, BLOCK)
        y, scale = _standardize(_load(x, row, valid, WIDTH, BLOCK) + shifts, WIDTH, BLOCK)
        for_weight += grad * y
        for_bias += grad
        grad *= weights
        grad = (grad - (tl.sum(grad, 1)[:, None] + y * tl.sum(grad * y, 1)[:, None]) / WIDTH) * scale
        _store(grad_x, row, valid, grad, WIDTH, BLOCK)
        for_shift += grad
        start += tl.num_programs(0) * TILE
    _store_sum(partials, 3 * program, for_shift, WIDTH, BLOCK)
    _store_sum(partials, 3 * program + 1, for_weight, WIDTH, BLOCK)
    _store_sum(partials, 3 * program + 2, for_bias, WIDTH, BLOCK)
