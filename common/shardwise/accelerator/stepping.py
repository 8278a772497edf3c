"""The training step, and the optimizers and schedulers that `prepare` returns for it."""

import logging
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from math import isclose
from operator import itemgetter
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler
from accelerate.state import GradientState
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardwise.accelerator.loading.sorting import Sorting
from shardwise.accelerator.tracking import BatchTracker
from shardwise.accelerator.weighting import LossWeights, Reduction
from shardwise.backends.base import Backend, parameters_of
from shardwise.distributed import traffic
from shardwise.distributed.batching import MicroBatch
from shardwise.distributed.collectives import from_each_rank, ranks
from shardwise.errors import ShardwiseError
from shardwise.utils.clock import PhaseClock

_MOST_VALUES_COMPARED = 4096

logger = logging.getLogger(__name__)


class Stepper:
    """Runs backward passes and optimizer steps as on one process, however a batch is cut up."""

    def __init__(
        self,
        backend: Backend,
        tracker: BatchTracker,
        state: GradientState,
        clock: PhaseClock,
        sorting: Sorting | None,
        clip_norm: float | None,
    ) -> None:
        self.backend, self.tracker, self.state = backend, tracker, state
        self._clock, self._sorting, self._clip_norm = clock, sorting, clip_norm
        self.weights = LossWeights(lambda: backend.accelerator.metric_weight())
        self.loss_share = torch.zeros(())
        """This rank's part of the latest step's loss: summed over the ranks, it is that loss."""
        self.local_buffers: set[str] = set()
        """The names of those that may differ between ranks."""
        self.defers_reduction = False
        self.after_step: list[Callable[[Optimizer], None]] = []
        self._latest_loss = self.loss_share
        self._closed_by: list[MicroBatch | None] = [None]  # the batch of the last backward pass, if it ended a step
        self._stepped_on: MicroBatch | None = None
        self._is_mid_batch = self._is_accumulating = self._in_backward = False
        self.steps = 0
        self.has_gradients = False
        """Whether a backward pass has come since the latest step."""
        self._watched: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        hook = partial(_before_any_step, weakref.ref(self))
        weakref.finalize(self, register_optimizer_step_pre_hook(hook).remove)

    @property
    def ends_batch(self) -> bool:
        return (batch := self.tracker.training) is None or batch.is_last

    @property
    def ends_step(self) -> bool:
        return self.state.sync_gradients and self.ends_batch

    def backward(self, loss: Tensor, count: Tensor | float | None, reduction: Reduction, **kwargs: Any) -> None:
        """Add the gradient of this rank's part of a batch's loss."""
        batch, batches = self.tracker.of_loss(loss), self.state.num_steps
        is_cut = batch is not None and not (batch.is_first and batch.is_last)
        if is_cut and batch is self._stepped_on:
            raise ShardwiseError(
                "The script takes a backward pass after an optimizer step on the same batch, as a GAN does. Earlier "
                "micro-batches would have seen the old weights, so leave the micro-batch size out."
            )
        weighing: AbstractContextManager[Any] = nullcontext((1.0, 1.0))
        if batch and batch.unit:
            weighing = nullcontext((batch.unit.share, batch.share))
        elif is_cut or ranks() > 1:
            weighing = self.weights.weigh(loss, batch, count, reduction, self.tracker.input_rows)
        with weighing as (factor, value_factor):
            self._note_loss(loss, value_factor, batch)
            self._in_backward = True
            try:
                if self._sorting and self._sorting.takes_gradients:
                    self._backward_for_sorter(self._sorting, loss * factor, batch, **kwargs)
                else:  # every backend averages over the ranks, and the shares are meant to be summed
                    synchronise = self.ends_step and not self.defers_reduction
                    self.backend.backward(loss * (factor * ranks() / batches), synchronise, **kwargs)
            finally:
                self._in_backward = False
        self.has_gradients = True
        self._is_mid_batch, self._is_accumulating = not self.ends_batch, not self.state.sync_gradients

    def replayed(self, loss: Tensor) -> None:
        """Note the backward pass of a whole step that a CUDA graph has run."""
        self._note_loss(loss, 1.0, self.tracker.of_loss(loss))
        self.has_gradients, self._is_mid_batch, self._is_accumulating = True, False, False

    def _note_loss(self, loss: Tensor, factor: Tensor | float, batch: MicroBatch | None) -> None:
        value = loss.detach().float().sum() * (factor / self.state.num_steps)
        # A mean over no targets is NaN, and counts for nothing.
        self._latest_loss = value.where(factor > 0, 0) if isinstance(factor, Tensor) else value
        is_new_step = bool(self._closed_by) and (batch is None or self._closed_by[0] is not batch)
        self.loss_share = self._latest_loss if is_new_step else self.loss_share + self._latest_loss
        self._closed_by = [batch] if self.ends_step else []

    def _backward_for_sorter(self, sorting: Sorting, loss: Tensor, batch: MicroBatch | None, **kwargs: Any) -> None:
        if not (batch and (unit := batch.unit)):
            raise ShardwiseError("With CD-GraB, call backward only while reading the prepared training loader.")
        self.backend.backward(loss, False, **kwargs)
        if unit.closes_unit:
            sorting.sorter.collect(unit.step, unit.turn, self.backend.current_loss_scale())

    def step(self, optimizer: Optimizer, step: Callable[[Any], Any], closure: Callable[[], Any] | None) -> Any:
        """Clip and take an optimizer's step. `step` is its own, and takes a closure."""
        if closure and self.backend.shards_state(optimizer):  # such an optimizer calls it once, first
            with torch.enable_grad():
                closure()
            closure = None
        self.backend.complete_gradients()
        with self._clock.during("optimizer"):
            if self._clip_norm:
                self.backend.clip_in_step(optimizer, self._clip_norm)
            result = self.backend.step(optimizer, partial(step, closure and partial(self._whole_loss, closure)))
            self.stepped(optimizer)
        return result

    def stepped(self, optimizer: Optimizer) -> None:
        """Do what follows an optimizer's step."""
        self._stepped_on, self._is_mid_batch = self.tracker.training, False
        self.steps, self.has_gradients = self.steps + 1, False
        if ranks() > 1 and self.steps.bit_count() == 1 and not self.backend.is_pipeline:
            self._check_ranks_agree()
        for action in self.after_step:
            action(optimizer)

    def _whole_loss(self, closure: Callable[[], Any]) -> Any:
        """Give a line search the whole batch's loss, so that all ranks take the same step."""
        loss = closure()
        if ranks() == 1:
            return loss
        traffic.all_reduce(total := self._latest_loss * self.state.num_steps)
        return total

    def zero_grad(self, owner: Optimizer | nn.Module, set_to_none: bool = True) -> None:
        """Clear gradients, but never those of a batch whose last micro-batch is still to come."""
        if self._is_mid_batch and self.tracker.training:
            return
        if self._is_accumulating and self.state.sync_gradients and isinstance(owner, Optimizer):
            _warn_of_lost_batches()
        self.backend.zero_grad(owner, set_to_none)

    def _check_ranks_agree(self) -> None:
        """Compare a sample of what every rank keeps whole. It runs after steps 1, 2, 4, 8 and so on."""
        tensors = self.backend.replicated_parameters() | self.backend.buffers()
        own = {name: _checksum(tensor) for name, tensor in tensors.items() if name not in self.local_buffers}
        groups = [group for optimizer in self.backend.optimizers for group in optimizer.param_groups]
        own["the learning rate"] = sum(float(group.get("lr") or 0) for group in groups)
        first, *others = from_each_rank(own)
        for name, value in first.items():
            if value == value and any(not isclose(value, other[name], rel_tol=1e-5) for other in others):
                raise ShardwiseError(
                    f"The ranks no longer agree on {name}: the script or the model changes it from one rank's part of "
                    "a batch. Compute it from accelerator.gather's result. To let buffers differ between ranks, as "
                    "unsynchronised normalisation needs, give Accelerator(sync_batchnorm=False)."
                )

    def watch_unprepared(self, optimizer: Optimizer) -> None:
        """Refuse the step of an optimizer that was not prepared, where it would not be that of one process."""
        if optimizer in self.backend.group_names or (ranks() == 1 and self.ends_batch):
            return
        parameters = parameters_of(optimizer)
        if not self.ends_step and any(parameter in self.backend.names for parameter in parameters):
            _refuse_unprepared(optimizer, "in the middle of a batch or of an accumulation")
        if optimizer not in self._watched and not self.backend.is_pipeline:
            self._watched.add(optimizer)
            for parameter in parameters:
                if parameter not in self.backend.names and parameter.requires_grad and type(parameter) is nn.Parameter:
                    parameter.register_hook(partial(self._refuse_own_gradient, type(optimizer).__name__))

    def _refuse_own_gradient(self, optimizer: str, _: Tensor) -> None:
        if self._in_backward:
            _refuse_unprepared(optimizer, "on parameters of no prepared model")


@cache
def _warn_of_lost_batches() -> None:
    logger.warning(
        "optimizer.zero_grad() comes before the last backward pass of an accumulation, so as under stock Accelerate "
        "the earlier batches are lost. Call it after optimizer.step()."
    )


def _before_any_step(stepper: Callable[[], Stepper | None], optimizer: Optimizer, *_: Any) -> None:
    if (own := stepper()) and own.backend.accelerator.is_latest and not own.backend.is_updating:
        own.watch_unprepared(optimizer)


def _refuse_unprepared(optimizer: Optimizer | str, how: str) -> None:
    name = optimizer if isinstance(optimizer, str) else type(optimizer).__name__
    raise ShardwiseError(
        f"An optimizer that was not prepared ({name}) steps {how}, so it would see only a part of the gradient. "
        "Pass it and its model to accelerator.prepare, and step what that returns."
    )


def _checksum(tensor: Tensor) -> float:
    sample = tensor.detach().flatten()[:: tensor.numel() // _MOST_VALUES_COMPARED + 1]
    return float(sample.double().abs().sum() if not sample.is_complex() else sample.abs().sum())


class PreparedOptimizer(AcceleratedOptimizer):
    """Steps when an accumulation and a batch are both complete."""

    def __init__(self, optimizer: Optimizer, stepper: Stepper, scaler: Any, finish: Callable[[], None]) -> None:
        super().__init__(optimizer, device_placement=False, scaler=scaler)
        self._stepper, self._finish_preparing = stepper, finish

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if closure and not (self._stepper.ends_batch and getattr(self._stepper.tracker.training, "is_first", True)):
            raise ShardwiseError("optimizer.step(closure) needs the whole batch. Leave the micro-batch size out.")
        if not self._stepper.ends_step:
            return None
        self._finish_preparing()
        # Accelerate's searches the import path twice in every step.
        step = super().step if self.scaler else lambda closure: self.optimizer.step(*filter(None, [closure]))
        return self._stepper.step(self.optimizer, step, closure)

    @property
    def step_was_skipped(self) -> bool:
        return self._is_overflow or self._stepper.backend.step_was_skipped()

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        if self.gradient_state.sync_gradients:
            self._stepper.zero_grad(self.optimizer, set_to_none is not False)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._finish_preparing()
        super().add_param_group(param_group)
        self._stepper.backend.add_optimizer(self.optimizer)

    def state_dict(self) -> dict[str, Any]:
        self._require_whole("state_dict")
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._require_whole("load_state_dict")
        super().load_state_dict(state_dict)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._require_whole("state_dict")
        return itemgetter(0), ((self.optimizer,),)

    def _require_whole(self, call: str) -> None:
        self._finish_preparing()
        if (backend := self._stepper.backend).shards_state(self.optimizer):
            raise ShardwiseError(
                f"Under {backend.name} a rank holds only its own part of the optimizer's state, so optimizer.{call}() "
                "would lose the rest. Use accelerator.save_state and accelerator.load_state."
            )


class PreparedScheduler(AcceleratedScheduler):
    """Steps as on one process. Accelerate's steps once for each rank, and waits after an fp16 overflow."""

    def __init__(self, scheduler: Any, optimizers: Any, stepper: Stepper, step_with_optimizer: bool) -> None:
        super().__init__(scheduler, optimizers, step_with_optimizer)
        self._stepper = stepper

    def step(self, *args: Any, **kwargs: Any) -> None:
        scheduler = self.scheduler
        if not self._stepper.ends_batch:
            return
        if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            _require_same_metric(float(args[0] if args else kwargs["metrics"]))
        if not self.step_with_optimizer:
            scheduler.step(*args, **kwargs)
        elif not self.gradient_state.sync_gradients:
            if self.gradient_state.adjust_scheduler:
                scheduler._step_count += 1
        elif not hasattr(scheduler, "total_steps") or scheduler._step_count <= scheduler.total_steps:
            scheduler.step(*args, **kwargs)


def _require_same_metric(metric: float) -> None:
    first, *others = from_each_rank(metric)
    if first == first and any(not isclose(first, other, rel_tol=1e-6) for other in others):
        raise ShardwiseError(
            "ReduceLROnPlateau got another metric on each rank, so the ranks would change their rates apart. "
            "Give it a mean of what accelerator.gather_for_metrics returns."
        )
