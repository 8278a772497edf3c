"""The tied embedding table at both ends of the network: lookup, loss and log-probabilities, plain and fused."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from shardwise.kernels.dispatch import use_tuned
from shardwise.models.lstm import tiles
from shardwise.models.onednn import fast_products

PADDING = -100

# Up to these sizes the plain form's fewer calls make it the faster one, and its logits take little memory.
FEW_LOGITS = 160_000
FEW_WORDS = 64
# From this width the products outweigh the softmax, and a CPU gains by keeping them in bfloat16.
WIDE = 64


def is_worth_fusing(rows: int, words: int) -> bool:
    return words > FEW_WORDS and rows * words > FEW_LOGITS


def plain_log_probabilities(hidden: Tensor, table: Tensor, targets: Tensor) -> Tensor:
    logits = F.linear(hidden, table)
    return -F.nll_loss(logits.log_softmax(1, dtype=_summing_dtype(logits)), targets, reduction="none")


def plain_loss(hidden: Tensor, table: Tensor, targets: Tensor) -> Tensor:
    return _mean_loss(plain_log_probabilities(hidden, table, targets), targets)


@torch.compiler.disable
@torch.no_grad()
def fused_log_probabilities(hidden: Tensor, table: Tensor, targets: Tensor) -> Tensor:
    """Of each row's target, and 0 for padding. `hidden` is [rows, width] and `table` is [words, width]."""
    hidden, table = _operands(hidden, table)
    is_padding = targets == PADDING
    score = tiles.scores_in_bits if _suits_bits(hidden) and hidden.itemsize >= 4 else tiles.scores_by_softmax
    with fast_products(hidden.device):
        return score(hidden, table, targets.masked_fill(is_padding, 0)).masked_fill_(is_padding, 0)


@torch.compiler.disable
def fused_loss(hidden: Tensor, table: Tensor, targets: Tensor) -> Tensor:
    """The mean over the targets that are not padding, or 0 if there is none."""
    if torch.is_grad_enabled() and (hidden.requires_grad or table.requires_grad):
        return _FusedLoss.apply(hidden, table, targets)
    return _mean_loss(fused_log_probabilities(hidden, table, targets), targets)


@torch.compiler.disable
def fused_lookup(tokens: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    """The tokens' embeddings, and the table to give to `fused_loss` and nothing else."""
    if not use_tuned(table):  # where index_add_ sums in no fixed order
        return F.embedding(tokens, table), table
    return _Lookup.apply(tokens, table)


class _FusedLoss(torch.autograd.Function):
    """The gradients are worked out in the forward pass, while each tile of logits is in the cache."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, table: Tensor, targets: Tensor) -> Tensor:
        hidden, table = _operands(hidden, table)
        is_padding = targets == PADDING
        counted = (~is_padding).to(_summing_dtype(hidden))
        differentiate = tiles.gradients_in_bits if _suits_bits(hidden) else tiles.gradients_by_softmax
        with fast_products(hidden.device):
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


class _Lookup(torch.autograd.Function):
    """Adds the few rows of the lookup's gradient into the decoder's, where autograd would add a second table."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(tokens)
        return F.embedding(tokens, table), table.view_as(table)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, rows: Tensor, table_gradient: Tensor) -> tuple[None, Tensor]:
        (tokens,) = ctx.saved_tensors
        # In place, since _FusedLoss made this tensor for us alone.
        return None, table_gradient.index_add_(0, tokens.flatten(), rows.flatten(0, -2))


def _operands(hidden: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    """Both in the precision of the products: the one asked for, unless float32 is faster."""
    device = table.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else table.dtype
    if table.is_cpu and (dtype == torch.float16 or (dtype == torch.bfloat16 and table.shape[1] < WIDE)):
        dtype = torch.float32
    return hidden.to(dtype).contiguous(), table.to(dtype)


def _scaled(gradient: Tensor, scale: Tensor) -> Tensor:
    """A new tensor, in the scale's precision: a loss scale need not fit float16."""
    return gradient * scale if gradient.dtype == scale.dtype else gradient.to(scale.dtype).mul_(scale)


def _suits_bits(hidden: Tensor) -> bool:
    """On a GPU, choosing whether to shift would stall the host."""
    return use_tuned(hidden)


def _summing_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _mean_loss(log_probabilities: Tensor, targets: Tensor) -> Tensor:
    return log_probabilities.neg().sum() / (targets != PADDING).sum().clamp(min=1)
