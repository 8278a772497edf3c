"""An exponential moving average of the weights, sharded as the weights are."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardwise.checkpoints.tensors import TensorReader, TensorWriter
from shardwise.checkpoints.weights import shards_to_write
from shardwise.errors import ShardwiseError


class EMA:
    """Averages the trained parameters after each optimizer step. Checkpoints and `save_state` include it.

    The first step copies the weights, and each later one keeps `decay` of the average. Buffers are not averaged.

    Args:
        accelerator: The `Accelerator` whose prepared optimizers train the parameters.
        decay: From 0 to below 1.
        warmup: After n updates keep at most (1 + n) / (10 + n), so that the untrained weights are soon forgotten.
    """

    def __init__(self, accelerator: Any, decay: float, warmup: bool = True) -> None:
        if not 0 <= decay < 1:
            raise ShardwiseError(f"An EMA's decay must be from 0 to below 1, not {decay}.")
        self.decay, self.warmup = decay, warmup
        self._accelerator, self._backend = accelerator, accelerator.backend
        self._averages: dict[str, Tensor] = {}
        self._updates: Counter[int] = Counter()  # by the optimizer's number
        self._displaced: dict[str, Tensor] | None = None  # the trained weights, while the model has the average
        self._scale = self._backend.current_loss_scale()
        accelerator.stepper.after_step.append(self._update)

    @torch.no_grad()
    def _update(self, optimizer: Optimizer) -> None:
        if self._displaced is not None:
            raise ShardwiseError("An optimizer stepped inside ema.applied(), where the model has the averaged weights.")
        if self._was_skipped(optimizer):
            return
        backend = self._backend
        number = backend.optimizers.index(optimizer)
        done = self._updates[number]
        self._updates[number] += 1
        names = {name for group in backend.group_names[optimizer] for name in group}
        averages, weights = [], []
        with backend.updating():
            for name, weight in self._weights():
                if name in names and name in self._averages:
                    averages.append(self._averages[name])
                    weights.append(weight.to(averages[-1].dtype))
                elif name in names and backend.parameters[name].requires_grad:
                    self._averages[name] = _wide_copy(weight)
            if averages:
                decay = min(self.decay, (1 + done) / (10 + done)) if self.warmup else self.decay
                torch._foreach_lerp_(averages, weights, 1 - decay)

    def _was_skipped(self, optimizer: Optimizer) -> bool:
        # A fused optimizer skips an overflowing step inside its kernel, which only the falling scale shows.
        before, self._scale = self._scale, self._backend.current_loss_scale()
        prepared = self._accelerator.prepare_optimizer(optimizer)
        return self._scale < before or prepared.step_was_skipped

    def _weights(self) -> Iterator[tuple[str, Tensor]]:
        return ((shard.name, shard.view(shard.tensor)) for shard in self._backend.shards())

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Give the models the averaged weights, and their own back afterwards. All ranks enter this."""
        if self._displaced is not None:
            yield
            return
        self._displaced = self._exchange(self._averages)
        try:
            yield
        except BaseException:
            if not self._backend.keeps_own_gradients:  # sharded: the other ranks may never come to help restore them
                raise
            self._restore()
            raise
        self._restore()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Give the models their own weights for a while, even inside `applied`."""
        if was_applied := self._displaced is not None:
            self._restore()
        yield
        if was_applied:
            self._displaced = self._exchange(self._averages)

    def _restore(self) -> None:
        self._exchange(self._displaced or {}, keep=False)
        self._displaced = None

    @torch.no_grad()
    def _exchange(self, values: dict[str, Tensor], keep: bool = True) -> dict[str, Tensor]:
        """Put values into this rank's shards and, with `keep`, return what they held."""
        held: dict[Any, Any] = {}
        with self._backend.updating():
            for name, weight in self._weights():
                if name in values:
                    held |= {name: weight.clone()} if keep else {}
                    weight.copy_(values[name])
            self._backend.refresh_weights()
        return held

    def write(self, writer: TensorWriter, prefix: str) -> dict[str, Any]:
        """Write this rank's part of the average into a checkpoint, and return the rest for the manifest."""
        backend = self._backend
        for shard in shards_to_write(backend, (shard for shard in backend.shards() if shard.name in self._averages)):
            writer.add(f"{prefix}/{shard.name}", self._averages[shard.name], backend.shapes[shard.name], shard.start)
        return {"updates": [self._updates[number] for number in range(len(backend.optimizers))]}

    @torch.no_grad()
    def read(self, tensors: TensorReader, prefix: str, stored: dict[str, Any]) -> None:
        """Load this rank's part of the average from a checkpoint."""
        self._averages, self._updates = {}, Counter(dict(enumerate(stored["updates"])))
        self._scale = self._backend.current_loss_scale()
        with self._backend.updating():
            for shard in self._backend.shards():
                if (key := f"{prefix}/{shard.name}") in tensors.index:
                    self._averages[shard.name] = _wide_copy(shard.view(shard.tensor))
                    tensors.fill(self._averages[shard.name], key, shard.start)


def averages_of(accelerator: Any) -> list[EMA]:
    """Return an Accelerator's moving averages, in the order in which they were made."""
    owners = (getattr(action, "__self__", None) for action in accelerator.stepper.after_step)
    return [owner for owner in owners if isinstance(owner, EMA)]


def _wide_copy(weight: Tensor) -> Tensor:
    return weight.detach().to(torch.promote_types(weight.dtype, torch.float32), copy=True)
