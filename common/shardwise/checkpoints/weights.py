"""Parameters and buffers, into and out of a checkpoint. No rank touches more than its own part."""

from collections.abc import Iterator
from math import prod

import torch

from shardwise.backends.base import Backend, Shard
from shardwise.checkpoints.tensors import TensorReader, TensorWriter
from shardwise.errors import ShardwiseError


def shards_to_write(backend: Backend) -> Iterator[Shard]:
    """Yield this rank's own shards, and its share of those that every rank holds."""
    replica, loads = backend.placement.replica, [0] * backend.placement.replicas
    for shard in backend.shards():
        writer = replica
        if shard.replicated:
            writer = loads.index(min(loads))
            loads[writer] += prod(backend.shapes[shard.name])
        if writer == replica:
            yield shard


@torch.no_grad()
def write_weights(backend: Backend, writer: TensorWriter) -> None:
    """Write this rank's part of the parameters and buffers. Raise if a parameter is not finite."""
    for shard in shards_to_write(backend):
        run = shard.view(shard.tensor)
        if not run.sum(dtype=torch.float32).isfinite():
            raise FloatingPointError(f"{shard.name} is not finite")
        writer.add(f"model/{shard.name}", run, backend.shapes[shard.name], shard.start)
    if backend.placement.replica == 0:
        for name, buffer in backend.buffers().items():
            writer.add(f"model/{name}", buffer, buffer.shape)


def check_weights(backend: Backend, stored: TensorReader, source: object) -> None:
    """Refuse weights that belong to another model, naming the differences. A model may add its `advice_on` them."""
    here = backend.shapes | backend.buffer_shapes
    there = {key[len("model/") :]: tuple(e["shape"]) for key, e in stored.index.items() if key.startswith("model/")}
    differences = [
        f"{name} is {there.get(name, 'absent')} there and {here.get(name, 'absent')} here"
        for name in here | there
        if here.get(name) != there.get(name) and name not in backend.aliases
    ]
    if differences:
        more = f"; and {len(differences) - 3} more" if len(differences) > 3 else ""
        complaint = f"{source} holds another model: {'; '.join(differences[:3])}{more}."
        raise ShardwiseError(" ".join([complaint, *getattr(backend.modules[""], "advice_on", lambda _: [])(there)]))


@torch.no_grad()
def read_weights(backend: Backend, stored: TensorReader) -> None:
    """Load this rank's part of the parameters and buffers."""
    for shard in backend.shards():
        stored.fill(shard.view(shard.tensor), f"model/{shard.name}", shard.start)
    for name, buffer in backend.buffers().items():
        stored.fill(buffer, f"model/{name}")
    backend.refresh_weights()
