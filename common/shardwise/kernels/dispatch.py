"""Chooses between a kernel's plain form and one that is tuned for CPUs or fused for GPUs."""

import contextlib
import functools
import os
import shutil
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from shardwise.errors import ShardwiseError

_setting = os.environ.get("SHARDWISE_PLAIN_KERNELS", "")
if _setting not in ("", "0", "1"):
    raise ShardwiseError(f"SHARDWISE_PLAIN_KERNELS is {_setting!r}, but must be 1 or 0.")
_forces_plain = _setting == "1"
_interprets_triton = os.environ.get("TRITON_INTERPRET") == "1"
# Triton builds its launchers with a C compiler.
_has_triton = bool(
    torch.version.cuda
    and find_spec("triton")
    and (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang"))
)


@contextlib.contextmanager
def plain_kernels() -> Iterator[None]:
    """Run the plain forms on any device, in this process. `SHARDWISE_PLAIN_KERNELS=1` does so for a launch."""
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


def use_triton(tensor: Tensor) -> bool:
    """Return whether to take a Triton kernel: on an NVIDIA GPU from Ampere on, unless the switch is on.

    The meta device takes them too, so that a count is of what a GPU runs, and so does a CPU under TRITON_INTERPRET=1.
    """
    if _forces_plain or torch.jit.is_tracing():
        return False
    if tensor.is_cuda:
        return _has_triton and torch.cuda.get_device_properties(tensor.device).major >= 8
    return tensor.is_meta or (tensor.is_cpu and _interprets_triton)


def constant(build: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Return `build(*arguments)`, cached. Under torch.compile it becomes part of the graph instead.

    A buffer would not do, since DeepSpeed casts buffers to low precision.
    """
    return build(*arguments) if torch.compiler.is_compiling() else _cached(build, *arguments)


@functools.lru_cache(maxsize=128)
def _cached(build: Callable[..., Tensor], *arguments: Any) -> Tensor:
    with torch.inference_mode(False):  # training could not use a tensor that was made in inference mode
        return build(*arguments)
