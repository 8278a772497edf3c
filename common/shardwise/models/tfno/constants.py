"""Constant tensors are cached here and not held as buffers, which DeepSpeed would cast to low precision."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def constant(build: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """`build(*arguments)`, computed once. Under torch.compile it becomes part of the graph instead."""
    return build(*arguments) if torch.compiler.is_compiling() else _cached(build, *arguments)


@functools.lru_cache(maxsize=128)
def _cached(build: Callable[..., Tensor], *arguments: Any) -> Tensor:
    with torch.inference_mode(False):  # training could not use a tensor that was made in inference mode
        return build(*arguments)
