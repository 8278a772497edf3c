"""The collectives of a training step, with a count of the bytes that this rank sends in them."""

from collections.abc import Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor

from shardwise.collectives import ranks

_sent = 0.0


def bytes_sent() -> int:
    """Since the process started. Payload only: headers are the network's."""
    return round(_sent)


def count(sent: float) -> None:
    global _sent
    _sent += sent


def all_reduce(tensor: Tensor, async_op: bool = False) -> Any:
    """Sum in place. In a ring, as gloo and NCCL use, a rank sends all but its own share of the tensor, twice."""
    count(2 * tensor.nbytes * (ranks() - 1) / ranks())
    return dist.all_reduce(tensor, async_op=async_op) if dist.is_initialized() else None


def exchange(outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor]) -> None:
    """Send and receive contiguous tensors, both keyed by the other rank, and wait for all."""
    count(sum(tensor.nbytes for tensor in outgoing.values()))
    operations = [
        dist.P2POp(operation, tensor, peer)
        for operation, tensors in ((dist.irecv, incoming), (dist.isend, outgoing))
        for peer, tensor in tensors.items()
        if tensor.numel()
    ]
    for work in dist.batch_isend_irecv(operations) if operations else ():
        work.wait()
