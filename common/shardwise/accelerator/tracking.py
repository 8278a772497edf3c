"""Works out which loader's batch a forward pass, a loss or a metric belongs to."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import is_dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from shardwise.distributed.batching import MicroBatch
from shardwise.errors import ShardwiseError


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
        self.on_yield: Callable[[MicroBatch], None] = lambda _: None
        self.on_leave: Callable[[], None] = lambda: None
        self._by_storage: WeakKeyDictionary[torch.UntypedStorage, MicroBatch] = WeakKeyDictionary()
        self._open: dict[int, MicroBatch] = {}  # by loader, the latest last
        self._left_early: MicroBatch | None = None
        self._unused: dict[int, MicroBatch] = {}
        self._in_loss: list[MicroBatch] = []
        self._trained_on: MicroBatch | None = None

    def yielded(self, micro_batch: MicroBatch, data: Any) -> None:
        """Note what a loader is about to yield."""
        loader = micro_batch.key[0]
        self.gave_dummies = micro_batch.has_dummies or (self.gave_dummies and loader in self._open)
        self._open.pop(loader, None)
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
            self._in_loss = [batch for batch in self._in_loss if batch.key[0] != loader]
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
            self._in_loss = [*{id(batch): batch for batch in (*self._in_loss, *batches)}.values()]
        else:
            batches = known or list(filter(None, [self.current]))
            if batches and len(self._unused) > 1:  # it was read for evaluation
                self._unused.pop(batches[-1].key[0], None)
        self.in_forward = batches[-1] if batches else None

    def of_loss(self) -> MicroBatch | None:
        """Return the batch that a loss was computed from, or None if it came from no prepared loader."""
        # Of one loader, earlier batches were only looked at, unless the script has kept their graphs.
        batches = [*{batch.key[0]: batch for batch in self._in_loss or self._candidates()}.values()]
        if len({(batch.share, batch.is_last) for batch in batches}) > 1:
            sizes = " and ".join(f"{batch.samples} of {batch.batch_samples}" for batch in batches)
            raise ShardwiseError(
                f"accelerator.backward got a loss from batches of several loaders, of which this rank has {sizes} "
                "samples, so no one weight fits it. Call backward for each loader's loss by itself, or use batch sizes "
                "that the ranks divide, with drop_last=True."
            )
        self._trained_on, self._in_loss, self._unused = batches[0] if batches else None, [], {}
        return self._trained_on

    def _candidates(self) -> list[MicroBatch]:
        if self._unused:
            return list(self._unused.values())
        return list(filter(None, [self.training or self._left_early]))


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
