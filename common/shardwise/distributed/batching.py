"""How a global batch is cut into micro-batches."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from math import ceil
from typing import Any

from shardwise.launch.settings import ACCUMULATION, BATCH, MICRO_BATCH, MICRO_BATCH_FLAG, AgreedSettings, contradiction


@dataclass(frozen=True)
class UnitPart:
    """A micro-batch's place in one of CD-GraB's units."""

    step: Any
    """The sorter's plan of the batch."""
    turn: int
    share: float
    closes_unit: bool


@dataclass(frozen=True)
class MicroBatch:
    """The samples of one forward and backward pass on one rank, and their weight in the global batch."""

    indices: Sequence[int]
    """Never empty: a rank with no share runs a dummy batch, because every rank must join every collective."""
    samples: int
    """How many of the indices count: all, or none for a dummy batch."""
    batch_samples: int
    is_last: bool
    weight: int
    """The terms of its mean loss: its samples or, where samples differ in length, their targets."""
    batch_weight: int
    unit: UnitPart | None = None
    offset: int = 0
    """The place of its first sample in the global batch."""
    is_first: bool = True
    has_dummies: bool = False
    """Whether some rank runs a dummy batch for this global batch."""
    key: tuple[int, int, int] = (0, 0, 0)
    """The numbers of its loader, epoch and global batch, which are the same on every backend."""

    @property
    def counts_targets(self) -> bool:
        """Whether the data set has said how many targets each sample has."""
        return self.batch_weight != self.batch_samples

    @property
    def share(self) -> float:
        return self.weight / max(1, self.batch_weight)


@dataclass(frozen=True)
class BatchPlan:
    """A division of each global batch among processes, and into micro-batches of a limited size."""

    batch_size: int
    processes: int
    micro_batch_limit: int
    limit_was_given: bool = field(default=False, compare=False)
    """If not, the limit only describes a batch of the usual size, and a rank takes its part of any batch at once."""

    @classmethod
    def agreed(
        cls, batch_size: int, processes: int, settings: AgreedSettings, stages: int = 1, batches: int = 1
    ) -> "BatchPlan":
        """Return the plan that fits all settings of the batch. `processes` are ranks, or pipeline replicas."""
        settings.add(BATCH, batch_size * batches or None, "--batch_size")
        limit, accumulation = settings.value(MICRO_BATCH), settings.value(ACCUMULATION)
        if batches > 1:  # the script accumulates that many batches, so another source can only say the same
            settings.add(ACCUMULATION, batches, "Accelerator(gradient_accumulation_steps=...)")
            accumulation = None
        # Stages idle while a pipeline fills and drains; with four micro-batches each, for under a fifth of the time.
        rounds = accumulation or (4 * stages if stages > 1 else 1)
        even = max(1, ceil(batch_size / (processes * rounds)))
        plan = cls(batch_size, processes, limit or even, bool(limit or accumulation))
        if accumulation not in (None, plan.accumulation):
            micro = f" with {limit} from {settings.source(MICRO_BATCH)}" if limit else ""
            raise contradiction(
                ACCUMULATION,
                f"{settings.source(ACCUMULATION)} gives {accumulation}",
                f"--batch_size {batch_size} on {processes} rank(s){micro} takes {plan.accumulation}",
            )
        # The flag is a limit. DeepSpeed's setting is a factor of the batch, so a larger one states another batch.
        if limit and limit > ceil(batch_size / processes) and settings.source(MICRO_BATCH) != MICRO_BATCH_FLAG:
            stated = f"{settings.source(MICRO_BATCH)} gives {limit} to each of {processes} rank(s)"
            raise contradiction(BATCH, f"--batch_size gives {batch_size}", stated)
        return plan

    @property
    def accumulation(self) -> int:
        return self._rounds(self.batch_size)

    @property
    def micro_batch_size(self) -> int:
        return ceil(self.batch_size / (self.processes * self.accumulation))

    def cut(
        self,
        batch: Sequence[int],
        rank: int,
        weigh: Callable[[Sequence[int]], int] = len,
        key: tuple[int, int, int] = (0, 0, 0),
    ) -> Iterator[MicroBatch]:
        """Yield one rank's micro-batches. All ranks get the same number, and their sizes differ by one at most."""
        rounds, total = self._rounds(len(batch)) if self.limit_was_given else 1, weigh(batch)
        size, larger = divmod(len(batch), rounds * self.processes)
        for part in range(rank, rounds * self.processes, self.processes):
            start = part * size + min(part, larger)
            indices = batch[start : start + size + (part < larger)]
            yield MicroBatch(
                indices or batch[:1],
                samples=len(indices),
                batch_samples=len(batch),
                is_last=part // self.processes == rounds - 1,
                weight=weigh(indices),
                batch_weight=total,
                offset=start if len(indices) else 0,
                is_first=part < self.processes,
                has_dummies=not size,
                key=key,
            )

    def _rounds(self, samples: int) -> int:
        return max(1, ceil(samples / (self.processes * max(1, self.micro_batch_limit))))

    def __str__(self) -> str:
        if not self.batch_size:
            return f"as the loader makes it, divided among {self.processes} replica(s)"
        exact = self.micro_batch_size * self.processes * self.accumulation == self.batch_size
        return (
            f"{self.batch_size} = {self.processes} replica(s) x {self.accumulation} micro-batch(es) "
            f"x {'' if exact else 'up to '}{self.micro_batch_size} sample(s)"
        )


@dataclass(frozen=True)
class Placement:
    """A rank's replica and stage. Replicas divide each batch; in a pipeline, a replica's stages divide the model."""

    rank: int = 0
    ranks: int = 1
    stages: int = 1

    @property
    def replicas(self) -> int:
        return self.ranks // self.stages

    # The order of DeepSpeed's topology: a stage's replicas are neighbours, since they exchange the most.
    @property
    def replica(self) -> int:
        return self.rank % self.replicas

    @property
    def stage(self) -> int:
        return self.rank // self.replicas

    @property
    def is_first_stage(self) -> bool:
        return self.stage == 0

    @property
    def is_last_stage(self) -> bool:
        return self.stage == self.stages - 1

    def rank_of_stage(self, stage: int) -> int:
        return stage * self.replicas + self.replica
