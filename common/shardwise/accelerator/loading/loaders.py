"""Prepares a DataLoader, so that its batches do not depend on the backend or the number of ranks."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from itertools import chain, count, islice, tee
from typing import Any, cast

import torch
from accelerate.data_loader import SeedableRandomSampler
from accelerate.state import GradientState
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    TensorDataset,
    default_collate,
)

from shardwise.accelerator.loading.collating import Collator, digest
from shardwise.accelerator.loading.generators import find_generators, get_states, reseed, set_states
from shardwise.accelerator.loading.passes import Batches, PreparedLoader, marking_last, places_of
from shardwise.accelerator.loading.sorting import Sorting
from shardwise.accelerator.loading.streams import StreamLoader
from shardwise.accelerator.loading.transfer import read_rows
from shardwise.accelerator.loading.workers import WorkerPool, unchanged
from shardwise.accelerator.tracking import BatchTracker
from shardwise.distributed.batching import BatchPlan, MicroBatch, Placement
from shardwise.distributed.collectives import from_each_rank
from shardwise.errors import ShardwiseError
from shardwise.utils.seeding import derive_seed, forked_rng, seed_host

_LONGEST_ORDER = 2**20  # batches drawn at once: an endless sampler may claim a length

logger = logging.getLogger(__name__)


def prepare_loader(
    loader: DataLoader,
    *,
    number: int,
    plan_for: Callable[[int | None], BatchPlan],
    placement: Placement,
    seed: int,
    seed_was_given: bool,
    device: torch.device | None,
    tracker: BatchTracker,
    gradient_state: GradientState,
    whole_batches: bool,
    sorting: Sorting | None,
) -> PreparedLoader:
    """Return a loader of this rank's part of each of `loader`'s batches.

    Args:
        number: How many loaders were prepared before it.
        plan_for: Returns the plan, given the batch size if the loader has one.
        seed: Seeds what the loader draws from the global generators and, if `seed_was_given`, its sampler's own.
        device: Where batches are put; None leaves them where they are.
        whole_batches: Yield a `WholeBatch` for each batch, as a pipeline needs.
    """
    is_stream = isinstance(loader.dataset, IterableDataset)
    if sorting and (is_stream or loader.batch_size is None):
        raise ShardwiseError(
            "A sorter makes the batches, so its DataLoader needs an indexable data set and a batch_size."
        )
    batches = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    size = getattr(batches, "batch_size", None)
    if size is None and loader.batch_sampler is None and placement.replicas > 1:
        logger.warning("With batch_size=None, one rank works on each item. Give a batch_size to divide the work.")
    plan = plan_for(size if isinstance(size, int) else None)
    arguments: dict[str, Any] = {
        "number": number,
        "placement": placement,
        "seed": seed,
        "follows_seed": seed_was_given or sorting is not None,
        "device": device,
        "tracker": tracker,
        "gradient_state": gradient_state,
        "whole_batches": whole_batches,
    }
    return StreamLoader(loader, plan, **arguments) if is_stream else MapLoader(loader, plan, sorting, **arguments)


def make_seedable(loader: DataLoader, seed: int | None) -> None:
    """Shuffle as Accelerate does under `use_seedable_sampler`."""
    batches: Any = loader.batch_sampler
    if type(plain := getattr(batches, "sampler", None)) is RandomSampler:
        options = plain.data_source, plain.replacement, plain._num_samples, plain.generator or torch.Generator()
        batches.sampler = SeedableRandomSampler(*options, data_seed=seed)
        batches.sampler.initial_seed = from_each_rank(batches.sampler.initial_seed)[0]


class MapLoader(PreparedLoader):
    """The prepared loader of an indexable data set. Every rank runs the sampler, and reads what its part needs."""

    def __init__(self, loader: DataLoader, plan: BatchPlan, sorting: Sorting | None, **arguments: Any) -> None:
        super().__init__(loader, plan, **arguments)
        dataset: Any = loader.dataset
        if self._whole_batches and hasattr(dataset, "for_stage"):  # it can leave out what this stage does not use
            self.dataset = dataset = dataset.for_stage(self._place.is_first_stage, self._place.is_last_stage)
        is_batched = loader.batch_sampler is not None
        self._source: Any = loader.batch_sampler if is_batched else loader.sampler
        sampler = cast(Any, self._source)
        while hasattr(sampler, "sampler"):
            sampler = sampler.sampler
        self._sampler = sampler
        if isinstance(self._sampler, DistributedSampler):  # or it would be divided twice
            self._sampler.num_replicas, self._sampler.rank = 1, 0
            self._sampler.num_samples = self._sampler.total_size = len(self._sampler.dataset)  # type: ignore[arg-type]
        kinds = type(self._source), type(self._sampler), getattr(self._sampler, "replacement", False)
        self._is_plain = kinds in ((BatchSampler, SequentialSampler, False), (BatchSampler, RandomSampler, False))
        self._gives_lists = is_batched or plan.batch_size > 0
        targets = getattr(dataset, "targets_per_sample", None)
        self._weights: list[int] | None = None if targets is None else torch.as_tensor(targets).tolist()
        self._is_tensors = (
            type(dataset).__getitem__ is TensorDataset.__getitem__ and loader.collate_fn is default_collate
        )
        reader = _Reader(dataset, loader.collate_fn, is_batched, self._gives_lists)
        self._workers = WorkerPool(loader, self.device, dataset=reader, batch_size=None, collate_fn=unchanged)
        self._sorting = sorting
        if sorting:
            self.plan = sorting.assign(self._fixed_samples(), plan, self._seed, self._weigh)

    def __len__(self) -> int:
        return max(0, len(self._source) - self.skip_batches)

    def _generators(self) -> dict[str, Any]:
        if self._is_plain:  # spares a search through the data set
            own = None if self.follows_seed else getattr(self._sampler, "generator", None)
            return find_generators(sampler=own, collate=self.collate_fn)
        return find_generators(sampler=self._source, collate=self.collate_fn)

    def _batches(self, epoch: int, first: int) -> Batches:
        ahead, cut = tee(self._cut(epoch, first))
        data = self._on_device(self._fetch(ahead, epoch))
        for given, ((batch, micro_batches), is_last) in enumerate(marking_last(cut)):
            # Not at the first batch, which a script may look at on one rank alone.
            if (
                (given == 1 or (is_last and not given))
                and type(self._sampler) is not SequentialSampler
                and not self._sorting
            ):
                self._check_same(batch)
            yield micro_batches, data, is_last

    def _check_same(self, batch: Sequence[Any]) -> None:
        if self._place.ranks > 1 and len(set(from_each_rank(digest(list(batch))))) > 1:
            raise ShardwiseError(
                f"The ranks drew different batches from {type(self._sampler).__name__}. Give every rank the same "
                "sampler, which prepare then divides, and read a prepared loader on all ranks or on none."
            )

    def _cut(self, epoch: int, first: int) -> Iterator[tuple[Sequence[int], list[MicroBatch]]]:
        """Yield each batch's indices, and this rank's micro-batches of it."""
        plan, replica = self._cutting, self._place.replica
        if self._sorting:
            for number in range(first, self._sorting.sorter.units.steps):
                yield self._sorting.cut((self.number, epoch, number), plan, replica)
            return
        for number, drawn in islice(enumerate(self._order(epoch)), first, None):
            batch = (drawn.tolist() if hasattr(drawn, "tolist") else list(drawn)) if self._gives_lists else [drawn]
            yield batch, list(plan.cut(batch, replica, self._weigh, (self.number, epoch, number)))

    def _order(self, epoch: int) -> Iterator[Any]:
        """Yield the sampler's batches. What it draws from the global generators is the same on every rank."""
        seed = derive_seed(*self._seed_keys("order", epoch))
        if self.follows_seed and isinstance(generator := getattr(self._sampler, "generator", None), torch.Generator):
            generator.manual_seed(seed)
        elif self.generator is not None and not (self.persistent_workers and epoch):
            torch.empty((), dtype=torch.int64).random_(generator=self.generator)  # a DataLoader's seed for its workers
        at_once = self.follows_seed and isinstance(self._sampler, Sized) and not self._is_plain
        with forked_rng():
            seed_host(seed)
            batches = iter(self._source)
            drawn = list(islice(batches, _LONGEST_ORDER if at_once else 1))
        for number in count():
            yield from drawn
            if self._is_plain or not drawn:  # torch's own samplers use the global generator at their start alone
                yield from batches
                return
            with forked_rng():
                seed_host(derive_seed(seed, number))
                drawn = list(islice(batches, 1))

    def _fixed_samples(self) -> list[int]:
        """Return the samples in the first epoch's order, which decides the sorter's units."""
        orders = []
        for epoch in (0, 1):
            self.set_epoch(epoch)
            orders.append(list(chain.from_iterable(self._order(epoch))))
        self.set_epoch(0)
        if self.drop_last or sorted(orders[0]) != sorted(orders[1]):
            raise ShardwiseError(
                "A sorter orders the same samples in every epoch, so its DataLoader can neither drop the last batch "
                "nor draw samples at random."
            )
        return orders[0]

    def _weigh(self, indices: Sequence[int]) -> int:
        return len(indices) if self._weights is None else sum(self._weights[index] for index in indices)

    def _fetch(self, batches: Iterable[tuple[Sequence[int], list[MicroBatch]]], epoch: int) -> Iterator[Any]:
        pieces = ((batch, piece) for batch, micro_batches in batches for piece in micro_batches)
        if self._is_tensors:
            return read_rows(cast(TensorDataset, self.dataset), (piece.indices for _, piece in pieces), self.device)
        seeds = self._seed_keys("sample", epoch)
        # Any other sampler may repeat an index, and each of its turns should be augmented anew.
        by_index = bool(self._sorting) or (self._is_plain and len(self._sampler) <= len(self.dataset))  # type: ignore[arg-type]
        return self._workers.read(
            _Request(batch, places_of(piece), seeds, piece.key[2], by_index) for batch, piece in pieces
        )


@dataclass(frozen=True)
class _Request:
    batch: Sequence[Any]
    places: range
    seeds: tuple[int | str, ...]
    number: int
    seeds_by_index: bool


class _Reader:
    """Reads a micro-batch, so that random augmentation depends on the seed, the epoch and the sample alone."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], is_batched: bool, gives_lists: bool) -> None:
        self._dataset, self._is_batched, self._gives_lists = dataset, is_batched, gives_lists
        while type(dataset) is Subset:  # it has __getitems__ whether or not its data set does
            dataset = dataset.dataset
        self._reads_many = bool(getattr(dataset, "__getitems__", None))
        # A Hugging Face data set's rows are independent, unless a transform is given the whole batch.
        is_table = hasattr(dataset, "with_format") and dataset.format["type"] != "custom"
        self._collator = Collator(collate, collate is default_collate and (is_table or not self._reads_many))
        self._seeds: tuple[int | str, ...] = ()
        self._generators = find_generators(dataset=dataset, code=type(dataset).__getitem__)

    def __getitem__(self, request: _Request) -> Any:
        if request.seeds != self._seeds:
            self._seeds = request.seeds
            self._collator.probe_again()
        batch, seed = request.batch, derive_seed(*request.seeds, "batch", request.number)
        samples: dict[int, Any] = {}

        def read(places: Sequence[int]) -> Any:
            if not self._is_batched:
                return self._dataset[[batch[place] for place in places] if self._gives_lists else batch[0]]
            if self._reads_many:
                return self._dataset.__getitems__([batch[place] for place in places])
            for place in places:
                if place not in samples:
                    keys = [int(batch[place])] if request.seeds_by_index else [request.number, place]
                    seed_host(derive_seed(*request.seeds, *keys))
                    samples[place] = self._read(batch[place], *request.seeds, *keys)
            if not self._collator.is_row_wise:
                seed_host(seed)
            return [samples[place] for place in places]

        with forked_rng():
            return self._collator.part(read, len(batch), request.places, seed)

    def _read(self, index: Any, *keys: int | str) -> Any:
        """Seed the data set's own generators for one sample, and leave them as they were: a sampler may share one."""
        if not self._generators:
            return self._dataset[index]
        states = get_states(self._generators)
        for path, generator in self._generators.items():
            reseed(generator, derive_seed(*keys, path))
        try:
            return self._dataset[index]
        finally:
            set_states(self._generators, states)
