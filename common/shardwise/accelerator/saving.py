"""`save_state`, `load_state` and `save_model`, which give and take the same files on every backend."""

import re
import shutil
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import accelerate
import torch.distributed as dist
from torch import nn

from shardwise.accelerator.ema import averages_of
from shardwise.checkpoints.accelerate_states import is_accelerate_state, read_accelerate_state
from shardwise.checkpoints.store import Checkpoint, CheckpointStore, find_damage
from shardwise.checkpoints.tensors import TensorReader, TensorWriter
from shardwise.checkpoints.training_state import TrainingState
from shardwise.checkpoints.weights import gather_weights, owner_of, read_gradients, write_gradients
from shardwise.distributed import collectives
from shardwise.distributed.collectives import on_main_rank, rank, ranks
from shardwise.errors import ShardwiseError
from shardwise.utils.files import expand_home

STATE_FOLDER = "shardwise_state"
"""The folder inside the script's, which may hold the script's own files too."""

# Seconds that rank 0 waits for another rank: before it refuses, before it acts alone, and once it has done so.
_BEFORE_REFUSING, _BEFORE_ACTING_ALONE, _BEFORE_ACTING_ALONE_AGAIN = 30.0, 3.0, 0.2
_joint_calls: Counter[str] = Counter()
_called_alone: set[str] = set()


def save_state(self: Any, output_dir: str | Path | None = None, safe_serialization: bool = True, **kwargs: Any) -> Path:
    """Save all that training needs to go on, for any backend and any number of ranks. Return the folder."""
    self.finish_preparing()
    backend, project = self.backend, self.project_configuration
    if kwargs.keys() - {"exclude_frozen_parameters"}:  # which only saves space
        raise ShardwiseError(f"save_state writes Shardwise's own format, which has no use for {', '.join(kwargs)}.")
    _check_position(self)
    is_whole = not (backend.shards_parameters or any(map(backend.shards_state, backend.optimizers)))
    can_be_alone = is_whole and not (self.stepper.has_gradients or _sums_gradients_itself(self))
    is_joint = _is_joint_call(self, "save_state", can_be_alone)
    if project.automatic_checkpoint_naming:
        output_dir = _automatic_folder(self) / f"checkpoint_{project.iteration}"
    folder = expand_home(output_dir, "save_state's output_dir")
    if is_joint or not rank():
        with nullcontext() if is_joint else collectives.alone():
            folder = on_main_rank(lambda: _make_folder(folder, must_be_new=project.automatic_checkpoint_naming))
            _save(self, folder)
            if project.automatic_checkpoint_naming and project.total_limit is not None:
                on_main_rank(lambda: _remove_oldest(folder, project.total_limit))
    project.iteration += 1
    return folder


def _save(accelerator: Any, folder: Path) -> None:
    backend, store = accelerator.backend, CheckpointStore(folder / STATE_FOLDER)
    taken = _run_save_hooks(accelerator, folder)
    state = _training_state(accelerator)

    def is_stored(name: str) -> bool:  # a hook that takes a model spares its frozen weights, as for LoRA
        return owner_of(name) not in taken or backend.parameters[name].requires_grad

    def write(writer: TensorWriter) -> dict[str, Any]:
        manifest = state.write(writer, is_stored, only_finite=False)
        if accelerator.stepper.has_gradients:
            write_gradients(backend, writer)
        return manifest | {"accumulation_step": accelerator.step, "saved_by_hooks": taken}

    earlier = on_main_rank(lambda: _numbered(store.folder, "save"))
    store.save(f"save_{max(earlier, default=0) + 1}", write)
    on_main_rank(lambda: list(map(store.remove, earlier.values())))


def _run_save_hooks(accelerator: Any, folder: Path) -> list[str]:
    """Run the script's hooks, and return the prefixes of the models whose weights rank 0's took from the list."""
    hooks, models = accelerator._save_model_state_pre_hook.values(), accelerator._models
    given = [_state_dict(accelerator, model) for model in models] if hooks else []
    weights = list(given)
    for hook in hooks:
        hook(list(models), weights, str(folder))
    left = set(map(id, weights))
    return on_main_rank(
        lambda: [p for p, w in zip(accelerator.backend.modules, given, strict=False) if id(w) not in left]
    )


def load_state(
    self: Any, input_dir: str | Path | None = None, load_kwargs: dict[str, Any] | None = None, **kwargs: Any
) -> None:
    """Load what `save_state` saved into what has been prepared and registered. All ranks call this."""
    self.finish_preparing()
    if unknown := [name for name in kwargs if name not in ("map_location", "strict")]:
        raise ShardwiseError(f"load_state reads Shardwise's own format, which has no use for {', '.join(unknown)}.")
    _is_joint_call(self, "load_state", can_be_alone=False)
    folder, saved, next_iteration = on_main_rank(lambda: _find_state(self, input_dir))
    manifest, tensors = _open_state(self, folder, saved)
    stored_objects = sum(name.startswith("shardwise.registered") for name in manifest["states"])
    if stored_objects != len(self._custom_objects):
        raise ShardwiseError(
            f"{folder} holds {stored_objects} object(s) from register_for_checkpointing, "
            f"and {len(self._custom_objects)} are registered."
        )
    if self._optimizers and len(manifest.get("averages", ())) > len(averages_of(self)):
        raise ShardwiseError(f"{folder} holds an EMA. Make the script's before load_state, or it would start afresh.")
    has_gradients = bool(self._optimizers) and any(key.startswith("gradient/") for key in tensors.index)
    if has_gradients and (not _can_hold_gradients(self)):
        raise ShardwiseError(
            f"{folder} was saved in the middle of an accumulation, where ZeRO, compression and CD-GraB cannot go on. "
            "Load it on one process, or with ddp.yaml or fsdp.yaml."
        )

    models, by_hooks = list(self._models), manifest["saved_by_hooks"]
    for hook in self._load_model_state_pre_hook.values():
        hook(models, str(folder))
    left = {prefix for prefix, model in self.backend.modules.items() if any(model is other for other in models)}

    def is_read(name: str) -> bool:
        owner = owner_of(name)
        if owner == "extra:":
            return name in self.backend.parameters
        return owner in left or (
            owner in by_hooks and owner in self.backend.modules and f"model/{name}" in tensors.index
        )

    state = _training_state(self)
    for name in [name for name in state.objects if name.startswith("shardwise.loader")]:
        if name not in manifest["states"]:  # prepared only after the save, as one for testing often is
            del state.objects[name]
    state.read(manifest, tensors, folder, is_read, is_extended=False)
    if _can_hold_gradients(self):
        read_gradients(self.backend, tensors)
    self.step, self.stepper.has_gradients = manifest["accumulation_step"], has_gradients
    self.project_configuration.iteration = max(self.project_configuration.iteration, next_iteration)


def _find_state(accelerator: Any, given: str | Path | None) -> tuple[Path, Path | None, int]:
    """Return the script's folder, the latest save in it, and the next free number of automatic naming."""
    is_automatic = accelerator.project_configuration.automatic_checkpoint_naming
    numbered = _numbered(_automatic_folder(accelerator), "checkpoint") if is_automatic else {}
    numbered = {number: path for number, path in numbered.items() if _holds_state(path)}
    if given is None and not is_automatic:
        raise ShardwiseError("load_state needs a folder, unless automatic_checkpoint_naming is on.")
    if given is None and not numbered:
        raise ShardwiseError(f"{_automatic_folder(accelerator)} holds no state to load.")
    folder = numbered[max(numbered)] if given is None else expand_home(given, "load_state's input_dir")
    if not _holds_state(folder):
        raise ShardwiseError(
            f"{folder} {'holds nothing that save_state wrote' if folder.exists() else 'does not exist'}."
        )
    saves = _numbered(folder / STATE_FOLDER, "save")
    return folder, saves[max(saves)] if saves else None, max(numbered, default=-1) + 1


def _open_state(accelerator: Any, folder: Path, saved: Path | None) -> tuple[dict[str, Any], TensorReader]:
    if saved is None:
        return read_accelerate_state(folder, accelerator.backend)
    if damage := find_damage(saved):
        raise ShardwiseError(f"{saved} is damaged: {damage}.")
    checkpoint = Checkpoint.open(saved)
    return checkpoint.manifest, checkpoint.tensors


def save_model(
    self: Any,
    model: nn.Module,
    save_directory: str | Path,
    max_shard_size: int | str = "10GB",
    safe_serialization: bool = True,
) -> None:
    """Write a model's whole weights, in Accelerate's files."""
    if Path(save_directory).is_file():
        raise ShardwiseError(f"save_model needs a folder, and {save_directory} is a file.")
    is_joint = _is_joint_call(self, "save_model", can_be_alone=not self.backend.is_pipeline)
    if not is_joint and rank():
        return
    # Alone, rank 0 reads a sharded model through its proxies.
    weights = _state_dict(self, model) if is_joint else self.unwrap_model(model).state_dict()
    if not rank() or (self.project_configuration.save_on_each_node and self.is_local_main_process):
        gathered: Any = SimpleNamespace(get_state_dict=lambda _: weights, save=self.save)
        accelerate.Accelerator.save_model(gathered, model, save_directory, max_shard_size, safe_serialization)
    if is_joint:
        collectives.barrier()


def _state_dict(accelerator: Any, model: nn.Module) -> dict[str, Any]:
    return gather_weights(accelerator.backend) if accelerator.backend.is_pipeline else accelerator.get_state_dict(model)


def _is_joint_call(accelerator: Any, call: str, can_be_alone: bool) -> bool:
    """Return whether all ranks make this call, or rank 0 does the work alone, as under `if is_main_process:`.

    No collective could tell, as the others would never join it. So the first of them to come says so in the process
    group's store, unless rank 0 has stopped waiting.
    """
    if ranks() == 1:
        return True
    store: Any = dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
    key = f"shardwise/{call}/{_joint_calls[call]}/{accelerator.stepper.steps}"
    if not rank():
        patience = _BEFORE_ACTING_ALONE_AGAIN if call in _called_alone else _BEFORE_ACTING_ALONE
        deadline = time.monotonic() + (patience if can_be_alone else _BEFORE_REFUSING)
        while not store.check([key]) and time.monotonic() < deadline:
            time.sleep(0.002)
    if store.compare_set(key, "", "joint" if rank() else "alone") == b"joint":
        _joint_calls[call] += 1
        _called_alone.discard(call)
        return True
    if not can_be_alone:
        store.delete_key(key)
        raise ShardwiseError(
            f"Under {accelerator.backend.name}, every rank must call {call} here, and only the main one has, for "
            f"{_BEFORE_REFUSING:.0f} seconds. Take the call out of `if accelerator.is_main_process:`. If the others "
            "are only slow, put accelerator.wait_for_everyone() before it."
        )
    _called_alone.add(call)
    return False


def _sums_gradients_itself(accelerator: Any) -> bool:
    """Return whether compression or CD-GraB is on, which keep a state of their own on each rank."""
    return accelerator.options.compression != "none" or accelerator.options.sorter == "CD-GraB"


def _can_hold_gradients(accelerator: Any) -> bool:
    return not (accelerator.backend.scales_loss_itself or _sums_gradients_itself(accelerator))


def _check_position(accelerator: Any) -> None:
    stepper = accelerator.stepper
    if stepper.has_gradients and not (stepper.ends_batch and _can_hold_gradients(accelerator)):
        raise ShardwiseError(
            "save_state was called before the optimizer's step, and would lose the gradient so far: it cannot be saved "
            "between micro-batches, nor under ZeRO, compression or CD-GraB. Call it after optimizer.step(), under "
            "`if accelerator.sync_gradients:`."
        )


class _Registered:
    """Stores an object's state dict as one value, since its keys need not be strings."""

    def __init__(self, owner: Any, is_prepared: bool) -> None:
        self._owner, self._is_prepared = owner, is_prepared

    def state_dict(self) -> dict[str, Any]:
        return {} if self._is_prepared else {"state": self._owner.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not self._is_prepared and "state" in state:
            self._owner.load_state_dict(state["state"])


def _training_state(accelerator: Any) -> TrainingState:
    prepared = set(map(id, (*accelerator._models, *accelerator._optimizers, *accelerator.optimizers)))
    objects: dict[str, Any] = {f"shardwise.loader{n}": loader for n, loader in enumerate(accelerator.loaders)}
    for number, owner in enumerate(accelerator._custom_objects):
        objects[f"shardwise.registered{number}"] = _Registered(owner, id(owner) in prepared)
    return TrainingState(accelerator, objects, averages_of(accelerator))


def _automatic_folder(accelerator: Any) -> Path:
    return expand_home(accelerator.project_dir, "With automatic_checkpoint_naming, project_dir") / "checkpoints"


def _numbered(folder: Path, stem: str) -> dict[int, Path]:
    matches = ((re.fullmatch(rf"{stem}_(\d+)", path.name), path) for path in folder.glob(f"{stem}_*"))
    return {int(match[1]): path for match, path in matches if match and path.is_dir()}


def _holds_state(folder: Path) -> bool:
    return bool(_numbered(folder / STATE_FOLDER, "save")) or is_accelerate_state(folder)


def _make_folder(folder: Path, must_be_new: bool) -> Path:
    if must_be_new and _holds_state(folder):
        raise ShardwiseError(f"{folder} exists. Go on from it with load_state(), or give another project_dir.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ShardwiseError(f"Could not save a state in {folder}: {error}.") from error
    return folder


def _remove_oldest(newest: Path, limit: int) -> None:
    others = [path for _, path in sorted(_numbered(newest.parent, "checkpoint").items()) if path != newest]
    for path in others[: max(0, len(others) + 1 - limit)]:
        shutil.rmtree(path)
