"""The collectives of a training step, with a count of the bytes that this rank sends in them."""

from collections.abc import Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor

from shardwise.distributed import collectives, shared_memory
from shardwise.distributed.collectives import ranks

_sent = 0.0
_shared: shared_memory.SharedMemory | None = None


def use_shared_memory(wanted: bool) -> None:
    """Choose between shared memory and torch.distributed for the collectives. All ranks must choose alike."""
    global _shared
    _shared = shared_memory.connect() if wanted else None


def uses_shared_memory() -> bool:
    return _shared is not None


def bytes_sent() -> int:
    """Return the payload bytes that this rank has sent since it started."""
    return round(_sent)


def count(sent: float) -> None:
    global _sent
    _sent += sent


def all_reduce(tensor: Tensor, async_op: bool = False, group: Any = None) -> Any:
    """Sum in place, and return the work if it is still under way. `group` must span all ranks."""
    collectives.before_collective()
    count(2 * tensor.nbytes * (ranks() - 1) / ranks())  # a rank sends all but its own share of the tensor, twice
    if _shared:
        return _shared.all_reduce(tensor)
    return dist.all_reduce(tensor, group=group, async_op=async_op) if dist.is_initialized() else None


def exchange(outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor]) -> None:
    """Send and receive contiguous tensors, both keyed by the other rank, and wait for all. Every rank calls this."""
    collectives.before_collective()
    count(sum(tensor.nbytes for tensor in outgoing.values()))
    if _shared:
        _shared.exchange(outgoing, incoming)
        return
    operations = [
        dist.P2POp(operation, tensor, peer)
        for operation, tensors in ((dist.irecv, incoming), (dist.isend, outgoing))
        for peer, tensor in tensors.items()
        if tensor.numel()
    ]
    for work in dist.batch_isend_irecv(operations) if operations else ():
        work.wait()
