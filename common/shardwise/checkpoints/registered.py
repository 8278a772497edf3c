"""Saves and loads registered state, such as a sampler's or a recurrent network's, as JSON and tensors."""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from itertools import count
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from shardwise.checkpoints.tensors import TensorReader, TensorWriter
from shardwise.distributed.collectives import from_each_rank, rank
from shardwise.errors import ShardwiseError


def encode(value: Any, store: Callable[[torch.Tensor], str]) -> Any:
    """Turn a value into JSON values. `store` takes each tensor, and returns the key that it will be found under."""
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
    if isinstance(value, set):
        return {"set": encode(list(value), store)}
    if isinstance(value, deque):
        return {"deque": encode([list(value), value.maxlen], store)}
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, Mapping):
        pairs = [encode([key, item], store) for key, item in value.items()]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    if isinstance(value, torch.Tensor):
        return {"tensor": store(value)}
    if isinstance(value, np.ndarray):
        return {"array": store(torch.from_numpy(value.copy()))}
    raise ShardwiseError(
        f"A checkpoint holds no pickles, so it cannot hold a {type(value).__name__}. "
        "State may consist of tensors, arrays, numbers, strings, bytes, None, lists, tuples, sets, deques and dicts."
    )


def decode(value: Any, fetch: Callable[[str], torch.Tensor]) -> Any:
    """Reverse `encode`. `fetch` returns the tensor under a key."""
    if isinstance(value, list):
        return [decode(item, fetch) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    builders: dict[str, Callable[[Any], Any]] = {
        "float": float,
        "tuple": tuple,
        "set": set,
        "deque": lambda parts: deque(*parts),
        "bytes": bytes.fromhex,
        "dict": dict,
        "counter": lambda pairs: Counter(dict(pairs)),
        "tensor": fetch,
        "array": lambda key: fetch(key).numpy(),
    }
    return builders[tag](decode(content, fetch))


class Stateful(Protocol):
    """An object that checkpoints can save. They hold the union of the ranks' dicts, and offer all of it to each rank.

    A key that several ranks return is taken from the lowest. So state that differs between ranks goes under keys
    that differ, such as "worker3", and can be dealt out again to any number of ranks.
    """

    def state_dict(self) -> Mapping[str, Any]: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


def write_states(objects: Mapping[str, Stateful], writer: TensorWriter) -> dict[str, dict[str, Any]]:
    """Write the objects' tensors, and return all ranks' encoded state for the manifest."""
    entries = {(name, key): value for name, owner in objects.items() for key, value in owner.state_dict().items()}
    lower_ranks = {entry for keys in from_each_rank(list(entries))[: rank()] for entry in keys}
    numbers = count()

    def store(tensor: Tensor) -> str:
        key = f"state/{rank()}/{next(numbers)}"
        writer.add(key, tensor, tensor.shape)
        return key

    encoded = {entry: encode(value, store) for entry, value in entries.items() if entry not in lower_ranks}
    states: dict[str, dict[str, Any]] = {name: {} for name in objects}
    for part in from_each_rank(encoded):
        for (name, key), value in part.items():
            states.setdefault(name, {})[key] = value
    return states


class StoredState(Mapping[str, Any]):
    """A state dict that reads each value when it is looked up, so that a rank never loads the others' tensors."""

    def __init__(self, encoded: dict[str, Any], tensors: TensorReader) -> None:
        self._encoded, self._tensors = encoded, tensors

    def __getitem__(self, key: str) -> Any:
        return decode(self._encoded[key], self._tensors.read)

    def __iter__(self) -> Iterator[str]:
        return iter(self._encoded)

    def __len__(self) -> int:
        return len(self._encoded)
