"""Chooses between a kernel's form that is tuned for CPUs and its plain form, which is what a GPU runs."""

import contextlib
import os
from collections.abc import Iterator

import torch
from torch import Tensor

from shardwise.errors import ShardwiseError

_setting = os.environ.get("SHARDWISE_PLAIN_KERNELS", "")
if _setting not in ("", "0", "1"):
    raise ShardwiseError(f"SHARDWISE_PLAIN_KERNELS is {_setting!r}, but must be 1 or 0.")
_forces_plain = _setting == "1"


@contextlib.contextmanager
def plain_kernels() -> Iterator[None]:
    """Make a CPU run the forms that a GPU runs, in this process. `SHARDWISE_PLAIN_KERNELS=1` does so for a launch."""
    global _forces_plain
    previous, _forces_plain = _forces_plain, True
    try:
        yield
    finally:
        _forces_plain = previous


def use_tuned(tensor: Tensor) -> bool:
    """Return whether to take a tuned form: on a CPU, unless the switch is on or a graph is being captured."""
    return tensor.is_cpu and not (torch.compiler.is_compiling() or _forces_plain or torch.jit.is_tracing())


def use_tuned_float32(*tensors: Tensor) -> bool:
    """Return `use_tuned` for a form that computes in float32 alone."""
    return (
        use_tuned(tensors[0])
        and all(tensor.dtype == torch.float32 for tensor in tensors)
        and not torch.is_autocast_enabled("cpu")
    )
