"""Everything that training needs in order to carry on, gathered into a checkpoint and restored from one."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Protocol

from accelerate.utils import set_seed
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from shardwise.backends.base import Backend
from shardwise.checkpoints.optimizer_state import (
    check_optimizer,
    group_options,
    read_group_options,
    read_optimizer_state,
    write_optimizer,
)
from shardwise.checkpoints.registered import Stateful, StoredState, encode, write_states
from shardwise.checkpoints.store import Checkpoint
from shardwise.checkpoints.tensors import TensorReader, TensorWriter
from shardwise.checkpoints.weights import Selection, check_weights, everything, read_weights, write_weights
from shardwise.errors import ShardwiseError
from shardwise.utils.seeding import derive_seed, random_state, set_random_state

# A run may change its compression as it changes its backend, and older checkpoints lack the other two.
_OPTIONAL = {"shardwise.compression", "shardwise.streams", "shardwise.extra_state"}


class Average(Protocol):
    """A moving average of the weights, which is stored in shards as they are."""

    def write(self, writer: TensorWriter, prefix: str) -> dict[str, Any]: ...

    def read(self, tensors: TensorReader, prefix: str, stored: dict[str, Any]) -> None: ...

    def suspended(self) -> AbstractContextManager[None]: ...


class RankGenerators:
    """The state of each rank's global random generators."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator
        self._key = f"rank{accelerator.process_index}of{accelerator.num_processes}"

    def reseed(self, step: int) -> None:
        set_seed(derive_seed("stream", self._accelerator.seed or 0, step, self._key) % 2**32)

    def state_dict(self) -> dict[str, Any]:
        return {self._key: random_state(self._accelerator.device)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._key in state:  # on another number of ranks, the generators stay as they are
            set_random_state(state[self._key], self._accelerator.device)


class ExtraState:
    """What modules add to their state dicts through `get_extra_state`."""

    def __init__(self, backend: Backend) -> None:
        self.modules = {
            prefix + name: module
            for prefix, model in backend.modules.items()
            for name, module in model.named_modules()
            if type(module).get_extra_state is not nn.Module.get_extra_state
        }

    def state_dict(self) -> dict[str, Any]:
        return {name: module.get_extra_state() for name, module in self.modules.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in self.modules.keys() & state.keys():
            self.modules[name].set_extra_state(state[name])


class TrainingState:
    """The weights, optimizers, schedulers, random generators and registered objects of an Accelerator."""

    def __init__(self, accelerator: Any, registered: Mapping[str, Stateful], averages: Sequence[Average] = ()) -> None:
        accelerator.finish_preparing()
        self._backend: Backend = accelerator.backend
        self._averages = {average_prefix(number): average for number, average in enumerate(averages)}
        self._schedulers = {f"shardwise.scheduler{n}": scheduler for n, scheduler in enumerate(accelerator.schedulers)}
        self.random = RankGenerators(accelerator)
        self.objects: dict[str, Stateful] = {**registered, **self._schedulers, "shardwise.random": self.random}
        self.objects |= {"shardwise.compression": self._backend.reducer, "shardwise.streams": accelerator.streams}
        if accelerator.sorting:
            self.objects["shardwise.sorter"] = accelerator.sorting
        if (extra := ExtraState(self._backend)).modules:
            self.objects["shardwise.extra_state"] = extra

    def check_can_be_saved(self) -> None:
        """Refuse now the options of an optimizer or a scheduler that the first checkpoint could not hold."""
        states = [(o, list(map(group_options, o.param_groups))) for o in self._backend.optimizers]
        for owner, state in [*states, *((s, s.state_dict()) for s in self._schedulers.values())]:
            try:
                encode(state, lambda _: "")
            except ShardwiseError as error:
                raise ShardwiseError(f"{type(owner).__name__} cannot be saved. {error}") from error

    def write(self, writer: TensorWriter, weights: Selection = everything, only_finite: bool = True) -> dict[str, Any]:
        """Write this rank's tensors, and return the rest of the state for the manifest. All ranks call this."""
        backend = self._backend
        with ExitStack() as stack:
            for average in self._averages.values():
                stack.enter_context(average.suspended())
            write_weights(backend, writer, weights, only_finite)
        written: list[Any] = [write_optimizer(backend, optimizer, writer) for optimizer in backend.optimizers]
        first, *more = written or [None]
        averages = {prefix: average.write(writer, prefix) for prefix, average in self._averages.items()}
        return {
            "aliases": backend.aliases,
            "optimizer": first,
            "loss_scale": backend.loss_scale() if first else None,
            "states": write_states(self.objects, writer),
        } | {key: value for key, value in (("more_optimizers", more), ("averages", averages)) if value}

    def restore(self, checkpoint: Checkpoint, run_was_extended: bool) -> None:
        """Load a checkpoint, after checking that it holds just what is here. All ranks call this."""
        manifest = checkpoint.manifest
        here = {*self.objects, *self._averages, *_numbered(self._backend.optimizers)}
        there = {*manifest["states"], *manifest.get("averages", ()), *_numbered(_optimizers_of(manifest))}
        check_weights(self._backend, checkpoint.tensors, checkpoint.path)
        if unmatched := sorted((here ^ there) - _OPTIONAL):
            raise ShardwiseError(f"Only one of this run and {checkpoint.path} has the state {', '.join(unmatched)}.")
        self.read(manifest, checkpoint.tensors, checkpoint.path, everything, run_was_extended)

    def read(
        self, manifest: dict[str, Any], tensors: TensorReader, source: object, weights: Selection, is_extended: bool
    ) -> None:
        """Load what is here from a checkpoint that may hold more. Nothing is changed if it does not fit."""
        backend, stored_optimizers = self._backend, _optimizers_of(manifest)
        check_weights(backend, tensors, source, weights)
        here = {*self.objects, *self._averages, *_numbered(backend.optimizers)}
        there = {*manifest["states"], *manifest.get("averages", ()), *_numbered(stored_optimizers)}
        if missing := sorted(here - there - _OPTIONAL):
            raise ShardwiseError(f"{source} was saved without {', '.join(missing)}.")
        optimizers = list(zip(backend.optimizers, stored_optimizers, strict=False))
        for optimizer, stored in optimizers:
            check_optimizer(backend, optimizer, stored, source)

        # A stored schedule ends with the shorter run, so the new one is wound forward in its place.
        replayed = {n: s for n, s in self._schedulers.items() if is_extended and type(s) is not ReduceLROnPlateau}
        read_weights(backend, tensors, weights)
        for optimizer, stored in optimizers:
            read_optimizer_state(backend, optimizer, stored, tensors)
            if not any(getattr(s.optimizer, "optimizer", s.optimizer) is optimizer for s in replayed.values()):
                read_group_options(optimizer, stored, tensors)
        if manifest["loss_scale"] and optimizers:
            backend.set_loss_scale(**manifest["loss_scale"])
        for prefix, average in self._averages.items():
            average.read(tensors, prefix, manifest["averages"][prefix])
        for name, owner in self.objects.items():
            state = StoredState(manifest["states"].get(name, {}), tensors)
            if name in replayed:
                with warnings.catch_warnings(action="ignore"):  # that the optimizer has not stepped yet
                    for _ in range(state["last_epoch"]):
                        replayed[name].step()
            else:
                owner.load_state_dict(dict(state) if name in self._schedulers else state)


def average_prefix(number: int) -> str:
    """Return what the keys of a moving average's tensors start with."""
    return f"ema{number or ''}"


def _optimizers_of(manifest: dict[str, Any]) -> list[dict[str, Any]]:
    return [manifest["optimizer"], *manifest.get("more_optimizers", [])] if manifest["optimizer"] else []


def _numbered(optimizers: Sequence[object]) -> list[str]:
    return [f"optimizer{number or ''}" for number in range(len(optimizers))]
