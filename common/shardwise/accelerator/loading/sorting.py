"""Runs a sorter of `shardwise.ordering` inside a prepared loader, so that a script's loop stays as it is."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from math import ceil
from typing import Any

from torch import nn

from shardwise.config import BackendOptions
from shardwise.distributed.batching import BatchPlan, MicroBatch, UnitPart
from shardwise.errors import ShardwiseError
from shardwise.ordering import DRR, CDGraB
from shardwise.ordering.drr import Step
from shardwise.utils.clock import PhaseClock

_SORTERS = {"D-RR": DRR, "CD-GraB": CDGraB}

logger = logging.getLogger(__name__)


class Sorting:
    """Runs a sorter for the training loader. D-RR only orders the batches; CD-GraB also averages the gradients."""

    def __init__(self, options: BackendOptions, clock: PhaseClock) -> None:
        if options.sorter not in _SORTERS:
            raise ShardwiseError(f"The sorter is {' or '.join(_SORTERS)}, not {options.sorter!r}.")
        self.name, self.workers, self.unit, self.clock = (
            options.sorter,
            options.sorter_workers,
            options.sorter_unit,
            clock,
        )

    @property
    def takes_gradients(self) -> bool:
        return self.name == "CD-GraB"

    def assign(
        self, samples: Sequence[int], plan: BatchPlan, seed: int, weight: Callable[[Sequence[int]], int]
    ) -> BatchPlan:
        """Give the workers their samples, and return the plan that the batches will follow."""
        self.sorter = _SORTERS[self.name](
            samples, plan.batch_size, workers=self.workers, unit=self.unit, seed=seed, weight=weight, clock=self.clock
        )
        if not self.takes_gradients:
            return plan
        if self.workers < plan.processes:
            logger.warning("%d rank(s) will idle: raise --sorter_workers.", plan.processes - self.workers)
        # Unless asked to, never cut a unit: BatchNorm would then depend on the number of ranks.
        unit = self.sorter.units.largest
        return replace(plan, micro_batch_limit=min(plan.micro_batch_limit, unit) if plan.limit_was_given else unit)

    def accumulation(self, plan: BatchPlan) -> int:
        """Count the micro-batches of a rank's share or, under CD-GraB, of one unit."""
        return ceil(self.sorter.units.largest / plan.micro_batch_limit) if self.takes_gradients else plan.accumulation

    def attach(self, model: nn.Module) -> None:
        if self.takes_gradients:
            self.sorter.attach(model)

    def cut(self, key: tuple[int, int, int], plan: BatchPlan, replica: int) -> tuple[Sequence[int], list[MicroBatch]]:
        """Return the batch that `key` names, and a replica's micro-batches of it."""
        step = self.sorter.plan(*key[1:])
        if self.takes_gradients:
            return step.batch, list(self._unit_by_unit(step, plan, key))
        return step.batch, list(plan.cut(step.batch, replica, self.sorter.weight, key))

    def _unit_by_unit(self, step: Step, plan: BatchPlan, key: tuple[int, int, int]) -> Iterator[MicroBatch]:
        """Cut a step so that no micro-batch mixes units. A unit over the limit is cut as a one-process batch is."""
        batch, turns, alone = step.batch, step.turns, replace(plan, processes=1)
        total, places = self.sorter.weight(batch), {index: place for place, index in enumerate(batch)}
        for turn, unit in enumerate(turns):
            for piece in alone.cut(unit or batch[:1], 0, self.sorter.weight):
                yield MicroBatch(
                    piece.indices,
                    samples=piece.samples if unit else 0,
                    batch_samples=len(batch),
                    is_last=piece.is_last and turn == len(turns) - 1,
                    weight=piece.weight if unit else 0,
                    batch_weight=total,
                    unit=UnitPart(step, turn, piece.share, piece.is_last),
                    offset=places[piece.indices[0]],
                    is_first=piece.is_first and turn == 0,
                    has_dummies=min(map(len, step.by_rank)) < len(turns),
                    key=key,
                )

    def state_dict(self) -> dict[str, Any]:
        return self.sorter.local_state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.sorter.load_state_dict(state)

    def __str__(self) -> str:
        size = self.sorter.units.largest
        units = "single examples" if self.unit == "example" else f"units of {size} sample(s)"
        return f"{self.name}, {self.workers} worker(s), {units}"
