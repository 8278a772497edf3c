"""Records a script's optimizer steps inside a rank of `shardwise check`."""

import pickle
import random
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import cache, partial
from math import prod
from numbers import Real
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from shardwise.accelerator.accelerator import Accelerator
from shardwise.accelerator.tracking import tensors_in
from shardwise.backends.base import Backend, parameters_of
from shardwise.distributed.batching import MicroBatch
from shardwise.distributed.collectives import barrier
from shardwise.experiments.hooks import after, before
from shardwise.experiments.recording import Clues, Step, Values

_VALUES_OF_A_PARAMETER = 512
_NUDGE = 1e-5  # a hundred times float32's rounding, so that it tips a ReLU over wherever rounding is likely to
_HALF_PRECISIONS = {torch.bfloat16: "bf16", torch.float16: "fp16"}
_SELECTING = ("IndexBackward0", "MaskedSelectBackward0")


class Observer:
    """Watches the script's Accelerators, notes each step, and ends the process after the last."""

    def __init__(
        self,
        steps: int,
        nudges: bool,
        note: Callable[..., None],
        on_prepare: Callable[[], None],
        end: Callable[[int], NoReturn],
    ) -> None:
        self._steps, self._nudges, self._note, self._on_prepare, self._end = steps, nudges, note, on_prepare, end
        self._counts: Counter[Optimizer] = Counter()
        self._batches: dict[int, Counter[Any]] = defaultdict(Counter)  # by loader
        self._clues, self._generators = Clues(), _generator_states()
        self._initial: Values = {}
        self._options: dict[str, set[float]] = {}
        self._autocast: torch.dtype | None = None
        self._is_stepping = False
        self._unprepared: Optimizer | None = None  # the one that is stepping
        self._latest: Accelerator | None = None
        register_optimizer_step_pre_hook(self._before_unprepared)
        register_optimizer_step_post_hook(self._after_unprepared)

    def attach(self, accelerator: Accelerator) -> None:
        """Start watching a new Accelerator."""
        self._latest, stepper, backend = accelerator, accelerator.stepper, accelerator.backend
        before(accelerator, "prepare", lambda *_, **__: self._on_prepare())
        after(accelerator.tracker, "yielded", partial(self._saw_batch, backend))
        before(accelerator.tracker, "saw_inputs", partial(self._saw_forward, accelerator))
        before(stepper, "backward", lambda loss, *_, **__: self._saw_loss(accelerator, loss))
        before(stepper, "step", lambda optimizer, *_: self._before_step(accelerator, optimizer))
        if backend.is_pipeline:
            before(backend, "train_batch", lambda *_: self._before_step(accelerator, backend.optimizers[0]))
        stepper.after_step.append(partial(self._after_step, accelerator))

    # Between steps

    def _saw_batch(self, backend: Backend, batch: MicroBatch, data: Any) -> None:
        self._generators = _generator_states()
        if not batch.samples or backend.is_pipeline:  # which reads its batches out of sight
            return
        sums = self._batches[batch.key[0]]
        sums["samples"] += batch.samples
        sums["order"] += sum(zlib.crc32(str(index).encode()) for index in batch.indices)
        for place, tensor in enumerate(tensors_in(data)):
            if tensor.shape[:1] == (batch.samples,):  # by shape, because each rank may pad to its own length
                sums["rows", place, *tensor.shape[1:]] += batch.samples
                sums["values", place, *tensor.shape[1:]] += float(  # type: ignore[assignment]
                    tensor.detach().cpu().add(0.0).abs().double().nansum()
                )

    def _saw_forward(self, accelerator: Accelerator, inputs: Any) -> None:
        if torch.is_autocast_enabled(device := accelerator.device.type):
            self._autocast = torch.get_autocast_dtype(device)
        if self._nudges:
            self._nudges, generator = False, np.random.default_rng(0)
            for parameter in accelerator.backend.parameters.values():
                if not nn.parameter.is_lazy(parameter) and parameter.is_floating_point():
                    factors = torch.as_tensor(generator.uniform(1 - _NUDGE, 1 + _NUDGE, parameter.shape))
                    parameter.data.mul_(factors.to(parameter))

    def _saw_loss(self, accelerator: Accelerator, loss: Tensor) -> None:
        clues, batch = self._clues, accelerator.tracker.in_forward
        if batch:
            clues.rows = len(batch.indices)
            clues.draws |= {name for name, state in _generator_states().items() if state != self._generators[name]}
        if not accelerator.syncs_batchnorm or (batch and not (batch.is_first and batch.is_last)):
            modules = (module for model in accelerator.backend.modules.values() for module in model.modules())
            clues.local_batchnorm = any("BatchNorm" in type(module).__name__ and module.training for module in modules)
        waiting: list[Any] = [loss.grad_fn] if loss.grad_fn else []
        seen = set(waiting)
        while waiting:
            node = waiting.pop()
            shapes = [tuple(output.shape) for output in node._input_metadata if not output.is_nested_tensor]
            clues.squares.update(shape[0] for shape in shapes if len(shape) > 1 and shape[0] == shape[1])
            clues.divides_by_count |= node.name() in _SELECTING or (node.name() == "DivBackward0" and shapes == [()])
            children = {child for child, _ in node.next_functions if child is not None} - seen
            seen |= children
            waiting += children

    # Steps

    def _before_unprepared(self, optimizer: Optimizer, *_: Any) -> None:
        if self._latest and not self._is_stepping:
            backend = self._latest.backend
            if not backend.is_updating and any(parameter in backend.names for parameter in parameters_of(optimizer)):
                self._before_step(self._latest, optimizer)
                self._unprepared = optimizer

    def _after_unprepared(self, optimizer: Optimizer, *_: Any) -> None:
        if self._latest and self._unprepared is optimizer:
            self._after_step(self._latest, optimizer)

    def _before_step(self, accelerator: Accelerator, optimizer: Optimizer) -> None:
        if self._counts[optimizer] == self._steps:  # another optimizer steps less often
            self._finish()
        self._is_stepping, self._options = True, _numeric_options(optimizer)
        self._initial = {} if self._counts[optimizer] else _sample_weights(accelerator.backend)

    def _after_step(self, accelerator: Accelerator, optimizer: Optimizer) -> None:
        backend, batch = accelerator.backend, accelerator.tracker.training
        self._counts[optimizer] += 1
        step = Step(
            max(self._counts.values()),
            float(accelerator.loss_share),
            _sample_weights(backend),
            self._initial,
            _sample_gradients(backend) if backend.name == "single" else {},
            self._options,
            self._batches[batch.key[0] if batch else 0],
            self._clues,
            accelerator.device.type,
            self._precision(accelerator),
        )
        self._note("step", step)
        self._batches.clear()
        self._clues, self._is_stepping, self._unprepared = Clues(), False, None
        if all(self._counts[known] == self._steps for known in {*backend.optimizers, *self._counts}):
            self._finish()

    def _precision(self, accelerator: Accelerator) -> str:
        if accelerator.mixed_precision != "no":
            return accelerator.mixed_precision
        dtypes = {self._autocast, *(parameter.dtype for parameter in accelerator.backend.parameters.values())}
        return next((name for dtype, name in _HALF_PRECISIONS.items() if dtype in dtypes), "float32")

    def _finish(self) -> NoReturn:
        self._note("complete")
        barrier()
        self._end(0)


def _generator_states() -> dict[str, Any]:
    return {
        "torch": torch.get_rng_state().numpy().tobytes(),
        "NumPy": pickle.dumps(np.random.get_state()),
        "random": random.getstate(),
    }


def _numeric_options(optimizer: Optimizer) -> dict[str, set[float]]:
    options: dict[str, set[float]] = {}
    for group in optimizer.param_groups:
        for key, value in group.items():
            named = {f"{key}[{i}]": item for i, item in enumerate(value)} if isinstance(value, tuple) else {key: value}
            for name, item in named.items():
                if (isinstance(item, Real) and not isinstance(item, bool)) or (key == "lr" and torch.is_tensor(item)):
                    options.setdefault(name, set()).add(float(item))
    return options


@cache
def _positions(size: int) -> np.ndarray:
    """Return the elements that are compared of a parameter of this size."""
    return np.sort(np.random.default_rng(0).choice(size, min(size, _VALUES_OF_A_PARAMETER), replace=False))


def _sample(part: Tensor, start: int, shape: tuple[int, ...]) -> np.ndarray:
    """Return the compared elements of a tensor, given its elements from `start` on."""
    places = _positions(prod(shape)) - start
    held = (places >= 0) & (places < part.numel())
    picked = part.detach().to_dense().reshape(-1)[torch.as_tensor(places[held], device=part.device)].cpu()
    values = np.full(len(places), np.nan, np.float32)
    values[held] = (picked.real + picked.imag if picked.is_complex() else picked).float().numpy()
    return values


def _sample_weights(backend: Backend) -> Values:
    with backend.updating(), torch.no_grad():
        return {
            shard.name: _sample(shard.view(shard.tensor), shard.start, backend.shapes[shard.name])
            for shard in backend.shards()
            if not nn.parameter.is_lazy(shard.tensor)
        }


def _sample_gradients(backend: Backend) -> Values:
    gradients = {name: parameter.grad for name, parameter in backend.parameters.items()}
    return {name: _sample(grad, 0, backend.shapes[name]) for name, grad in gradients.items() if grad is not None}
