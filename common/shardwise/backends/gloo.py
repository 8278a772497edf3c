"""FSDP's two collectives on CPU ranks. gloo's own stage each tensor in copies, which doubles a large one's time."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise import traffic
from shardwise.clock import PhaseClock


class _Collective:
    def __init__(self, clock: PhaseClock) -> None:
        self._clock = clock

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def _exchange(self, group: Any, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor]) -> None:
        """Both are keyed by rank within the group."""
        members = dist.get_process_group_ranks(group)
        with self._clock.during("communication"):
            traffic.exchange(*({members[peer]: part for peer, part in side.items()} for side in (outgoing, incoming)))


class AllGather(_Collective):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False) -> None:
        parts = output_tensor.view(group.size(), -1)
        if parts[group.rank()].data_ptr() != input_tensor.data_ptr():
            parts[group.rank()] = input_tensor
        others = _others(group)
        self._exchange(group, dict.fromkeys(others, input_tensor), {peer: parts[peer] for peer in others})


class ReduceScatter(_Collective):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False
    ) -> None:
        if op not in (dist.ReduceOp.SUM, dist.ReduceOp.AVG):
            raise NotImplementedError(f"reduce-scatter by {op}")
        parts = input_tensor.view(group.size(), -1)
        others = _others(group)
        buffers = [output_tensor, *(torch.empty_like(output_tensor) for _ in others[1:])]
        self._exchange(group, {peer: parts[peer] for peer in others}, dict(zip(others, buffers, strict=True)))
        for part in (parts[group.rank()], *buffers[1:]):
            output_tensor += part
        if op == dist.ReduceOp.AVG:
            output_tensor /= group.size()


def _others(group: Any) -> list[int]:
    return [peer for peer in range(group.size()) if peer != group.rank()]
