"""Remembers how many targets the latest cross-entropy losses were means over. Without gradients, no graph says so."""

from collections import deque
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

_MEAN = 1
_BELOW = torch._C._dispatch_keyset_full_after(torch.DispatchKey.BackendSelect).add(torch.DispatchKey.PythonDispatcher)
_latest: deque[Tensor] = deque(maxlen=8)


@cache
def record_counts() -> torch.library.Library:
    """Start recording, for the rest of the process."""
    library, frames = torch.library.Library("aten", "IMPL"), torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(_recorded.__code__, skip)  # compiled code may call it
    for name in ("nll_loss_forward", "nll_loss2d_forward"):
        library.impl(name, partial(_recorded, getattr(torch.ops.aten, name).default), "BackendSelect", with_keyset=True)
    return library


def _recorded(op: Any, keys: Any, scores: Tensor, labels: Tensor, weight: Any, reduction: int, ignored: int) -> Any:
    loss, count = op.redispatch(keys & _BELOW, scores, labels, weight, reduction, ignored)
    if reduction == _MEAN and type(loss) is Tensor and not loss.is_meta:
        _latest.appendleft(torch.stack([loss, count]))
    return loss, count


def count_of(value: Tensor) -> float | None:
    """Return the targets, or their summed class weights, of a recent loss that has exactly this value."""
    for pair in _latest if value.is_floating_point() and value.ndim <= 1 and value.numel() else ():
        loss, count = pair.tolist()
        if (first := float(value.flatten()[0])) == loss or (first != first and not count):
            return count
    return None
