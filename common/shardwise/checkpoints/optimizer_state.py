"""Optimizer state by parameter name, however the backend has flattened or sharded it."""

from collections import defaultdict
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardwise.backends.base import Backend, Shard
from shardwise.checkpoints.registered import decode, encode
from shardwise.checkpoints.tensors import TensorReader, TensorWriter
from shardwise.checkpoints.weights import shards_to_write
from shardwise.distributed.collectives import from_each_rank, rank
from shardwise.distributed.proxies import ParameterProxy
from shardwise.errors import ShardwiseError

# These choose an implementation, or are put in a group by a backend. The resuming run keeps its own.
_LOCAL_OPTIONS = {"params", "param_names", "fused", "foreach", "capturable", "differentiable"}


def group_options(group: dict[str, Any]) -> dict[str, Any]:
    """Return what a checkpoint keeps of a parameter group."""
    return {key: value for key, value in group.items() if key not in _LOCAL_OPTIONS}


def optimizer_prefix(backend: Backend, optimizer: Optimizer) -> str:
    """Return what the keys of an optimizer's tensors start with: optimizer, optimizer1 and so on."""
    return f"optimizer{backend.optimizers.index(optimizer) or ''}"


@torch.no_grad()
def write_optimizer(backend: Backend, optimizer: Optimizer, writer: TensorWriter) -> dict[str, Any]:
    """Write this rank's tensors of an optimizer's state, and return the rest for the manifest."""
    prefix, numbers = optimizer_prefix(backend, optimizer), count()

    def store(tensor: Tensor) -> str:
        key = f"state/{rank()}/{prefix}.{next(numbers)}"
        writer.add(key, tensor, tensor.shape)
        return key

    counters: dict[str, dict[str, Any]] = defaultdict(dict)
    other: dict[str, dict[str, Any]] = defaultdict(dict)
    with backend.updating():
        for shard in shards_to_write(backend, backend.state_shards(optimizer)):
            for key, value in optimizer.state.get(shard.tensor, {}).items():
                if isinstance(value, Tensor) and value.shape == shard.tensor.shape and key != "step":
                    shape = backend.shapes[shard.name]
                    writer.add(f"{prefix}/{shard.name}/{key}", shard.view(value), shape, shard.start)
                elif isinstance(value, Tensor) and value.ndim == 0 and value.dtype == torch.float32:
                    counters[shard.name][key] = value.item()
                elif value is not None:
                    other[shard.name][key] = encode(value, lambda t, s=shard, k=key: store(_whole(t, s, k)))  # type: ignore[misc]
    groups = [
        {"parameters": names, "options": encode(group_options(group), store)}
        for names, group in zip(backend.group_names[optimizer], optimizer.param_groups, strict=True)
    ]
    parts = from_each_rank((dict(counters), dict(other)))
    all_counters, all_other = ({k: v for part in kind for k, v in part.items()} for kind in zip(*parts, strict=True))
    shared = {key: encode(value, store) for key, value in optimizer.state.items() if isinstance(key, str)}
    unusual = {key: value for key, value in (("other", all_other), ("shared", shared)) if value}
    return {"class": type(optimizer).__name__, "groups": groups, "counters": all_counters} | unusual


def _whole(tensor: Tensor, shard: Shard, key: str) -> Tensor:
    if tensor.ndim and not shard.replicated:
        raise ShardwiseError(
            f"The optimizer's {key!r} for {shard.name} differs between ranks and is not shaped like the parameter, "
            "so it cannot be saved. Use ddp.yaml."
        )
    return tensor


def check_optimizer(backend: Backend, optimizer: Optimizer, stored: dict[str, Any], source: object) -> None:
    """Refuse stored state of another optimizer class, or of other parameter groups."""
    if (kind := type(optimizer).__name__) != stored["class"]:
        raise ShardwiseError(f"{source} was trained with {stored['class']}, and this run uses {kind}.")
    if [set(group["parameters"]) for group in stored["groups"]] != list(map(set, backend.group_names[optimizer])):
        raise ShardwiseError(f"{source} divides the parameters into other optimizer groups than this run does.")


def read_group_options(optimizer: Optimizer, stored: dict[str, Any], tensors: TensorReader) -> None:
    """Restore each parameter group's learning rate and other options."""
    for group, saved in zip(optimizer.param_groups, stored["groups"], strict=True):
        for key, value in decode(saved["options"], tensors.read).items():
            are_tensors = isinstance(value, Tensor) and isinstance(group.get(key), Tensor)
            group[key] = value.to(group[key].device) if are_tensors else value


@torch.no_grad()
def read_optimizer_state(backend: Backend, optimizer: Optimizer, stored: dict[str, Any], tensors: TensorReader) -> None:
    """Create and fill an optimizer's state. By itself, it would only create it at its first step."""
    prefix, paths = optimizer_prefix(backend, optimizer) + "/", defaultdict[str, dict[str, str]](dict)
    for path in tensors.index:
        if path.startswith(prefix):
            name, _, key = path.removeprefix(prefix).rpartition("/")
            paths[name][key] = path
    on_device = any(group.get("fused") or group.get("capturable") for group in optimizer.param_groups)
    counter_keys = {key for counters in stored["counters"].values() for key in counters}
    with backend.updating():
        shards = list(backend.state_shards(optimizer))
        before = {shard.tensor: optimizer.state.pop(shard.tensor, {}) for shard in shards}  # its memory is used again
        for shard in shards:
            state, device = optimizer.state[shard.tensor], shard.tensor.device
            counters = dict(stored["counters"].get(shard.name, {}))
            for key, path in paths[shard.name].items():
                if key in counter_keys and not backend.shapes[shard.name]:  # a scalar parameter's has its shape
                    counters[key] = tensors.read(path).item()
                    continue
                if key not in state:
                    known = before[shard.tensor].get(key)
                    state[key] = _new_state(shard, tensors, path) if known is None else known
                tensors.fill(shard.view(state[key]), path, shard.start)
            for key, value in counters.items():
                state[key] = torch.tensor(value, dtype=torch.float32, device=device if on_device else "cpu")
            for key, value in stored.get("other", {}).get(shard.name, {}).items():
                state[key] = decode(value, lambda path, to=device: tensors.read(path).to(to))  # type: ignore[misc]
            if not state:
                del optimizer.state[shard.tensor]
    for key, value in stored.get("shared", {}).items():
        optimizer.state[key] = decode(value, tensors.read)


def _new_state(shard: Shard, tensors: TensorReader, path: str) -> Tensor:
    like, weight, dtype = shard.tensor, f"model/{shard.name}", tensors.dtype(path)
    if weight not in tensors.index or dtype == tensors.dtype(weight):
        dtype = like.dtype
    if isinstance(like, ParameterProxy):  # zeros_like would gather its value
        return torch.zeros(like.shape, dtype=dtype, device=like.device)
    return torch.zeros_like(like, dtype=dtype)
