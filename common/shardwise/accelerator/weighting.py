"""Weights a rank's loss so that the ranks' gradients add up to that of the whole batch's loss.

A mean over samples weighs as much as its samples. The autograd graph shows the terms that are means over something
else, such as the tokens that `cross_entropy` does not ignore, and each of those weighs as much as its own count.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from shardwise.distributed import traffic
from shardwise.distributed.batching import MicroBatch
from shardwise.errors import ShardwiseError

Reduction = Literal["mean", "sum"] | None

_MEAN, _SUM = 1, 2  # torch's codes for a loss function's reduction
_MOST_TERMS = 15
_ADDING = ("AddBackward0", "ToCopyBackward0")
_SCALING = ("SubBackward0", "NegBackward0", "MulBackward0", "MulBackward1", "DivBackward0", "DivBackward1")
_REDUCING = ("SumBackward0", "MeanBackward0")


@dataclass
class _Terms:
    """The summands of a loss."""

    counted: list[tuple[Any, Tensor]] = field(default_factory=list)
    """Autograd nodes, each with the count that it divides by."""
    sums: int = 0
    """Loss functions with reduction="sum", undivided."""
    others: int = 0

    def collect(self, node: Any, is_scaled: bool = False) -> None:
        name, children = node.name(), [child for child, _ in node.next_functions if child is not None]
        reduction = getattr(node, "_saved_reduction", None)
        if name.startswith("NllLoss") and reduction == _MEAN:
            self.counted.append((node, node._saved_total_weight))
        elif name == "DivBackward0" and node.next_functions[1][0] is None and _is_sum(children[0]):
            self.counted.append((node, torch.as_tensor(node._saved_other)))
        elif name in _ADDING or name in _SCALING:
            for child in children:
                self.collect(child, is_scaled or name in _SCALING)
        elif name in _REDUCING and children[0].name() == "StackBackward0" and len(node._saved_self_sym_sizes) == 1:
            for child, _ in children[0].next_functions:
                self.collect(child, True) if child is not None else None
        elif reduction == _SUM and not is_scaled:
            self.sums += 1
        else:
            self.others += 1


def _is_sum(node: Any) -> bool:
    if node.name() == "SumBackward0":
        return node.next_functions[0][0].name() != "StackBackward0"
    return getattr(node, "_saved_reduction", None) == _SUM


class LossWeights:
    """All ranks call `weigh` for each backward pass."""

    def __init__(self) -> None:
        self._first_round: list[float] = []

    @contextmanager
    def weigh(
        self, loss: Tensor, batch: MicroBatch | None, count: Tensor | float | None, reduction: Reduction, rows: int
    ) -> Iterator[tuple[Tensor | float, Tensor | float]]:
        """Yield the factor for the loss's gradient, and that for its value. Run the backward pass inside.

        Without a batch, the loss is taken as a mean over the `rows` that the model was given.
        """
        is_real, terms = batch is None or batch.samples > 0, _Terms()
        if loss.grad_fn and count is None and reduction != "sum" and not (batch and batch.counts_targets):
            terms.collect(loss.grad_fn)
        if reduction == "sum" or (reduction is None and batch and _is_sum_over_samples(loss, terms, batch)):
            yield float(is_real), float(is_real)
        elif count is not None or batch is None:
            (share,) = self._shares([torch.as_tensor(rows if count is None else count)], batch, loss.device)
            yield share, share
        elif not terms.counted or len(terms.counted) > _MOST_TERMS:
            yield batch.share, batch.share
        else:
            shares = self._shares([count for _, count in terms.counted], batch, loss.device)
            handles = [
                _scale_gradient(node, share / (batch.share or 1))
                for (node, _), share in zip(terms.counted, shares, strict=True)
            ]
            try:
                yield batch.share, batch.share if terms.others else shares[0]
            finally:
                for handle in handles:
                    handle.remove()

    def _shares(self, counts: list[Tensor], batch: MicroBatch | None, device: torch.device) -> Tensor:
        """Return this rank's part of each count."""
        own = torch.zeros(_MOST_TERMS + 1, device=device)
        if batch is None or batch.samples:
            for place, count in enumerate(counts):
                own[place].copy_(count.detach().reshape(()), non_blocking=True)
            own[-1].fill_(batch.samples if batch else 0)
        totals = own.clone()
        traffic.all_reduce(totals)
        shares = (own / totals)[: len(counts)].nan_to_num_(0.0)
        if batch is None or (batch.is_first and batch.is_last):
            return shares
        self._check_rounds_alike(totals.tolist(), batch)
        return shares * (totals[-1] / batch.batch_samples)

    def _check_rounds_alike(self, totals: list[float], batch: MicroBatch) -> None:
        """The counts of later micro-batches are not known yet, so they must follow from the numbers of samples."""
        if batch.is_first:
            self._first_round = totals
        for now, first in zip(totals, self._first_round, strict=False):
            if now != first and abs(now * self._first_round[-1] - first * totals[-1]) > 1e-6 * now * totals[-1]:
                raise ShardwiseError(
                    "The loss is a mean over targets whose number differs by sample, as with ignored labels or class "
                    "weights, so a micro-batch's weight is unknown until its batch has ended. Leave the micro-batch "
                    "size out and use gradient_accumulation_steps, or give the data set `targets_per_sample`."
                )


def _is_sum_over_samples(loss: Tensor, terms: _Terms, batch: MicroBatch) -> bool:
    node: Any = loss.grad_fn
    sums_rows = (
        terms.others == 1 and node.name() == "SumBackward0" and len(batch.indices) in node._saved_self_sym_sizes[:1]
    )
    if sums_rows or (terms.sums and (terms.others or terms.counted)):
        raise ShardwiseError(
            "The loss has a sum in it, so it is unclear how the ranks' losses make up the batch's. Say which it is: "
            'accelerator.backward(loss, reduction="sum") if it grows with the batch, or else reduction="mean".'
        )
    return terms.sums > 0


def _scale_gradient(node: Any, factor: Tensor) -> Any:
    if node.name() == "DivBackward0":  # after it, since it gives NaN for a count of zero
        return node.register_hook(lambda grads, _: (torch.where(factor > 0, grads[0] * factor, 0).to(grads[0]), None))
    return node.register_prehook(lambda grads: ((grads[0] * factor).to(grads[0]),))
