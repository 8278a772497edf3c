"""FSDP's two collectives on CPU ranks. gloo's own stage each tensor in copies, which doubles a large one's time."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class _Collective:
    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class AllGather(_Collective):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False) -> None:
        parts = output_tensor.view(group.size(), -1)
        if parts[group.rank()].data_ptr() != input_tensor.data_ptr():
            parts[group.rank()] = input_tensor
        _exchange(group, outgoing=[input_tensor] * group.size(), incoming=list(parts))


class ReduceScatter(_Collective):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False
    ) -> None:
        if op not in (dist.ReduceOp.SUM, dist.ReduceOp.AVG):
            raise NotImplementedError(f"reduce-scatter by {op}")
        parts = input_tensor.view(group.size(), -1)
        others = [peer for peer in range(group.size()) if peer != group.rank()]
        buffers = [output_tensor, *(torch.empty_like(output_tensor) for _ in others[1:])]
        _exchange(group, outgoing=list(parts), incoming=dict(zip(others, buffers, strict=True)))
        for part in (parts[group.rank()], *buffers[1:]):
            output_tensor += part
        if op == dist.ReduceOp.AVG:
            output_tensor /= group.size()


def _exchange(group: Any, outgoing: list[Tensor], incoming: list[Tensor] | dict[int, Tensor]) -> None:
    """Send every other rank its tensor, and receive one from each. Both are indexed by rank."""
    others = [peer for peer in range(group.size()) if peer != group.rank()]
    receipts = [group.recv([incoming[peer]], peer, 0) for peer in others]
    for work in [group.send([outgoing[peer]], peer, 0) for peer in others] + receipts:
        work.wait()
