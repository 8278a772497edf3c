"""A data loader whose batches do not depend on the process count.

Accelerate's own pads the last batch with repeated samples, shards a DistributedSampler a second time, and multiplies
the batch by the number of ranks.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    TensorDataset,
    default_collate,
)

from shardwise.accelerator.sorting import Sorting
from shardwise.accelerator.workers import WorkerPool
from shardwise.distributed.batching import BatchPlan, MicroBatch, Placement
from shardwise.errors import ShardwiseError
from shardwise.utils.seeding import derive_seed, forked_rng, seed_host


@dataclass(frozen=True)
class WholeBatch:
    """A replica's micro-batches of one batch, for a pipeline. Their data are read only if the stage asks for them."""

    micro_batches: list[MicroBatch]
    data: Iterator[Any]


class ShardedLoader:
    """Yields this rank's micro-batches of each global batch. Its length counts global batches: optimizer steps."""

    def __init__(
        self,
        loader: DataLoader,
        plan: BatchPlan,
        *,
        placement: Placement,
        seed: int,
        device: torch.device,
        announce: Callable[[MicroBatch | None], None],
        whole_batches: bool = False,
        sorting: Sorting | None = None,
    ) -> None:
        self.dataset: Any = loader.dataset
        if whole_batches and hasattr(self.dataset, "for_stage"):  # it can leave out what this stage does not use
            self.dataset = self.dataset.for_stage(placement.is_first_stage, placement.is_last_stage)
        self.batch_size = plan.batch_size
        self.plan = plan
        self._loader, self._place, self._seed, self._device, self._announce = loader, placement, seed, device, announce
        self._whole_batches = whole_batches
        self.sampler: Any = loader.sampler
        if isinstance(self.sampler, DistributedSampler):
            self.sampler = copy.copy(self.sampler)
            self.sampler.num_replicas, self.sampler.rank = 1, 0
            self.sampler.num_samples = self.sampler.total_size = len(self.sampler.dataset)
        self._batches = BatchSampler(self.sampler, plan.batch_size, loader.drop_last)
        targets = getattr(self.dataset, "targets_per_sample", None)
        self._weights: list[int] | None = None if targets is None else torch.as_tensor(targets).tolist()
        self._workers = WorkerPool(_SeededSamples(self.dataset, loader.collate_fn, seed), loader, device)
        self._sorting = sorting
        if sorting:
            self.plan = sorting.assign(self._fixed_samples(), plan, seed, self._weigh)
        self.set_epoch(0)

    def __len__(self) -> int:
        return len(self._batches)

    def set_epoch(self, epoch: int, first_batch: int = 0) -> None:
        """Choose where the next pass starts. Left alone, each pass is the next epoch."""
        self._epoch, self._first_batch = epoch, first_batch

    def __iter__(self) -> Iterator[Any]:
        epoch, first_batch = self._epoch, self._first_batch
        self.set_epoch(epoch + 1)
        replica = self._place.replica
        if self._sorting:
            batches = self._sorting.batches(epoch, first_batch, self.plan, replica)
        else:
            batches = [list(self.plan.cut(batch, replica, self._weigh)) for batch in self._order(epoch)[first_batch:]]
        if not self._place.is_last_stage:  # a replica's samples count once, where its output is
            batches = [[replace(micro_batch, samples=0, weight=0) for micro_batch in batch] for batch in batches]
        micro_batches = list(chain.from_iterable(batches))
        data = self._on_device(micro_batches, epoch)
        try:
            if self._whole_batches:
                for batch in batches:
                    self._announce(batch[-1])
                    yield WholeBatch(batch, data)
            else:
                for micro_batch, tensors in zip(micro_batches, data, strict=True):
                    self._announce(micro_batch)
                    yield tensors
        finally:
            self._announce(None)

    def _on_device(self, micro_batches: list[MicroBatch], epoch: int) -> Iterator[Any]:
        for data in self._fetch(micro_batches, epoch):
            yield data if self._device.type == "cpu" else send_to_device(data, self._device, non_blocking=True)

    def _order(self, epoch: int) -> list[list[int]]:
        seed = derive_seed("order", self._seed, epoch)
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)
        if generator := getattr(self.sampler, "generator", None):
            generator.manual_seed(seed)
        with forked_rng():
            seed_host(seed)
            return list(self._batches)

    def _fixed_samples(self) -> list[int]:
        """Return the samples in the first epoch's order, which decides the sorter's units."""
        first, second = (list(chain.from_iterable(self._order(epoch))) for epoch in (0, 1))
        if self._loader.drop_last or sorted(first) != sorted(second):
            raise ShardwiseError(
                "A sorter orders the same samples in every epoch, so its DataLoader can neither drop the last batch "
                "nor draw samples at random."
            )
        return first

    def _weigh(self, indices: Sequence[int]) -> int:
        return len(indices) if self._weights is None else sum(self._weights[index] for index in indices)

    def _fetch(self, micro_batches: list[MicroBatch], epoch: int) -> Iterator[Any]:
        source, indices = self._loader, [micro_batch.indices for micro_batch in micro_batches]
        if type(self.dataset).__getitem__ is TensorDataset.__getitem__ and source.collate_fn is default_collate:
            return (self._rows(self.dataset, rows) for rows in indices)
        return self._workers.read([(epoch, rows) for rows in indices])

    def _rows(self, dataset: TensorDataset, rows: Sequence[int]) -> list[torch.Tensor]:
        """Read a whole micro-batch with one indexing operation for each tensor."""
        batch = dataset[torch.as_tensor(rows)]
        return [t.pin_memory() if t.is_cpu and self._device.type != "cpu" else t for t in batch]


def loader_batch_size(loader: DataLoader) -> int:
    """Return a DataLoader's batch size, and refuse one whose batches cannot be reproduced."""
    if isinstance(loader.dataset, IterableDataset) or loader.batch_size is None:
        raise ShardwiseError(
            "To give every backend the same batches, a DataLoader needs an indexable data set and a batch_size. "
            "An IterableDataset or a batch_sampler cannot be prepared."
        )
    return loader.batch_size


class _SeededSamples:
    """Reads a micro-batch, so that random augmentation depends on the seed, the epoch and the sample alone."""

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any], seed: int) -> None:
        self._dataset, self._collate, self._seed = dataset, collate, seed

    def __getitem__(self, request: tuple[int, Sequence[int]]) -> Any:
        epoch, indices = request
        with forked_rng():
            return self._collate([self._sample(epoch, index) for index in indices])

    def _sample(self, epoch: int, index: int) -> Any:
        seed_host(derive_seed("sample", self._seed, epoch, int(index)))
        return self._dataset[index]
