"""Cross-entropy over a tied embedding table, fused with the output layer so that all logits never exist at once.

`hidden` is [rows, width], `table` is [words, width] and `targets` is [rows]. The fused form works on a tile of logits
at a time: with powers of two on a CPU, and with `log_softmax` on a GPU.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from shardwise.kernels.dispatch import use_tuned
from shardwise.kernels.linear import fast_products

PADDING = -100

# Up to these sizes the plain form's fewer calls make it the faster one, and its logits take little memory.
FEW_LOGITS = 160_000
FEW_WORDS = 64
# From this width the products outweigh the softmax, and a CPU gains by keeping them in bfloat16.
WIDE = 64

# Sizes in logits. A CPU tile fits the L3 cache: tiles that fit L2 lose more to the cost of a call than they gain.
CPU_TILE = 2**22
GPU_TILE = 2**27
SCORING_ROWS = 256

# Logits are in bits, since torch's exp2 is up to four times as fast as its exp, which goes to MKL.
_BITS_PER_NAT = 1 / math.log(2)
# Powers of two within this range, their sums and their ratios are all normal float32 numbers.
_SAFE_BITS = 48
# Lifts the probabilities of rare words out of float16's subnormal range.
_FLOAT16_LIFT = 2.0**8


def is_worth_fusing(rows: int, words: int) -> bool:
    """Return whether there are enough logits for the fused form to be the faster one."""
    return words > FEW_WORDS and rows * words > FEW_LOGITS


def plain_log_probabilities(hidden: Tensor, table: Tensor, targets: Tensor) -> Tensor:
    """Return the log-probability of each row's target, and 0 for padding."""
    logits = F.linear(hidden, table)
    return -F.nll_loss(logits.log_softmax(1, dtype=_summing_dtype(logits)), targets, reduction="none")


def plain_loss(hidden: Tensor, table: Tensor, targets: Tensor) -> Tensor:
    """Return the mean loss over the targets that are not padding, or 0 if there is none."""
    return _mean_loss(plain_log_probabilities(hidden, table, targets), targets)


@torch.compiler.disable
@torch.no_grad()
def fused_log_probabilities(hidden: Tensor, table: Tensor, targets: Tensor) -> Tensor:
    """Return `plain_log_probabilities`, without gradients."""
    hidden, table = _operands(hidden, table)
    is_padding = targets == PADDING
    score = scores_in_bits if _suits_bits(hidden) and hidden.itemsize >= 4 else scores_by_softmax
    with fast_products(hidden):
        return score(hidden, table, targets.masked_fill(is_padding, 0)).masked_fill_(is_padding, 0)


@torch.compiler.disable
def fused_loss(hidden: Tensor, table: Tensor, targets: Tensor) -> Tensor:
    """Return `plain_loss`."""
    if torch.is_grad_enabled() and (hidden.requires_grad or table.requires_grad):
        return _FusedLoss.apply(hidden, table, targets)
    return _mean_loss(fused_log_probabilities(hidden, table, targets), targets)


class _FusedLoss(torch.autograd.Function):
    """The gradients are worked out in the forward pass, while each tile of logits is in the cache."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, table: Tensor, targets: Tensor) -> Tensor:
        hidden, table = _operands(hidden, table)
        is_padding = targets == PADDING
        counted = (~is_padding).to(_summing_dtype(hidden))
        differentiate = gradients_in_bits if _suits_bits(hidden) else gradients_by_softmax
        with fast_products(hidden):
            scores, *gradients = differentiate(hidden, table, targets.masked_fill(is_padding, 0), counted)
        count = counted.sum().clamp_(min=1)
        ctx.save_for_backward(count, *gradients)
        return scores.neg_().masked_fill_(is_padding, 0).sum() / count

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        count, hidden_gradient, table_gradient = ctx.saved_tensors
        scale = upstream / count
        return _scaled(hidden_gradient, scale), _scaled(table_gradient, scale), None


def _operands(hidden: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    """Return both in the precision of the products: the one asked for, unless float32 is faster."""
    device = table.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else table.dtype
    if use_tuned(table) and (dtype == torch.float16 or (dtype == torch.bfloat16 and table.shape[1] < WIDE)):
        dtype = torch.float32
    return hidden.to(dtype).contiguous(), table.to(dtype)


def _scaled(gradient: Tensor, scale: Tensor) -> Tensor:
    """Return a new tensor, in the scale's precision: a loss scale need not fit float16."""
    return gradient * scale if gradient.dtype == scale.dtype else gradient.to(scale.dtype).mul_(scale)


def _suits_bits(hidden: Tensor) -> bool:
    """Return whether to use powers of two. On a GPU, choosing whether to shift would stall the host."""
    return use_tuned(hidden)


def _summing_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _mean_loss(log_probabilities: Tensor, targets: Tensor) -> Tensor:
    return log_probabilities.neg().sum() / (targets != PADDING).sum().clamp(min=1)


# The tiles. Each function takes targets without padding, and returns their log-probabilities. Given `counted`, which is
# 1 or 0 for each row, it also returns the gradients for `hidden` and `table` of the counted rows' summed loss.


def scores_in_bits(hidden: Tensor, table: Tensor, targets: Tensor) -> Tensor:
    """Score on a CPU, in full precision. No logit is needed twice, so the words are tiled as well as the rows."""
    scaled = hidden * _BITS_PER_NAT
    shifts = _needs_shift(scaled, table)
    log_sums = []
    for rows in scaled.split(SCORING_ROWS):
        columns = rows.T.contiguous()
        parts = []
        for words in table.split(max(1, CPU_TILE // 4 // SCORING_ROWS)):
            tile = words @ columns
            shift = _shift_(tile) if shifts else 0
            parts.append(tile.exp2_().sum(0).log_() + shift / _BITS_PER_NAT)
        log_sums.append(torch.stack(parts).logsumexp(0))
    return ((hidden * table.index_select(0, targets)).sum(1) - torch.cat(log_sums)).clamp_(max=0)


def gradients_in_bits(hidden: Tensor, table: Tensor, targets: Tensor, counted: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Differentiate on a CPU, not in float16. A logit is only exponentiated and summed; small operands are divided."""
    scaled = hidden * _BITS_PER_NAT
    shifts = _needs_shift(scaled, table)
    scores, hidden_gradient = torch.empty_like(counted), torch.empty_like(hidden)
    step = _rows_per_tile(len(hidden), table, CPU_TILE)
    storage = hidden.new_empty(step * len(table))
    table_gradient = None
    for start in range(0, len(hidden), step):
        rows = slice(start, start + step)
        wanted = targets[None, rows]
        # Words by rows: oneDNN is fastest when it can read the long operand as it lies.
        tile = storage[: len(table) * wanted.numel()].view(len(table), -1)
        torch.mm(table, scaled[rows].T.contiguous(), out=tile)
        picked = tile.gather(0, wanted)[0].to(counted.dtype)
        if shifts:
            picked -= _shift_(tile)
        sums = tile.exp2_().sum(0, dtype=counted.dtype)
        scores[rows] = (picked - sums.log2()) / _BITS_PER_NAT
        tile.scatter_(0, wanted, (tile.gather(0, wanted) - sums).to(tile.dtype))  # now sums * (softmax - one-hot)
        scale = (counted[rows] / sums)[:, None]
        # Transposing an operand costs a copy, so transpose the narrower one.
        product = (table.T @ tile).T if table.shape[1] < tile.shape[1] else tile.T @ table
        hidden_gradient[rows] = product * scale
        table_gradient = _add_product(table_gradient, tile, (hidden[rows] * scale).to(tile.dtype))
    assert table_gradient is not None
    return scores, hidden_gradient, table_gradient


def scores_by_softmax(hidden: Tensor, table: Tensor, targets: Tensor) -> Tensor:
    """Score on any device and in any precision. The host reads no value."""
    step = _rows_per_tile(len(hidden), table, CPU_TILE if hidden.is_cpu else GPU_TILE)
    tiles = zip(hidden.split(step), targets[:, None].split(step), strict=True)
    return torch.cat([_log_softmax(rows @ table.T).gather(1, wanted)[:, 0] for rows, wanted in tiles])


def gradients_by_softmax(
    hidden: Tensor, table: Tensor, targets: Tensor, counted: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Differentiate on any device. The host reads no value, and all but the products is at least float32."""
    scores, hidden_gradient = torch.empty_like(counted), torch.empty_like(hidden)
    lift = _FLOAT16_LIFT if hidden.dtype == torch.float16 else 1.0
    step = _rows_per_tile(len(hidden), table, CPU_TILE if hidden.is_cpu else GPU_TILE)
    table_gradient = None
    for start in range(0, len(hidden), step):
        rows = slice(start, start + step)
        wanted, is_counted = targets[rows, None], counted[rows, None].to(hidden.dtype)
        tile = hidden[rows] @ table.T
        logarithms = _log_softmax(tile)
        picked = logarithms.gather(1, wanted)
        scores[rows] = picked[:, 0]
        torch.exp(logarithms if lift == 1 else logarithms.add_(math.log(lift)), out=tile)
        tile.scatter_(1, wanted, (picked.expm1() * lift).to(tile.dtype))  # now lift * (softmax - one-hot)
        hidden_gradient[rows] = _add_product(None, tile, table, 1 / lift) * is_counted
        table_gradient = _add_product(table_gradient, tile.T, hidden[rows] * is_counted, 1 / lift)
    assert table_gradient is not None
    return scores, hidden_gradient, table_gradient


def _add_product(total: Tensor | None, left: Tensor, right: Tensor, factor: float = 1) -> Tensor:
    """Return total + factor * left @ right. A sum of several products is kept in float32 at least."""
    if total is not None and total.dtype == left.dtype and left.itemsize >= 4:
        return total.addmm_(left, right, alpha=factor)
    product = left @ right if factor == 1 else torch.addmm(left.new_zeros(()), left, right, beta=0, alpha=factor)
    return product if total is None else total.float().add_(product)


def _log_softmax(logits: Tensor) -> Tensor:
    return logits.log_softmax(1, dtype=torch.promote_types(logits.dtype, torch.float32))


def _needs_shift(scaled: Tensor, table: Tensor) -> bool:
    """Return whether a logit might leave the safe range. None exceeds the product of the longest vectors' lengths."""
    if len(scaled) <= table.shape[1]:  # the table is larger than the logits, so shifting costs less than asking
        return True
    hidden_length, word_length = (torch.linalg.vector_norm(vectors, dim=1).max() for vectors in (scaled, table))
    return not hidden_length * word_length <= _SAFE_BITS


def _shift_(tile: Tensor) -> Tensor:
    """Subtract each column's maximum, and return it. The floor keeps out subnormal numbers, which are slow."""
    highest = tile.amax(0)
    tile.sub_(highest).clamp_(min=-_SAFE_BITS - 16)
    return highest


def _rows_per_tile(rows: int, table: Tensor, logits: int) -> int:
    """Return an equal share, in whole SIMD vectors. Each tile reads the table, so it may grow to twice that size."""
    words, width = table.shape
    tiles = math.ceil(rows / min(max(logits // words, 2 * width), 2**14))
    return min(rows, 16 * math.ceil(rows / tiles / 16))
