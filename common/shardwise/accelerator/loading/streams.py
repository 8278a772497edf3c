"""The prepared loader of an IterableDataset: every rank reads the whole stream, and takes its part of each batch."""

from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import count
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate

from shardwise.accelerator.loading.collating import Collator, digest
from shardwise.accelerator.loading.generators import find_generators
from shardwise.accelerator.loading.passes import Batches, PreparedLoader, marking_last, places_of
from shardwise.accelerator.loading.workers import WorkerPool
from shardwise.distributed.batching import BatchPlan, Placement
from shardwise.distributed.collectives import from_each_rank
from shardwise.errors import ShardwiseError
from shardwise.utils.seeding import derive_seed, forked_rng, seed_host


class StreamLoader(PreparedLoader):
    """Yields parts of the batches that one process would read. It resumes by reading up to where it was."""

    def __init__(self, loader: DataLoader, plan: BatchPlan, **arguments: Any) -> None:
        super().__init__(loader, plan, **arguments)
        parts = _Parts(loader.collate_fn, loader.batch_size is not None, self._cutting, self._place)
        batching = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
        self._workers = WorkerPool(loader, self.device, dataset=loader.dataset, collate_fn=parts, **batching)

    def __len__(self) -> int:
        return len(self.base_dataloader)  # as in Accelerate, skipped batches count

    def _generators(self) -> dict[str, Any]:
        return find_generators(generator=self.generator, dataset=self.dataset, collate=self.collate_fn)

    def _batches(self, epoch: int, first: int) -> Batches:
        plan, so_far, number = self._cutting, 0, -1
        with closing(self._read(epoch)) as stream:
            for number, ((size, contents, parts), is_last) in enumerate(marking_last(stream)):
                so_far = hash((so_far, contents))
                if is_last or number.bit_count() <= 1 or number % 1024 == 0:  # seldom, since the ranks must meet
                    self._check_same(so_far, number)
                if number >= first:
                    micro_batches = plan.cut(range(size), self._place.replica, key=(self.number, epoch, number))
                    yield list(micro_batches), self._on_device(parts), is_last
        if number < 0:
            self._check_same(None, 0)

    def _read(self, epoch: int) -> Any:
        """Yield the stream's batches. What it draws from the global generators is the same on every rank."""
        seed = derive_seed(*self._seed_keys("stream", epoch))
        own = None if self.follows_seed else self.generator
        batches: Iterator[Any] = self._workers.read(generator=own or torch.Generator().manual_seed(seed))
        if self.num_workers:
            yield from batches
            return
        for number in count():
            with forked_rng():
                seed_host(derive_seed(seed, number))
                batch = next(batches, None)
            if batch is None:
                return
            yield batch

    def _check_same(self, contents: int | None, number: int) -> None:
        if len(set(from_each_rank(contents))) > 1:
            raise ShardwiseError(
                f"The ranks read different data from {type(self.dataset).__name__}, by batch {number + 1}. Give every "
                "rank the same stream, which prepare then divides: do not split it by rank (as split_dataset_by_node "
                "does), and seed whatever shuffles it with the same number on all ranks."
            )


class _Parts:
    """A collate function that returns a batch's size, a hash of its samples, and this rank's micro-batches of it."""

    def __init__(self, collate: Callable[[Any], Any], is_batched: bool, plan: BatchPlan, place: Placement) -> None:
        self._collator, self._is_batched = Collator(collate, collate is default_collate), is_batched
        self._plan, self._place = plan, place

    def __call__(self, samples: Any) -> tuple[int, int, list[Any]]:
        def read(places: Any) -> Any:
            return [samples[place] for place in places] if self._is_batched else samples

        size, contents = len(samples) if self._is_batched else 1, digest(samples) if self._place.ranks > 1 else 0
        seed = int(torch.randint(2**62, ()))
        with forked_rng():  # or ranks that collate different parts would go on with different streams
            pieces = self._plan.cut(range(size), self._place.replica)
            return size, contents, [self._collator.part(read, size, places_of(piece), seed) for piece in pieces]
