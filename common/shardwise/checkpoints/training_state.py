"""Everything that training needs in order to carry on, gathered into a checkpoint and restored from one."""

import warnings
from collections.abc import Mapping
from typing import Any

from accelerate.utils import set_seed
from torch.optim.lr_scheduler import ReduceLROnPlateau

from shardwise.accelerator.accelerator import Accelerator
from shardwise.checkpoints.optimizer_state import (
    check_optimizer,
    read_group_options,
    read_optimizer_state,
    write_optimizer,
)
from shardwise.checkpoints.registered import Stateful, StoredState, write_states
from shardwise.checkpoints.store import Checkpoint
from shardwise.checkpoints.tensors import TensorWriter
from shardwise.checkpoints.weights import check_weights, read_weights, write_weights
from shardwise.errors import ShardwiseError
from shardwise.utils.seeding import derive_seed, random_state, set_random_state

# A run may change its compression as it changes its backend, so a checkpoint need not have this state.
_COMPRESSION = "shardwise.compression"


class RandomStreams:
    """Each rank's random generators. They differ between ranks, or all would draw the same dropout masks."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self._key = f"rank{accelerator.process_index}of{accelerator.num_processes}"

    def reseed(self, step: int) -> None:
        set_seed(derive_seed("stream", self._accelerator.seed or 0, step, self._key) % 2**32)

    def state_dict(self) -> dict[str, Any]:
        return {self._key: random_state(self._accelerator.device)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._key in state:  # on another number of ranks, the streams stay as `reseed` left them
            set_random_state(state[self._key], self._accelerator.device)


class TrainingState:
    """The weights, optimizer, schedulers, random generators and registered objects of a run."""

    def __init__(self, accelerator: Accelerator, registered: Mapping[str, Stateful]) -> None:
        self._backend = accelerator.backend
        self._schedulers = {f"shardwise.scheduler{n}": scheduler for n, scheduler in enumerate(accelerator.schedulers)}
        self.random = RandomStreams(accelerator)
        self._objects: dict[str, Stateful] = {**registered, **self._schedulers, "shardwise.random": self.random}
        self._objects[_COMPRESSION] = self._backend.reducer
        if accelerator.sorting:
            self._objects["shardwise.sorter"] = accelerator.sorting

    def write(self, writer: TensorWriter) -> dict[str, Any]:
        """Write this rank's tensors, and return the rest of the state for the manifest."""
        write_weights(self._backend, writer)
        return {
            "aliases": self._backend.aliases,
            "optimizer": write_optimizer(self._backend, writer),
            "loss_scale": self._backend.loss_scale(),
            "states": write_states(self._objects, writer),
        }

    def restore(self, checkpoint: Checkpoint, run_was_extended: bool) -> None:
        """Load a checkpoint, after checking that it fits the model, the optimizer and the registered objects."""
        manifest, tensors = checkpoint.manifest, checkpoint.tensors
        check_weights(self._backend, tensors, checkpoint.path)
        check_optimizer(self._backend, manifest["optimizer"], checkpoint.path)
        if unmatched := sorted((manifest["states"].keys() ^ self._objects.keys()) - {_COMPRESSION}):
            raise ShardwiseError(f"Only one of this run and {checkpoint.path} has the state {', '.join(unmatched)}.")

        read_weights(self._backend, tensors)
        read_optimizer_state(self._backend, manifest["optimizer"], tensors)
        if manifest["loss_scale"]:
            self._backend.set_loss_scale(**manifest["loss_scale"])
        # A stored schedule ends with the shorter run, so the new one is wound forward in its place.
        replayed = {n: s for n, s in self._schedulers.items() if run_was_extended and type(s) is not ReduceLROnPlateau}
        if not replayed:
            read_group_options(self._backend, manifest["optimizer"], tensors)
        for name, owner in self._objects.items():
            state = StoredState(manifest["states"].get(name, {}), tensors)
            if name in replayed:
                with warnings.catch_warnings(action="ignore"):  # that the optimizer has not stepped yet
                    for _ in range(state["last_epoch"]):
                        replayed[name].step()
            else:
                owner.load_state_dict(dict(state) if name in self._schedulers else state)
