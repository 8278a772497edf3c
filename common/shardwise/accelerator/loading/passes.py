"""What all prepared loaders share: Accelerate's attributes, and how passes are counted, skipped and resumed."""

import copy
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, pairwise
from types import FunctionType
from typing import Any, Self

import accelerate
import torch
from accelerate.state import GradientState
from torch.utils.data import DataLoader

from shardwise.accelerator.loading.generators import get_states, set_states
from shardwise.accelerator.loading.transfer import to_device
from shardwise.accelerator.tracking import BatchTracker
from shardwise.backends.loader import ShardedLoader, WholeBatch
from shardwise.distributed.batching import BatchPlan, MicroBatch, Placement
from shardwise.distributed.collectives import from_each_rank

Batches = Generator[tuple[list[MicroBatch], Iterator[Any], bool]]
"""For each batch: this rank's micro-batches, an iterator that gives their data next, and whether it is the last."""


@dataclass
class _Position:
    """Where a loader stands. The loaders that `skipping` makes of it share this."""

    epoch: int = 0
    """The next pass's number, which seeds its draws. Unlike Accelerate's `iteration`, it counts dropped passes."""
    first_batch: int = 0
    unfinished: dict[str, Any] | None = None
    """How the latest pass began and how many batches it gave, unless it reached its last."""
    loaded: dict[str, Any] | None = None
    """The unfinished pass of a loaded state."""
    was_loaded: bool = False
    """Whether a state was loaded since the latest pass began."""
    next_iteration: int | None = None
    """Set while a pass is on its last batch."""


class PreparedLoader(ShardedLoader):
    """Replaces Accelerate's `DataLoaderShard`, which repeats samples and multiplies the batch by the ranks."""

    use_stateful_dataloader = False
    """Whether a loaded state goes on in mid-epoch by itself, and not from that epoch's start."""

    def __init__(
        self,
        loader: DataLoader,
        plan: BatchPlan,
        *,
        number: int,
        placement: Placement,
        seed: int,
        follows_seed: bool,
        device: torch.device | None,
        tracker: BatchTracker,
        gradient_state: GradientState,
        whole_batches: bool,
    ) -> None:
        super().__init__(loader, plan)
        self.number, self.device, self.gradient_state = number, device, gradient_state
        self.follows_seed = follows_seed
        """Whether the seed and the epoch alone decide the order, in place of the sampler's own generator."""
        self.iteration, self.skip_batches, self.end_of_dataloader, self.remainder = 0, 0, False, -1
        self._place, self._seed, self._tracker, self._whole_batches = placement, seed, tracker, whole_batches
        self._position = _Position()
        self._skips: PreparedLoader | None = None
        _route_skip_first_batches()

    def _batches(self, epoch: int, first: int) -> Batches:
        raise NotImplementedError

    def _generators(self) -> dict[str, Any]:
        """Return the script's own generators that decide this loader's batches."""
        raise NotImplementedError

    @property
    def total_batch_size(self) -> int | None:
        return self.plan.batch_size or None

    @property
    def total_dataset_length(self) -> int:
        dataset: Any = self.dataset
        return dataset.total_length if hasattr(dataset, "total_length") else len(dataset)

    def set_epoch(self, epoch: int, first_batch: int = 0) -> None:
        """Choose where the next pass starts. Left alone, each pass is the next epoch."""
        position = self._position
        if position.loaded and position.loaded["iteration"] != epoch:
            position.loaded = None
        self.iteration, position.epoch, position.first_batch = epoch, epoch, first_batch
        self._tell_epoch()

    def _tell_epoch(self) -> None:
        sampler = getattr(self.batch_sampler, "sampler", self.sampler if self.follows_seed else None)
        owners: list[Any] = [self.batch_sampler, sampler, self.dataset]
        for owner in owners:
            if hasattr(owner, "set_epoch"):
                owner.set_epoch(self.iteration)

    def skipping(self, batches: int) -> Self:
        """Return a loader that leaves out this one's first batches, for `skip_first_batches`."""
        loader = copy.copy(self)
        loader.skip_batches, loader._skips = self.skip_batches + batches, self
        return loader

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        position = self._position
        first, is_resumed = self._begin()
        start = position.unfinished
        assert start
        finished = gave_any = False
        try:
            with closing(self._batches(start["epoch"], first)) as batches:
                for micro_batches, data, self.end_of_dataloader in batches:
                    if not self._place.is_last_stage:  # a replica's samples count once, where its output is
                        micro_batches = [replace(micro_batch, samples=0, weight=0) for micro_batch in micro_batches]
                    gave_any = True
                    for micro_batch in micro_batches[-1:] if self._whole_batches else micro_batches:
                        item = WholeBatch(micro_batches, data) if self._whole_batches else next(data)
                        position.unfinished, start["batches"] = start, micro_batch.key[2] + micro_batch.is_last
                        if self.end_of_dataloader and micro_batch.is_last:
                            position.unfinished, position.next_iteration = None, self.iteration + 1
                        self._tracker.yielded(micro_batch, None if self._whole_batches else item)
                        yield item
            finished, position.unfinished = True, None
            self.iteration += gave_any or first > 0
            if self._skips is not None and is_resumed:  # Accelerate's would repeat the epoch's number
                self._skips.iteration = self.iteration
            self.gradient_state._remove_dataloader(self)
        finally:
            start["was_dropped"], position.next_iteration = not finished, None
            self._tracker.left(self.number, finished)

    def _begin(self) -> tuple[int, bool]:
        """Start a pass. Return its first batch, and whether it is the first after a state was loaded."""
        position, generators = self._position, self._generators()
        first, loaded = position.first_batch + self.skip_batches, position.loaded
        # A script that left its loop before it saved goes on with a new pass, unless it skips what it has seen.
        if loaded and loaded["was_dropped"] and self._skips is None and not self.use_stateful_dataloader:
            loaded = None
        if loaded:
            position.epoch, self.iteration = loaded["epoch"], loaded["iteration"]
            set_states(generators, loaded["generators"])
            first = first or (loaded["batches"] if self.use_stateful_dataloader else 0)
        if generators and self._place.ranks > 1:
            set_states(generators, from_each_rank(get_states(generators))[0])
        if self.follows_seed:
            self.iteration = position.epoch
        began = {"epoch": position.epoch, "iteration": self.iteration, "generators": get_states(generators)}
        position.unfinished = began | {"batches": first, "was_dropped": False}
        position.epoch, position.first_batch, position.loaded = position.epoch + 1, 0, None
        self._tell_epoch()
        self.end_of_dataloader, self.remainder = False, -1
        if self.total_batch_size and not self.drop_last:
            with suppress(TypeError):  # a stream without a length
                self.remainder = self.total_dataset_length % self.total_batch_size
        self.gradient_state._add_dataloader(self)
        was_loaded, position.was_loaded = position.was_loaded, False
        return first, was_loaded

    def state_dict(self) -> dict[str, Any]:
        """Return what a loader on any number of ranks needs to go on exactly as this one would."""
        position = self._position
        return {
            "seed": self._seed,  # a script that sets none has another at each launch
            "epoch": position.epoch,
            "iteration": position.next_iteration or self.iteration,
            "generators": get_states(self._generators()),
            "unfinished": copy.copy(position.loaded or position.unfinished),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved state. If it was saved in mid-epoch, the next pass repeats that epoch's order."""
        position, self._seed = self._position, state["seed"]
        self.iteration, position.epoch, position.first_batch = state["iteration"], state["epoch"], 0
        position.loaded, position.unfinished, position.was_loaded = state["unfinished"], None, True
        set_states(self._generators(), state["generators"])

    def _seed_keys(self, purpose: str, epoch: int) -> tuple[int | str, ...]:
        """Return what a pass's draws are derived from. The first loader's are those that stored runs were made with."""
        return (purpose, self._seed, epoch, f"loader {self.number}") if self.number else (purpose, self._seed, epoch)

    @property
    def _cutting(self) -> BatchPlan:
        """The plan that cuts batches. A pipeline needs several micro-batches even if none were asked for."""
        return replace(self.plan, limit_was_given=True) if self._whole_batches else self.plan

    def _on_device(self, items: Iterable[Any]) -> Iterator[Any]:
        for data in items:
            yield data if self.device is None or self.device.type == "cpu" else to_device(data, self.device)


def marking_last[T](items: Iterable[T]) -> Iterator[tuple[T, bool]]:
    """Yield each item and whether it is the last, by reading one ahead."""
    end: Any = object()
    return ((item, following is end) for item, following in pairwise(chain(items, [end])))


def places_of(micro_batch: MicroBatch) -> range:
    """Return where a micro-batch's samples are in the whole batch."""
    return range(micro_batch.offset, micro_batch.offset + len(micro_batch.indices))


@cache
def _route_skip_first_batches() -> None:
    """Have `accelerate.skip_first_batches` call `skipping`. It would make a plain loader, whole on every rank.

    Its code is replaced, and not its name, which scripts have imported by now.
    """

    def routed(dataloader: Any, num_batches: int = 0, *, stock: Any = None) -> Any:
        return dataloader.skipping(num_batches) if hasattr(dataloader, "skipping") else stock(dataloader, num_batches)

    function = accelerate.skip_first_batches
    function.__kwdefaults__ = {"stock": FunctionType(function.__code__, function.__globals__)}
    function.__code__ = routed.__code__
