"""Bounds a graph network's activations, by recomputing them a run of rows at a time."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from shardwise.kernels.dispatch import use_triton

# A layer keeps about ten tensors the size of its edges or nodes. Up to this many numbers in each, it runs whole.
CHUNK_NUMBERS = 1 << 25
# The fused kernels keep half as many tensors, and a GPU needs long runs to stay busy.
_FUSED_FACTOR = 4


def chunk_count(rows: int, batch: int, width: int, like: Tensor) -> int:
    """Return the number of chunks that a (rows, batch, width) tensor needs on the device of `like`."""
    return math.ceil(rows * batch * width / (CHUNK_NUMBERS * (_FUSED_FACTOR if use_triton(like) else 1)))


def recomputing_once(chunks: int) -> contextlib.AbstractContextManager[Any]:
    """Return the context for a layer that runs in this many chunks.

    It hides what the layer saves from activation checkpointing around it, which would recompute the chunks twice.
    """
    if chunks <= 1 or torch.compiler.is_compiling():
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


def recomputed(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Return `function(*tensors)`, whose activations are recomputed in the backward pass."""
    return checkpoint(function, *tensors, use_reentrant=False, preserve_rng_state=False)


def in_chunks(function: Callable[..., Tensor], chunks: int, *tensors: Tensor) -> Tensor:
    """Return `function(*tensors)`, where each row of the result depends on the same row of the tensors."""
    if chunks <= 1:
        return function(*tensors)
    pieces = zip(*(tensor.chunk(chunks) for tensor in tensors), strict=True)
    with recomputing_once(chunks):
        return torch.cat([recomputed(function, *piece) for piece in pieces])
