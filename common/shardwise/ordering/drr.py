"""D-RR, and all that it shares with CD-GraB: dealing units to ranks, and averaging their gradients."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import Sampler

from shardwise.distributed.collectives import from_each_rank, rank, ranks
from shardwise.errors import ShardwiseError
from shardwise.ordering.gradients import GradientSlices, RunningStatistics
from shardwise.ordering.units import Orders, Unit, Units
from shardwise.utils.clock import PhaseClock

# Attributes that FSDP2, ZeRO-3 and ZeRO-1/2 give to parameters.
_MARKS_OF_SHARDING = ("device_mesh", "ds_id", "_hp_mapping")


@dataclass(frozen=True)
class Step:
    """One global batch, as this rank sees it."""

    epoch: int
    number: int
    by_worker: list[list[Unit]]
    by_rank: list[list[Unit]]

    @cached_property
    def batch(self) -> list[int]:
        return [sample for units in self.by_worker for unit in units for sample in unit]

    @cached_property
    def turns(self) -> list[Unit]:
        """This rank's units, and an empty one for each that the busiest rank has more."""
        own = self.by_rank[rank()]
        return own + [[]] * (max(map(len, self.by_rank)) - len(own))


@torch.compiler.disable
def _keep_gradients_local(wrapper: DistributedDataParallel | None = None) -> None:
    """Turn off DDP's all-reduce, as no_sync() does. By default, in the wrapper whose forward pass is under way."""
    if wrapper := wrapper or DistributedDataParallel._active_ddp_module:
        wrapper.require_backward_grad_sync = False


class DRR(Sampler[list[int]]):
    """Distributed random reshuffling: each worker keeps its own units, and shuffles them anew every epoch.

    It is a DataLoader's `batch_sampler`, and yields the units of this rank's workers. After each one's backward pass
    call `step`, which takes the place of DDP's all-reduce. Each pass over it carries on from the last call of `step`.

    Args:
        samples: The data set's length, to deal its samples out at random; or indices, to deal them out in that order.
        batch_size: Samples in one optimizer step, over all workers.
        model: The model, bare or in DistributedDataParallel. It can be given later, to `attach`.
        workers: The algorithm's n. The result depends on it, and not on the number of ranks, which is its default.
        unit: What is ordered: a worker's part of a batch, or single examples, for which call `step_examples`.
        seed: The same on every rank.
        weight: How many terms the mean loss of these samples has, such as their tokens. By default their number.
        clock: Is charged the time of the phases "sorter" and "communication".
    """

    def __init__(
        self,
        samples: int | Sequence[int],
        batch_size: int,
        model: nn.Module | None = None,
        *,
        workers: int | None = None,
        unit: Literal["batch", "example"] = "batch",
        seed: int = 0,
        weight: Callable[[Sequence[int]], int] = len,
        clock: PhaseClock | None = None,
    ) -> None:
        if unit not in ("batch", "example"):
            raise ShardwiseError(f"A sorter's unit is 'batch' or 'example', not {unit!r}.")
        if isinstance(samples, int):
            samples = np.random.default_rng(seed).permutation(samples).tolist()
        self.workers, self.unit = ranks() if workers is None else workers, unit
        self.units = Units(samples, batch_size, self.workers, single_examples=unit == "example")
        self.clock = clock or PhaseClock(torch.device("cpu"))
        self._settings = {"samples": len(samples), "batch_size": batch_size, "workers": self.workers, "unit": unit}
        self._seed, self.weight = seed, weight
        self._workers_by_rank = [own.tolist() for own in np.array_split(range(self.workers), ranks())]
        self._shuffled: tuple[int, Orders] | None = None
        self._epoch = self._steps_done = self._turns_done = 0
        if model is not None:
            self.attach(model)

    def attach(self, model: nn.Module) -> None:
        """Take over the reduction of this model's gradients. It must be on its device."""
        model = getattr(model, "_orig_mod", model)  # inside torch.compile's wrapper
        if isinstance(model, DistributedDataParallel):
            _keep_gradients_local(model)
            model = getattr(model.module, "_orig_mod", model.module)
        elif ranks() > 1:  # it may be wrapped yet
            model.register_forward_pre_hook(lambda *_: _keep_gradients_local())
        if any(hasattr(p, mark) for p in model.parameters() for mark in _MARKS_OF_SHARDING):
            raise ShardwiseError("The sorter needs each worker's own gradient, which FSDP and ZeRO reduce at once.")
        for name, layer in model.named_modules():
            if isinstance(layer, nn.SyncBatchNorm) or (isinstance(layer, _BatchNorm) and self.unit == "example"):
                raise ShardwiseError(
                    f"The sorter needs each {self.unit}'s own gradient, and {name}, a {type(layer).__name__}, "
                    "mixes it with the others."
                )
        self._module, self._slices, self._statistics = model, GradientSlices(model), RunningStatistics(model)

    # The order

    def orders(self, epoch: int) -> Orders:
        """Return, for each worker, the numbers of its units in the order of an epoch, counted from 0."""
        if self._shuffled is None or self._shuffled[0] != epoch:
            generator = np.random.default_rng([self._seed, epoch + 1])
            self._shuffled = epoch, [generator.permutation(count).tolist() for count in self.units.counts]
        return self._shuffled[1]

    def plan(self, epoch: int, number: int) -> Step:
        """Return the units of an epoch's batch `number`."""
        by_worker = self.units.of_step(self.orders(epoch), number)
        by_rank = [[unit for worker in own for unit in by_worker[worker]] for own in self._workers_by_rank]
        return Step(epoch, number, by_worker, by_rank)

    def __iter__(self) -> Iterator[list[int]]:
        for step in [self.plan(self._epoch, number) for number in range(self._steps_done, self.units.steps)]:
            passes = [list(chain.from_iterable(step.turns))] if self.unit == "example" else step.turns
            # A rank without a unit runs a dummy batch, which counts for nothing, so that it too calls `step`.
            # It has two samples, which is the fewest that BatchNorm takes.
            yield from (samples or step.batch[:2] for samples in passes)

    def __len__(self) -> int:
        if self.unit == "example":
            return self.units.steps
        last = self.units.steps - 1
        return last * len(self._workers_by_rank[0]) + len(self.plan(self._epoch, last).turns)

    # The gradients

    def step(self, loss_scale: float = 1.0) -> bool:
        """Take the gradient of the latest unit's mean loss out of the model.

        Returns True after a batch's last unit. The model then has the whole batch's gradient, to clip and to step with.
        """
        if self.unit == "example":
            raise ShardwiseError("With single examples as units, call step_examples in place of backward and step.")
        if not self._turns_done:
            self._current = self.plan(self._epoch, self._steps_done)
        self.collect(self._current, self._turns_done, loss_scale)
        self._turns_done = (self._turns_done + 1) % len(self._current.turns)
        return not self._turns_done

    def step_examples(self, loss_of: Callable[..., Tensor], *batch: Tensor) -> Tensor:
        """Differentiate `loss_of(model, *batch)` for each example through torch.func, and return their losses.

        The model then has the whole batch's gradient, to clip and to step with.
        """
        if self.unit != "example":
            raise ShardwiseError("step_examples needs a sampler made with unit='example'.")

        def loss_of_one(parameters: dict[str, Tensor], *example: Tensor) -> Tensor:
            def model(*inputs: Any, **options: Any) -> Any:
                return torch.func.functional_call(self._module, parameters, inputs, options)

            return loss_of(model, *(tensor[None] for tensor in example))

        parameters = {name: parameter.detach() for name, parameter in self._slices.parameters.items()}
        differentiate = partial(torch.func.grad_and_value(loss_of_one), parameters)
        gradients, losses = torch.func.vmap(differentiate, randomness="different")(*batch)
        with self.clock.during("sorter"):
            step = self.plan(self._epoch, self._steps_done)
            own = step.by_rank[rank()]
            rows = self._slices.new_rows(len(own))
            weights = rows.new_tensor(list(map(self.weight, own)))[:, None]
            self._slices.fill(rows, [gradient[: len(own)] for gradient in gradients.values()], weights)
            self._close(step, rows, loss_scale=1.0)
        return losses[: len(own)]

    def collect(self, step: Step, turn: int, loss_scale: float) -> None:
        """Do what `step` does, for a loader that keeps its own position."""
        with self.clock.during("sorter"):
            turns, parameters = step.turns, self._slices.parameters.values()
            if turn == 0:
                self._rows = self._slices.new_rows(len(step.by_rank[rank()]))
            weight = self.weight(turns[turn])
            if turns[turn]:  # rows hold sums over examples, so that a short unit counts for what it holds
                self._slices.fill(self._rows[turn], [p.grad for p in parameters], weight / loss_scale)
            for parameter in parameters:
                parameter.grad = None
            self._statistics.end_unit(weight / max(1, self.weight(step.batch)))
            if turn == len(turns) - 1:
                self._close(step, self._rows, loss_scale)

    def _close(self, step: Step, rows: Tensor, loss_scale: float) -> None:
        with self.clock.during("communication"):
            slices = self._slices.scatter(rows, list(map(len, step.by_rank)))
            self._slices.add_up(slices, loss_scale / max(1, self.weight(step.batch)))
            self._slices.gather()
            self._statistics.end_step()
        remaining = iter(slices)
        self._observe(step, [list(islice(remaining, len(units))) for units in step.by_worker])
        finished_epoch, self._steps_done = divmod(step.number + 1, self.units.steps)
        self._epoch = step.epoch + finished_epoch

    def _observe(self, step: Step, gradients: list[list[Tensor]]) -> None:
        """Receive this rank's slice of each worker's gradients. D-RR ignores them."""

    # The state

    def state_dict(self) -> dict[str, Any]:
        """Return the whole state, between two batches. Every rank must call this; it loads on any number of ranks."""
        return {key: value for part in from_each_rank(self.local_state_dict()) for key, value in part.items()}

    def local_state_dict(self) -> dict[str, Any]:
        """Return this rank's part of the state. The union of the ranks' dicts is the whole."""
        if self._turns_done:
            raise ShardwiseError("Save the sorter between batches: after a call of step that returned True.")
        return {"settings": self._settings, "epoch": self._epoch, "steps_done": self._steps_done}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["settings"] != self._settings:
            raise ShardwiseError(f"The sorter was saved with {state['settings']}, and now has {self._settings}.")
        self._epoch, self._steps_done, self._turns_done = state["epoch"], state["steps_done"], 0
