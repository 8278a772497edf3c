"""Parameters and buffers, into and out of a checkpoint. No rank touches more than its own part."""

import re
from collections.abc import Callable, Iterable, Iterator
from math import prod

import torch
from torch.nn.parameter import is_lazy

from shardwise.backends.base import Backend, Shard
from shardwise.checkpoints.tensors import TensorReader, TensorWriter
from shardwise.distributed.collectives import from_each_rank, ranks
from shardwise.errors import ShardwiseError

Selection = Callable[[str], bool]
"""Chooses tensors by name."""


def owner_of(name: str) -> str:
    """Return the prefix of a tensor's name: "" in the first model, "model1:" in the second, or "extra:" in none."""
    return found[0] if (found := re.match(r"(model\d+|extra):", name)) else ""


def in_first_model(name: str) -> bool:
    return not owner_of(name)


def everything(name: str) -> bool:
    return True


def shards_to_write(backend: Backend, shards: Iterable[Shard]) -> Iterator[Shard]:
    """Yield this rank's own shards, and its share of those that every rank holds."""
    replica, loads = backend.placement.replica, [0] * min(backend.placement.replicas, ranks())
    for shard in shards:
        writer = replica
        if shard.replicated:
            writer = loads.index(min(loads))
            loads[writer] += prod(backend.shapes[shard.name])
        if writer == replica:
            yield shard


@torch.no_grad()
def write_weights(backend: Backend, writer: TensorWriter, wanted: Selection, only_finite: bool) -> None:
    """Write this rank's part of the parameters and buffers. With `only_finite`, raise if a parameter is not."""
    _follow_lazy_shapes(backend)
    with backend.updating():
        for shard in shards_to_write(backend, (shard for shard in backend.shards() if wanted(shard.name))):
            run = shard.view(shard.tensor)
            if only_finite and not run.sum(dtype=torch.promote_types(run.dtype, torch.float32)).isfinite():
                raise FloatingPointError(f"{shard.name} is not finite")
            writer.add(f"model/{shard.name}", run, backend.shapes[shard.name], shard.start)
    if backend.placement.replica == 0:
        for name, buffer in backend.buffers().items():
            writer.add(f"model/{name}", buffer, buffer.shape)


def check_weights(backend: Backend, stored: TensorReader, source: object, wanted: Selection = everything) -> None:
    """Refuse weights that belong to another model, naming the differences. A model may add its `advice_on` them."""
    there = {key[len("model/") :]: tuple(e["shape"]) for key, e in stored.index.items() if key.startswith("model/")}
    for name, parameter in backend.parameters.items():
        if is_lazy(parameter) and name in there:
            parameter.materialize(there[name])
    _follow_lazy_shapes(backend)
    here = backend.shapes | backend.buffer_shapes | {name: tuple(b.shape) for name, b in backend.buffers().items()}
    differences = [
        f"{name} is {there.get(name, 'absent')} there and {here.get(name, 'absent')} here"
        for name in here | there
        if here.get(name) != there.get(name) and name not in backend.aliases and wanted(name)
    ]
    if differences:
        more = f"; and {len(differences) - 3} more" if len(differences) > 3 else ""
        complaint = f"{source} holds another model: {'; '.join(differences[:3])}{more}."
        advice: list[str] = getattr(backend.modules.get(""), "advice_on", lambda _: [])(there)
        raise ShardwiseError(" ".join([complaint, *advice]))


@torch.no_grad()
def read_weights(backend: Backend, stored: TensorReader, wanted: Selection = everything) -> None:
    """Load this rank's part of the parameters and buffers. All ranks call this."""
    with backend.updating():
        for shard in backend.shards():
            if wanted(shard.name):
                stored.fill(shard.view(shard.tensor), f"model/{shard.name}", shard.start)
        for name, buffer in backend.buffers().items():
            if wanted(name):
                stored.fill(buffer, f"model/{name}")
        backend.refresh_weights()


@torch.no_grad()
def gather_weights(backend: Backend) -> dict[str, torch.Tensor]:
    """Return all parameters and buffers whole, on the CPU. All ranks call this."""
    with backend.updating():
        own = [
            (s.name, s.start, s.view(s.tensor).to("cpu", copy=True)) for s in shards_to_write(backend, backend.shards())
        ]
    if backend.placement.replica == 0:
        own += [(name, 0, buffer.cpu()) for name, buffer in backend.buffers().items()]
    shapes, weights = backend.shapes | backend.buffer_shapes, dict[str, torch.Tensor]()
    for runs in from_each_rank(own):
        for name, start, run in runs:
            if name not in weights:
                weights[name] = run.new_empty(shapes[name])
            weights[name].view(-1)[start : start + run.numel()] = run.flatten()
    return weights | {alias: weights[name] for alias, name in backend.aliases.items()}


@torch.no_grad()
def write_gradients(backend: Backend, writer: TensorWriter) -> None:
    """Write the gradient of an unfinished accumulation, as its mean over the ranks."""
    backend.complete_gradients()
    with backend.updating():
        for shard in shards_to_write(backend, backend.shards()):
            if (gradient := shard.tensor.grad) is not None:
                if gradient.is_sparse:
                    raise ShardwiseError(f"The gradient of {shard.name} is sparse. Save after optimizer.step().")
                writer.add(f"gradient/{shard.name}", shard.view(gradient), backend.shapes[shard.name], shard.start)


@torch.no_grad()
def read_gradients(backend: Backend, stored: TensorReader) -> None:
    """Load the gradient of an unfinished accumulation, and clear any other."""
    with backend.updating():
        for shard in backend.shards():
            shard.tensor.grad = None
            if (key := f"gradient/{shard.name}") in stored.index:
                shard.tensor.grad = torch.zeros_like(shard.tensor)
                stored.fill(shard.view(shard.tensor.grad), key, shard.start)


def _follow_lazy_shapes(backend: Backend) -> None:
    """Note the shapes of the parameters that had none yet when they were prepared."""
    for name, parameter in backend.parameters.items():
        if not backend.shapes[name] and not is_lazy(parameter):
            backend.shapes[name] = tuple(parameter.shape)
