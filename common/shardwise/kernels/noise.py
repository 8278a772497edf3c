"""Dropout masks and noise in which each value follows from a key and its own coordinates.

So a slice of a tensor can be drawn without the rest, padding at the end of an axis changes nothing, and all devices
agree. Each index of each axis gets a random odd number (SplitMix64), and an element's bits are the product of its
indices' numbers. That takes one pass over the tensor, and the high bits of such products are as good as independent.
"""

from collections.abc import Sequence
from functools import reduce

import numpy as np
import torch
from torch import Tensor

_GOLDEN, _FIRST_MIXER, _SECOND_MIXER = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


def keep_mask(key: int | Tensor, axes: Sequence[range], keep: float, device: torch.device) -> Tensor:
    """Return int32 ones with probability `keep`, and zeros, for the coordinates in `axes`."""
    return _products(key, axes, np.int32, device).le_(max(round(keep * 2**32) - 1, 0) - 2**31)


def random_bits(key: int | Tensor, axes: Sequence[range], bits: int, device: torch.device) -> Tensor:
    """Return uniform integers below `2**bits`, which is at most 63, for the coordinates in `axes`."""
    products = _products(key, axes, np.int64, device)
    # A mask shows one high bit of a product. Noise shows many, so here they are mixed once more.
    products.bitwise_xor_((products >> 32).bitwise_and_(2**32 - 1)).mul_(_SECOND_MIXER - 2**64)
    return products.bitwise_right_shift_(64 - bits).bitwise_and_(2**bits - 1)


def _products(key: int | Tensor, axes: Sequence[range], dtype: type[np.signedinteger], device: torch.device) -> Tensor:
    axes = axes or [range(1)]
    if isinstance(key, Tensor):
        numbers = _numbers_on_device(key, axes).to(getattr(torch, dtype.__name__))
    else:
        numbers = torch.from_numpy(_numbers(key, axes).astype(dtype))
        if device.type != "cpu":
            numbers = numbers.pin_memory().to(device, non_blocking=True)
    return reduce(lambda outer, inner: outer.unsqueeze(-1) * inner, numbers.split_with_sizes([*map(len, axes)]))


def _numbers(key: int, axes: Sequence[range]) -> np.ndarray:
    counters = [
        np.arange((n << 48) + axis.start, (n << 48) + axis.stop, dtype=np.uint64) for n, axis in enumerate(axes)
    ]
    state = np.concatenate(counters) * _GOLDEN + key
    state = (state ^ (state >> 30)) * _FIRST_MIXER
    state = (state ^ (state >> 27)) * _SECOND_MIXER
    return state ^ (state >> 31) | 1


def _numbers_on_device(key: Tensor, axes: Sequence[range]) -> Tensor:
    """Return `_numbers` for a key that a CUDA graph reads anew in each replay. torch has only signed arithmetic."""
    counters = [torch.arange(len(axis), device=key.device) + ((n << 48) + axis.start) for n, axis in enumerate(axes)]
    state = torch.cat(counters) * (_GOLDEN - 2**64) + key
    for shift, mixer in ((30, _FIRST_MIXER), (27, _SECOND_MIXER)):
        state = (state ^ (state >> shift) & (2 ** (64 - shift) - 1)) * (mixer - 2**64)
    return state ^ (state >> 31) & (2**33 - 1) | 1
