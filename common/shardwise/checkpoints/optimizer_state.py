"""Optimizer state by parameter name, however the backend has flattened or sharded it."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from shardwise.backends.base import Backend
from shardwise.checkpoints.encoding import decode, encode
from shardwise.checkpoints.tensors import TensorReader, TensorWriter
from shardwise.checkpoints.weights import slots_to_write
from shardwise.collectives import from_each_rank
from shardwise.errors import ShardwiseError

# These choose an implementation, or are put in a group by a backend. The resuming run keeps its own.
_LOCAL_OPTIONS = {"params", "param_names", "fused", "foreach", "capturable", "differentiable"}


@torch.no_grad()
def write_optimizer(backend: Backend, writer: TensorWriter) -> dict[str, Any]:
    """Write the state that is shaped like its parameter, and return the rest for the manifest."""
    counters: dict[str, dict[str, Any]] = defaultdict(dict)
    for slot in slots_to_write(backend):
        for key, value in backend.optimizer.state.get(slot.holder, {}).items():
            if isinstance(value, Tensor) and value.shape == slot.holder.shape and key != "step":
                writer.add(f"optimizer/{slot.name}/{key}", slot.view(value), backend.shapes[slot.name], slot.start)
            elif isinstance(value, Tensor) and value.ndim == 0:
                counters[slot.name][key] = value.item()
            elif value is not None:
                raise ShardwiseError(
                    f"The optimizer's {key!r} for {slot.name} cannot be saved: "
                    "state must be a tensor of the parameter's shape, or of no dimensions."
                )
    groups = [
        {
            "parameters": names,
            "options": encode({k: v for k, v in group.items() if k not in _LOCAL_OPTIONS}, _no_tensor),
        }
        for names, group in zip(backend.group_names, backend.optimizer.param_groups, strict=True)
    ]
    merged = {name: values for part in from_each_rank(dict(counters)) for name, values in part.items()}
    return {"class": type(backend.optimizer).__name__, "groups": groups, "counters": merged}


def check_optimizer(backend: Backend, stored: dict[str, Any], source: object) -> None:
    if (kind := type(backend.optimizer).__name__) != stored["class"]:
        raise ShardwiseError(f"{source} was trained with {stored['class']}, and this run uses {kind}.")
    if [set(group["parameters"]) for group in stored["groups"]] != [set(names) for names in backend.group_names]:
        raise ShardwiseError(f"{source} divides the parameters into other optimizer groups than this run does.")


def read_group_options(backend: Backend, stored: dict[str, Any], tensors: TensorReader) -> None:
    for group, saved in zip(backend.optimizer.param_groups, stored["groups"], strict=True):
        group.update(decode(saved["options"], tensors.read))


@torch.no_grad()
def read_optimizer_state(backend: Backend, stored: dict[str, Any], tensors: TensorReader) -> None:
    """Optimizers create their state at their first step, so here it is created as well as filled."""
    keys = defaultdict(list)
    for path in tensors.index:
        if path.startswith("optimizer/"):
            name, _, key = path.removeprefix("optimizer/").rpartition("/")
            keys[name].append(key)
    on_device = any(group.get("fused") or group.get("capturable") for group in backend.optimizer.param_groups)
    for slot in backend.slots():
        for key in keys[slot.name]:
            state = backend.optimizer.state[slot.holder]
            if key not in state:
                state[key] = torch.zeros_like(slot.holder)
            tensors.fill(slot.view(state[key]), f"optimizer/{slot.name}/{key}", slot.start)
        for key, value in stored["counters"].get(slot.name, {}).items():
            device = slot.holder.device if on_device else "cpu"
            backend.optimizer.state[slot.holder][key] = torch.tensor(value, dtype=torch.float32, device=device)


def _no_tensor(_: Tensor) -> str:
    raise ShardwiseError("An optimizer option that is a tensor cannot be saved. Give it as a number.")
