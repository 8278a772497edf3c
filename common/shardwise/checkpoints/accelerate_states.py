"""Reads the folders of Accelerate's own `save_state`, which the first release wrote, as if they were checkpoints.

Each rank reads the whole state. Pickles may hold only tensors and plain values.
"""

import io
import pickle
from collections import defaultdict
from collections.abc import Iterator
from itertools import count
from math import ceil, prod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils.other import TORCH_SAFE_GLOBALS
from safetensors.torch import load_file
from torch import Tensor
from torch.optim import Optimizer

from shardwise.backends.base import Backend
from shardwise.checkpoints.optimizer_state import group_options, optimizer_prefix
from shardwise.checkpoints.registered import encode
from shardwise.checkpoints.tensors import Entry, TensorReader
from shardwise.distributed.collectives import rank, ranks
from shardwise.errors import ShardwiseError

_DEEPSPEED_CLASSES = (
    "deepspeed.runtime.zero.config.ZeroStageEnum",
    "deepspeed.utils.tensor_fragment.fragment_address",
    "deepspeed.runtime.fp16.loss_scaler.LossScaler",
    "deepspeed.runtime.fp16.loss_scaler.DynamicLossScaler",
)
_NUMPY_SCALARS = (np.float64().__reduce__()[0], np.dtypes.Float64DType, np.dtypes.Float32DType, np.dtypes.Int64DType)


def is_accelerate_state(folder: Path) -> bool:
    """Return whether Accelerate's own `save_state` has written into a folder."""
    return (folder / "random_states_0.pkl").exists()


def read_accelerate_state(folder: Path, backend: Backend) -> tuple[dict[str, Any], TensorReader]:
    """Return the manifest and the tensors that a checkpoint of the same state would have."""
    try:
        return _convert(folder, backend)
    except Exception as error:  # a damaged pickle can raise anything
        cause = "it is damaged, or holds more than tensors and plain values" if "pickl" in repr(error) else repr(error)
        raise ShardwiseError(f"{folder} is in Accelerate's format, and cannot be read: {cause}.") from error


def _convert(folder: Path, backend: Backend) -> tuple[dict[str, Any], TensorReader]:
    tensors, loss_scale = _InMemory(folder), None
    if is_zero := (folder / "pytorch_model").is_dir():
        weights, zero_optimizer, loss_scale = _read_zero(folder / "pytorch_model")
    elif (folder / "scaler.pt").exists() and (scaler := _load(folder / "scaler.pt")):
        loss_scale = {"scale": scaler["scale"], "good_steps": scaler["_growth_tracker"]}
    for number, prefix in enumerate(backend.modules):
        for name, weight in (weights if is_zero and not number else _read_model(folder, number)).items():
            if isinstance(weight, Tensor):  # of tied parameters, any one name may have been kept
                tensors.add(weight, f"model/{backend.aliases.get(prefix + name, prefix + name)}")
    first, *more = [
        _convert_optimizer(backend, optimizer, zero_optimizer if is_zero else _read_optimizer(folder, n), tensors)
        for n, optimizer in enumerate(backend.optimizers)
    ] or [None]  # type: ignore[list-item]

    states = {}
    for number in range(len(list(folder.glob("scheduler*.bin")))):
        states[f"shardwise.scheduler{number}"] = _load(folder / f"scheduler{_suffix(number)}.bin")
    for number in range(len(list(folder.glob("custom_checkpoint_*.pkl")))):
        states[f"shardwise.registered{number}"] = {"state": _load(folder / f"custom_checkpoint_{number}.pkl")}
    own = folder / f"random_states_{rank()}.pkl"
    saved = _load(own if own.exists() else folder / "random_states_0.pkl")
    generators = {
        "python": saved["random_state"],
        "numpy": saved["numpy_random_seed"],
        "cpu": saved["torch_manual_seed"],
    }
    if (device := backend.accelerator.device).type != "cpu" and (
        gpus := saved.get(f"torch_{device.type}_manual_seed")
    ) is not None:
        generators[device.type] = gpus if isinstance(gpus, Tensor) else gpus[(device.index or 0) % len(gpus)]
    states["shardwise.random"] = {f"rank{rank()}of{ranks()}": generators}
    return {
        "optimizer": first,
        "more_optimizers": more,
        "loss_scale": loss_scale,
        "states": {name: {k: encode(v, tensors.add) for k, v in state.items()} for name, state in states.items()},
        "accumulation_step": saved.get("step", 0),
        "saved_by_hooks": [],
    }, tensors


def _convert_optimizer(
    backend: Backend, optimizer: Optimizer, stored: dict[str, Any], tensors: "_InMemory"
) -> dict[str, Any]:
    """Convert an optimizer's state dict, which knows its parameters by number or by name."""
    groups = []
    names: dict[Any, Any] = {}
    for number, (own, group) in enumerate(zip(backend.group_names[optimizer], optimizer.param_groups, strict=True)):
        # ZeRO leaves frozen groups out.
        saved = next((g for g in stored["param_groups"] if set(g["params"]) & set(own)), None)
        if saved is None and any(isinstance(key, int) for g in stored["param_groups"] for key in g["params"]):
            saved = stored["param_groups"][number]
            names |= dict(zip(saved["params"], own, strict=True))
        groups.append({"parameters": own, "options": encode(group_options(saved or group), tensors.add)})
    other: dict[str, dict[str, Any]] = defaultdict(dict)
    counters: dict[str, dict[str, float]] = defaultdict(dict)
    for key, state in stored.get("state", {}).items():
        name = names.get(key, key)
        for kind, value in state.items():
            if isinstance(value, Tensor) and value.shape == backend.shapes[name] and kind != "step":
                tensors.add(value, f"{optimizer_prefix(backend, optimizer)}/{name}/{kind}")
            elif isinstance(value, Tensor) and not value.ndim:
                counters[name][kind] = value.item()
            elif value is not None:
                other[name][kind] = encode(value, tensors.add)
    return {"class": type(optimizer).__name__, "groups": groups, "counters": counters, "other": other}


def _suffix(number: int) -> str:
    return f"_{number}" if number else ""


def _read_model(folder: Path, number: int) -> dict[str, Any]:
    suffix = _suffix(number)
    if (path := folder / f"pytorch_model_fsdp_{number}").is_dir():
        return _read_distributed(path)["model"]
    if (path := folder / f"model{suffix}.safetensors").exists():
        return load_file(path)
    paths = (folder / f"pytorch_model{suffix}.bin", folder / f"pytorch_model_fsdp{suffix}.bin")
    return next((_load(path) for path in paths if path.exists()), {})  # none, if a hook took the model


def _read_optimizer(folder: Path, number: int) -> dict[str, Any]:
    if not (path := folder / f"optimizer_{number}").is_dir():
        return _load(folder / f"optimizer{_suffix(number)}.bin")
    stored = _read_distributed(path)["optimizer"]
    return stored | {"param_groups": [group for _, group in sorted(stored["param_groups"].items())]}


def _read_distributed(folder: Path) -> dict[str, Any]:
    """Read FSDP's torch.distributed.checkpoint folder, whose own reader unpickles without restriction."""
    with (folder / ".metadata").open("rb") as file:
        metadata = _RecordUnpickler(file).load()
    values: dict[str, Any] = {}
    for index, place in metadata.storage_data.items():
        with (folder / place.relative_path).open("rb") as file:
            file.seek(place.offset)
            piece = _load(io.BytesIO(file.read(place.length)))
        if size := getattr(metadata.state_dict_metadata[index.fqn], "size", None):
            if index.fqn not in values:
                values[index.fqn] = piece.new_empty(size)
            values[index.fqn][tuple(slice(at, at + n) for at, n in zip(index.offset, piece.shape, strict=True))] = piece
        else:
            values[index.fqn] = piece
    nested: dict[str, Any] = {}
    for key, value in values.items():
        *parents, last = metadata.planner_data[key]
        level = nested
        for parent in parents:
            level = level.setdefault(parent, {})
        level[last] = value
    return nested


def _read_zero(folder: Path) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any] | None]:
    """Join DeepSpeed's partitions. Return the weights, the optimizer's state dict and the loss scale."""
    models, shards = (
        [_load(path) for path in sorted(folder.glob(pattern), key=lambda path: (len(path.name), path.name))]
        for pattern in ("*mp_rank_00_model_states.pt", "*mp_rank_00_optim_states.pt")
    )
    model, shards = models[0], [shard["optimizer_state_dict"] for shard in shards]
    shapes = {name: shape for group in model["param_shapes"] for name, shape in group.items()}
    runs: dict[tuple[str, str | None], list[Any]] = defaultdict(list)
    for shard in shards:
        for name, master, state, start, length in _zero_runs(shard, shapes, len(shards)):
            for kind, value in {None: master, **state}.items():
                runs[name, kind].append(value[start : start + length] if getattr(value, "ndim", 0) else value)

    weights, states = dict(model["module"]), defaultdict[str, dict[str, Any]](dict)
    for name, shape in (model["frozen_param_shapes"] or {}).items():
        weights[name] = _join([part["frozen_param_fragments"][name] for part in models], shape)
    for (name, kind), parts in runs.items():
        if kind is None:
            weights[name] = _join(parts, shapes[name])
        else:
            states[name][kind] = _join(parts, shapes[name]) if getattr(parts[0], "ndim", 0) else parts[0]
    weights |= {alias: weights[name] for alias, name in model["shared_params"].items()}
    options = _inner_optimizer(shards[0])["param_groups"]
    groups = [group | {"params": list(names)} for group, names in zip(options, model["param_shapes"], strict=True)]
    loss_scale = None
    if (scaler := shards[0]["loss_scaler"]).dynamic:
        good_steps = (scaler.cur_iter - scaler.last_overflow_iter - 1) % scaler.scale_window
        loss_scale = {"scale": scaler.cur_scale, "good_steps": good_steps}
    return weights, {"state": states, "param_groups": groups}, loss_scale


def _inner_optimizer(shard: dict[str, Any]) -> dict[str, Any]:
    return shard.get("base_optimizer_state") or shard["optimizer_state_dict"]


def _zero_runs(shard: dict[str, Any], shapes: dict[str, Any], parts: int) -> Iterator[tuple[Any, ...]]:
    """Yield each parameter's name, the flat master and state that hold a rank's part of it, and its place there."""
    states = _inner_optimizer(shard)["state"]
    if "fp32_flat_groups" not in shard:
        for number, places in enumerate(shard["param_slice_mappings"]):
            master = shard["single_partition_of_fp32_groups"][number]
            yield from ((name, master, states.get(number, {}), at.start, at.numel) for name, at in places.items())
        return
    masters, number, start = shard["fp32_flat_groups"], 0, 0
    for name, shape in shapes.items():
        if start == len(masters[number]):
            number, start = number + 1, 0
        yield name, masters[number], states.get(number, {}), start, (length := ceil(prod(shape) / parts))
        start += length


def _join(parts: list[Tensor], shape: torch.Size) -> Tensor:
    return torch.cat([part.detach().flatten() for part in parts])[: prod(shape)].view(shape)


class _Record:
    """Stands in for another library's class, of which only the attributes are needed."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {})


class _RecordUnpickler(pickle.Unpickler):
    """Imports and calls nothing that the pickle names."""

    def find_class(self, module: str, name: str) -> Any:
        return torch.Size if (module, name) == ("torch", "Size") else _Record


def _load(source: Path | io.BytesIO) -> Any:
    stand_ins: list[Any] = [(_Record, name) for name in _DEEPSPEED_CLASSES]
    stand_ins += [*TORCH_SAFE_GLOBALS, *_NUMPY_SCALARS]
    with torch.serialization.safe_globals(stand_ins):
        return torch.load(source, map_location="cpu", weights_only=True)


class _InMemory(TensorReader):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder, {})
        self._tensors: dict[str, Tensor] = {}
        self._numbers = count()

    def add(self, tensor: Tensor, key: str | None = None) -> str:
        key = key or f"state/{next(self._numbers)}"
        self._tensors[key] = tensor.detach().reshape(-1)
        self.index[key] = Entry(shape=list(tensor.shape), dtype=str(tensor.dtype).removeprefix("torch."), pieces=[])
        return key

    def runs(self, key: str, start: int, end: int) -> Iterator[Tensor]:
        yield self._tensors[key][start:end]
