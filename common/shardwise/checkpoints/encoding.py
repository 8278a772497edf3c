"""Nested state as JSON, with its tensors set aside. Decoding builds only the types named here."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from shardwise.errors import ShardwiseError


def encode(value: Any, store: Callable[[torch.Tensor], str]) -> Any:
    """`store` takes a tensor and returns the key that it will be found under."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [encode(item, store) for item in value]
    if isinstance(value, tuple):
        return {"tuple": encode(list(value), store)}
    if isinstance(value, Mapping):
        pairs = [encode([key, item], store) for key, item in value.items()]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    if isinstance(value, torch.Tensor):
        return {"tensor": store(value)}
    if isinstance(value, np.ndarray):
        return {"array": store(torch.from_numpy(value.copy()))}
    raise ShardwiseError(
        f"A checkpoint holds no pickles, so it cannot hold a {type(value).__name__}. "
        "State may consist of tensors, arrays, numbers, strings, None, lists, tuples and dicts."
    )


def decode(value: Any, fetch: Callable[[str], torch.Tensor]) -> Any:
    if isinstance(value, list):
        return [decode(item, fetch) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    builders: dict[str, Callable[[Any], Any]] = {
        "float": float,
        "tuple": tuple,
        "dict": dict,
        "counter": lambda pairs: Counter(dict(pairs)),
        "tensor": fetch,
        "array": lambda key: fetch(key).numpy(),
    }
    return builders[tag](decode(content, fetch))
