"""Optimizer state by parameter name, however the backend has flattened or sharded it."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from shardwise.backends.base import Backend
from shardwise.checkpoints.registered import decode, encode
from shardwise.checkpoints.tensors import TensorReader, TensorWriter
from shardwise.checkpoints.weights import shards_to_write
from shardwise.distributed.collectives import from_each_rank
from shardwise.errors import ShardwiseError

# These choose an implementation, or are put in a group by a backend. The resuming run keeps its own.
_LOCAL_OPTIONS = {"params", "param_names", "fused", "foreach", "capturable", "differentiable"}


@torch.no_grad()
def write_optimizer(backend: Backend, writer: TensorWriter) -> dict[str, Any]:
    """Write the state that is shaped like its parameter, and return the rest for the manifest."""
    counters: dict[str, dict[str, Any]] = defaultdict(dict)
    for shard in shards_to_write(backend):
        for key, value in backend.optimizers[0].state.get(shard.tensor, {}).items():
            if isinstance(value, Tensor) and value.shape == shard.tensor.shape and key != "step":
                writer.add(f"optimizer/{shard.name}/{key}", shard.view(value), backend.shapes[shard.name], shard.start)
            elif isinstance(value, Tensor) and value.ndim == 0:
                counters[shard.name][key] = value.item()
            elif value is not None:
                raise ShardwiseError(
                    f"The optimizer's {key!r} for {shard.name} cannot be saved: "
                    "state must be a tensor of the parameter's shape, or of no dimensions."
                )
    groups = [
        {
            "parameters": names,
            "options": encode({k: v for k, v in group.items() if k not in _LOCAL_OPTIONS}, _no_tensor),
        }
        for names, group in zip(
            backend.group_names[backend.optimizers[0]], backend.optimizers[0].param_groups, strict=True
        )
    ]
    merged = {name: values for part in from_each_rank(dict(counters)) for name, values in part.items()}
    return {"class": type(backend.optimizers[0]).__name__, "groups": groups, "counters": merged}


def check_optimizer(backend: Backend, stored: dict[str, Any], source: object) -> None:
    """Refuse stored state of another optimizer class, or of other parameter groups."""
    if (kind := type(backend.optimizers[0]).__name__) != stored["class"]:
        raise ShardwiseError(f"{source} was trained with {stored['class']}, and this run uses {kind}.")
    if [set(group["parameters"]) for group in stored["groups"]] != [
        set(names) for names in backend.group_names[backend.optimizers[0]]
    ]:
        raise ShardwiseError(f"{source} divides the parameters into other optimizer groups than this run does.")


def read_group_options(backend: Backend, stored: dict[str, Any], tensors: TensorReader) -> None:
    """Restore each parameter group's learning rate and other options."""
    for group, saved in zip(backend.optimizers[0].param_groups, stored["groups"], strict=True):
        group.update(decode(saved["options"], tensors.read))


@torch.no_grad()
def read_optimizer_state(backend: Backend, stored: dict[str, Any], tensors: TensorReader) -> None:
    """Create and fill the optimizer's state. By itself, it would only create it at its first step."""
    keys = defaultdict(list)
    for path in tensors.index:
        if path.startswith("optimizer/"):
            name, _, key = path.removeprefix("optimizer/").rpartition("/")
            keys[name].append(key)
    on_device = any(group.get("fused") or group.get("capturable") for group in backend.optimizers[0].param_groups)
    for shard in backend.shards():
        for key in keys[shard.name]:
            state = backend.optimizers[0].state[shard.tensor]
            if key not in state:
                state[key] = torch.zeros_like(shard.tensor)
            tensors.fill(shard.view(state[key]), f"optimizer/{shard.name}/{key}", shard.start)
        for key, value in stored["counters"].get(shard.name, {}).items():
            device = shard.tensor.device if on_device else "cpu"
            backend.optimizers[0].state[shard.tensor][key] = torch.tensor(value, dtype=torch.float32, device=device)


def _no_tensor(_: Tensor) -> str:
    raise ShardwiseError("An optimizer option that is a tensor cannot be saved. Give it as a number.")
