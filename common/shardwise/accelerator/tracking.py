"""Works out which loader's batch a forward pass, a loss or a metric belongs to."""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import is_dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from shardwise.distributed.batching import MicroBatch
from shardwise.distributed.collectives import from_each_rank, ranks
from shardwise.errors import ShardwiseError
from shardwise.utils.autograd import nodes_of

_MOST_READ_AHEAD = 8


class BatchTracker:
    """Prepared loaders report what they yield, and prepared models what they are given.

    An input that shares its memory with a batch belongs to that batch. Any other is put down to the batches that
    were read since the last backward pass.
    """

    def __init__(self) -> None:
        self.in_forward: MicroBatch | None = None
        """The batch of the latest call of a prepared model."""
        self.latest_data: Any = None
        self.input_rows = 1
        self.gave_dummies = False
        """Whether the latest pass through a loader gave any rank a dummy batch."""
        self.was_uneven = False
        """Whether that pass had a batch that the ranks did not divide."""
        self.on_yield: Callable[[MicroBatch], None] = lambda _: None
        self.on_leave: Callable[[], None] = lambda: None
        self._by_storage: WeakKeyDictionary[torch.UntypedStorage, MicroBatch] = WeakKeyDictionary()
        self._open: dict[int, MicroBatch] = {}  # by loader, the latest last
        self._left_early: MicroBatch | None = None
        self._unused: dict[int, MicroBatch] = {}
        self._calls: list[tuple[int, list[MicroBatch]]] = []  # the first autograd node of each, and its batches
        self._guessed = False
        self._recent: dict[int, deque[MicroBatch]] = {}  # of loaders that are read faster than they are trained on
        self._trained_on: MicroBatch | None = None

    def yielded(self, micro_batch: MicroBatch, data: Any) -> None:
        """Note what a loader is about to yield."""
        loader = micro_batch.key[0]
        self.gave_dummies = micro_batch.has_dummies or (self.gave_dummies and loader in self._open)
        self.was_uneven = micro_batch.batch_samples % ranks() > 0 or (self.was_uneven and loader in self._open)
        if self._open.pop(loader, None) is None:
            self._recent.pop(loader, None)
        elif loader in self._recent or loader in self._unused:
            earlier = self._recent.get(loader) or [self._unused[loader]]
            self._recent[loader] = deque([*earlier, micro_batch], _MOST_READ_AHEAD)
        self._open[loader] = self._unused[loader] = self.in_forward = micro_batch
        self._left_early, self.latest_data = None, data
        for tensor in tensors_in(data):
            self._by_storage[tensor.untyped_storage()] = micro_batch
        self.on_yield(micro_batch)

    def left(self, loader: int, finished: bool) -> None:
        """Note that a pass through a loader has ended, or that the script has dropped it."""
        last = self._open.pop(loader, None)
        self._left_early = None if finished else last
        if finished:
            self._unused.pop(loader, None)
            self._calls = [call for call in self._calls if all(batch.key[0] != loader for batch in call[1])]
        self.in_forward = self.current
        self.on_leave()

    @property
    def current(self) -> MicroBatch | None:
        """The batch that was read last, as in a loop or by `next(iter(loader))`."""
        if self._left_early and (not self._open or self._left_early.key[0] in self._unused):
            return self._left_early
        return next(reversed(self._open.values()), None)

    @property
    def training(self) -> MicroBatch | None:
        """The batch in hand of the loader that is trained on, though another may have been read since."""
        loader = self._trained_on.key[0] if self._trained_on else 0
        return self._open.get(loader) or next(reversed(self._open.values()), None)

    def saw_inputs(self, inputs: Any) -> None:
        """Note the arguments of a prepared model."""
        tensors = list(tensors_in(inputs))
        self.input_rows = next((len(tensor) for tensor in tensors if tensor.ndim), 1)
        known = [batch for tensor in tensors if (batch := self._by_storage.get(tensor.untyped_storage()))]
        if torch.is_grad_enabled():
            batches = known or self._candidates()
            self._guessed = not known and (self._guessed or not self._calls)
            if not self._calls or self._calls[-1][1] != batches:
                self._calls.append((torch.autograd._get_sequence_nr(), batches))
        else:
            batches = known or list(filter(None, [self.current]))
            if batches and len(self._unused) > 1:  # it was read for evaluation
                self._unused.pop(batches[-1].key[0], None)
        self.in_forward = batches[-1] if batches else None

    def of_loss(self, loss: Tensor) -> MicroBatch | None:
        """Return the batch that a loss was computed from, or None if it came from no prepared loader."""
        batches = [batch for _, given in self._calls for batch in given]
        if _differ(batches):  # some may only have been looked at
            batches = self._in_graph(loss)
        if _differ(batches := batches or self._candidates()):
            sizes = " and ".join(dict.fromkeys(f"{batch.samples} of {batch.batch_samples}" for batch in batches))
            raise ShardwiseError(
                f"accelerator.backward got a loss from several batches, of which this rank has {sizes} samples, so no "
                "one weight fits it. Call backward for each batch's loss by itself, or use batch sizes that the ranks "
                "divide, with drop_last=True."
            )
        batch = next((batch for batch in reversed(batches) if batch.key[0] == batches[0].key[0]), None)
        source = batch or self._trained_on
        if source and (recent := self._recent.get(source.key[0])):
            batch = self._among(recent, batch)
        self._trained_on, self._calls, self._unused, self._guessed = batch, [], {}, False
        return batch

    def _in_graph(self, loss: Tensor) -> list[MicroBatch]:
        starts = [start for start, _ in self._calls]
        numbers = (node._sequence_nr() for node in nodes_of(loss) if node.next_functions)
        used = {bisect_right(starts, number) - 1 for number in numbers} - {-1}
        return [batch for call in sorted(used) for batch in self._calls[call][1]]

    def _among(self, recent: deque[MicroBatch], guess: MicroBatch | None) -> MicroBatch | None:
        """Tell by their sizes which batch the model was given, as a script may read ahead and convert what it reads."""
        is_cut = any(not (batch.is_first and batch.is_last) for batch in recent)
        if not is_cut and (not self._guessed or ranks() == 1 or len({batch.batch_samples for batch in recent}) == 1):
            return guess
        fits = from_each_rank([len(batch.indices) == self.input_rows for batch in recent])
        fitting = [batch for batch, *fit in zip(recent, *fits, strict=True) if all(fit)]
        if is_cut or len({batch.batch_samples for batch in fitting}) > 1:
            raise ShardwiseError(
                "The script reads ahead in a prepared loader, or skips batches, so it is unclear which batch a loss "
                "belongs to. Leave the micro-batch size out, and use drop_last=True."
            )
        return fitting[-1] if fitting else guess

    def _candidates(self) -> list[MicroBatch]:
        if self._unused:
            return list(self._unused.values())
        return list(filter(None, [self.training or self._left_early]))


def _differ(batches: list[MicroBatch]) -> bool:
    return len({(batch.share, batch.is_last) for batch in batches}) > 1


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Yield the dense tensors in nested lists, tuples, mappings and dataclasses."""
    if isinstance(value, Tensor):
        if value.layout == torch.strided and torch._C._has_storage(value):
            yield value
    elif isinstance(value, Mapping):
        yield from tensors_in(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)
    elif is_dataclass(value):
        yield from tensors_in(getattr(value, "__dict__", None))
