"""Bounds a graph network's activations, by recomputing them a run of rows at a time."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

# A layer keeps about ten tensors the size of its edges or nodes. Up to this many numbers in each, it runs whole.
CHUNK_NUMBERS = 1 << 25


def chunk_count(rows: int, batch: int, width: int) -> int:
    """Return the number of chunks that a (rows, batch, width) tensor needs."""
    return math.ceil(rows * batch * width / CHUNK_NUMBERS)


def recomputed(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Return `function(*tensors)`, whose activations are recomputed in the backward pass."""
    return checkpoint(function, *tensors, use_reentrant=False, preserve_rng_state=False)


def in_chunks(function: Callable[..., Tensor], chunks: int, *tensors: Tensor) -> Tensor:
    """Return `function(*tensors)`, where each row of the result depends on the same row of the tensors."""
    if chunks <= 1:
        return function(*tensors)
    pieces = zip(*(tensor.chunk(chunks) for tensor in tensors), strict=True)
    return torch.cat([recomputed(function, *piece) for piece in pieces])
