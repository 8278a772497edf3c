"""Weights a rank's loss so that the ranks' gradients add up to that of the whole batch's loss.

A mean over samples weighs as much as its samples. The autograd graph shows the terms that are means over something
else, such as the tokens that `cross_entropy` does not ignore, and each of those weighs as much as its own count.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import isclose
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from shardwise.accelerator.terms import Quotient, Terms
from shardwise.distributed import rendezvous, traffic
from shardwise.distributed.batching import MicroBatch
from shardwise.distributed.collectives import from_each_rank, ranks
from shardwise.errors import ShardwiseError

Reduction = Literal["mean", "sum"] | None

_UNCLEAR = (
    "The loss has a sum in it, so it is unclear how the ranks' losses make up the batch's. Say which it is: "
    'accelerator.backward(loss, reduction="sum") if it grows with the batch, or else count=n, with the number of '
    "samples or targets that this rank's loss is a mean over."
)


class LossWeights:
    """All ranks call `weigh` for each backward pass."""

    def __init__(self, targets: Callable[[], Tensor | int]) -> None:
        self._targets = targets
        self.is_gathered = False
        """Whether the coming loss has the whole batch's rows, through `gather_with_grad`."""
        self._first_round: list[float] = []
        self._constants: dict[tuple[str, ...], list[bool]] = {}

    @contextmanager
    def weigh(
        self, loss: Tensor, batch: MicroBatch | None, count: Tensor | float | None, reduction: Reduction, rows: int
    ) -> Iterator[tuple[Tensor | float, Tensor | float]]:
        """Yield the factor for the loss's gradient, and that for its value. Run the backward pass inside.

        Without a batch, the loss is taken as a mean over the `rows` that the model was given.
        """
        is_real, terms = batch is None or batch.samples > 0, Terms()
        if loss.grad_fn and count is None and reduction != "sum" and not (batch and batch.counts_targets):
            terms.collect(loss.grad_fn)
        if batch and _agree_on_terms(terms, batch):
            terms = Terms(others=1)
        if terms.is_compiled and not (terms.counted or terms.quotients or self.is_gathered):
            count = self._targets()
        guesses, self.is_gathered = reduction is None and not self.is_gathered, False
        if reduction == "sum" or (guesses and batch and _is_sum_over_samples(terms, batch)):
            yield float(is_real), float(is_real)
        elif count is not None or batch is None:
            (share,) = self._shares([torch.as_tensor(rows if count is None else count)], batch, loss.device)
            yield share, share
        elif not (terms.counted or terms.quotients):
            yield batch.share, batch.share
        else:
            factors = self._factors(terms, batch, loss.device, guesses)
            handles = [_scale_gradient(node, factor / (batch.share or 1)) for node, factor in dict(factors).items()]
            try:
                yield batch.share, batch.share if terms.others else factors[0][1]
            finally:
                for handle in handles:
                    handle.remove()

    def _factors(
        self, terms: Terms, batch: MicroBatch, device: torch.device, guesses: bool
    ) -> list[tuple[Any, Tensor]]:
        """Return the weight of each term that is no mean over the samples."""
        constants = self._find_constants(terms.quotients, batch) if guesses else [False] * len(terms.quotients)
        quotients = list(zip(terms.quotients, constants, strict=True))
        counted = terms.counted + [(term.node, term.divisor) for term, is_constant in quotients if not is_constant]
        shares = self._shares([count for _, count in counted], batch, device)
        whole = torch.full((), float(batch.samples > 0), device=device)
        factors = [(node, share) for (node, _), share in zip(counted, shares, strict=True)]
        return factors + [(term.node, whole) for term, is_constant in quotients if is_constant]

    def _find_constants(self, quotients: list[Quotient], batch: MicroBatch) -> list[bool]:
        """Tell which divisors are constants. A loss is judged once, so that later counts may agree by chance."""
        key = tuple(node.name() for term in quotients for node in (term.node, *term.sums))
        if key and key not in self._constants:
            own = [_Evidence.of(term, batch) for term in quotients] if batch.samples else None
            found = [part for part in from_each_rank(own) if part]
            if len(found) == 1 and batch.is_first and batch.is_last:  # one rank has all, so it makes no difference
                return [False] * len(quotients)
            self._constants[key] = [
                _is_constant(term, parts, batch) for term, *parts in zip(quotients, *found, strict=True)
            ]
        return self._constants.get(key, [])

    def _shares(self, counts: list[Tensor], batch: MicroBatch | None, device: torch.device) -> Tensor:
        """Return this rank's part of each count."""
        own = torch.zeros(len(counts) + 1, device=device)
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


def _agree_on_terms(terms: Terms, batch: MicroBatch) -> bool:
    """Refuse losses that the ranks cannot weigh together. Return whether each has a term for each of its samples."""
    numbers = [batch.key[2], len(terms.counted) + len(terms.quotients)]
    own = [*numbers, *(number**2 for number in numbers), terms.is_one_for_each(len(batch.indices))]
    rendezvous.add_up_on_host(sums := torch.tensor(own, device="cpu"))
    agree = [total == number * ranks() for total, number in zip(sums.tolist(), own, strict=True)]
    if not (agree[0] and agree[2]):
        raise ShardwiseError(
            "The ranks have skipped different batches, as when each looks at its own part of a loss. Decide from a "
            "gathered value, or with accelerator.set_trigger and check_trigger."
        )
    if sums[-1] == ranks():
        return True
    if not (agree[1] and agree[3]):
        raise ShardwiseError(
            "The loss has other terms on each rank, as under `if mask.any()`. Compute every term on every rank, since "
            "a mean over nothing counts for nothing, or pass count= to accelerator.backward."
        )
    return False


class _Evidence(NamedTuple):
    divisor: float
    is_own_count: bool
    targets: float

    @classmethod
    def of(cls, term: Quotient, batch: MicroBatch) -> "_Evidence":
        divisor = float(term.divisor)
        is_own = any(isclose(divisor, count, rel_tol=1e-5) for count in (batch.samples, *term.own_counts()))
        return cls(divisor, is_own, term.targets())


def _is_constant(term: Quotient, parts: list[_Evidence], batch: MicroBatch) -> bool:
    if len({part.divisor for part in parts}) > 1:
        return False
    divisor, targets = parts[0].divisor, sum(part.targets for part in parts)
    is_global = isclose(divisor, batch.batch_samples, rel_tol=1e-5) or (len(parts) > 1 and 0 < targets <= divisor)
    if is_global == (term.is_masked() or all(part.is_own_count for part in parts)):
        raise ShardwiseError(_UNCLEAR)
    if is_global and ranks() > 1 and term.scale % ranks() == 0:
        raise ShardwiseError(
            "The loss is a sum over the whole batch's count, multiplied by the number of processes. The ranks' parts "
            'are added up here, so leave that factor out, and call accelerator.backward(loss, reduction="sum").'
        )
    return is_global


def _is_sum_over_samples(terms: Terms, batch: MicroBatch) -> bool:
    if terms.couples_samples:
        raise ShardwiseError(
            "The loss is a function of means or sums over the batch, as a norm, a root mean square or Dice is, so the "
            "ranks' losses do not make up the batch's. Compute it from accelerator.gather_with_grad's rows, or accept "
            'the mean of the ranks\' losses with accelerator.backward(loss, reduction="mean").'
        )
    if terms.summed_losses and not terms.has_means:
        return True
    if terms.summed_losses or terms.has_sum_over(len(batch.indices)):
        raise ShardwiseError(_UNCLEAR)
    return False


def _scale_gradient(node: Any, factor: Tensor) -> Any:
    def scaled(grads: Any, *_: Any) -> Any:  # a count of zero gives NaN
        return tuple(grad if grad is None else torch.where(factor > 0, grad * factor, 0).to(grad) for grad in grads)

    return node.register_hook(scaled) if node.name().startswith("Div") else node.register_prehook(scaled)
