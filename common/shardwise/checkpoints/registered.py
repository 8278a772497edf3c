"""State that a recipe registers: samplers, compression, recurrent state, and the like."""

from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any, Protocol

from torch import Tensor

from shardwise.checkpoints.encoding import decode, encode
from shardwise.checkpoints.tensors import TensorReader, TensorWriter
from shardwise.collectives import from_each_rank, rank


class Stateful(Protocol):
    """A checkpoint holds the union of the ranks' dicts, and every rank is offered all of it when the run resumes.

    A key that several ranks return is taken from the lowest. So state that differs between ranks goes under keys
    that differ, such as "worker3", and can be dealt out again to any number of ranks.
    """

    def state_dict(self) -> Mapping[str, Any]: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


def write_states(objects: Mapping[str, Stateful], writer: TensorWriter) -> dict[str, dict[str, Any]]:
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
    """Reads a value from disk when it is looked up, so that a rank never loads the other ranks' tensors."""

    def __init__(self, encoded: dict[str, Any], tensors: TensorReader) -> None:
        self._encoded, self._tensors = encoded, tensors

    def __getitem__(self, key: str) -> Any:
        return decode(self._encoded[key], self._tensors.read)

    def __iter__(self) -> Iterator[str]:
        return iter(self._encoded)

    def __len__(self) -> int:
        return len(self._encoded)
