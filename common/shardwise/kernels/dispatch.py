"""Chooses between a kernel's form that is tuned for CPUs and its plain form, which is what a GPU runs."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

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


def constant(build: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Return `build(*arguments)`, cached. Under torch.compile it becomes part of the graph instead.

    A buffer would not do, since DeepSpeed casts buffers to low precision.
    """
    return build(*arguments) if torch.compiler.is_compiling() else _cached(build, *arguments)


@functools.lru_cache(maxsize=128)
def _cached(build: Callable[..., Tensor], *arguments: Any) -> Tensor:
    with torch.inference_mode(False):  # training could not use a tensor that was made in inference mode
        return build(*arguments)
