"""Makes a rank's part of a batch, also where the collate function looks at the whole batch.

A layout says where the samples are in a collated batch. It has the batch's nesting, with the samples' dimension
in place of each tensor, array or list of samples, and None in place of a value that all samples share.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from shardwise.accelerator.loading.generators import find_generators, get_states, set_states
from shardwise.errors import ShardwiseError
from shardwise.utils.seeding import random_state, seed_host

_PROBED_BATCHES, _PROBED_SAMPLES = 2, 32
_DATA = (Tensor, np.ndarray, Number, str)

Read = Callable[[Sequence[int]], Any]
"""Returns what the collate function takes, given places in the batch."""


class Collator:
    """Returns slices of whole collated batches, such as those padded to their longest sample or mixed up.

    It collates a rank's samples alone if the first batches show that this gives the same, or if there is no way to
    slice. It reseeds the global generators, so call it inside `forked_rng`.
    """

    def __init__(self, collate: Callable[[Any], Any], is_row_wise: bool) -> None:
        self._collate, self.is_row_wise = collate, is_row_wise
        self._layout: Any = None
        self._can_slice: bool | None = None
        self._whole: tuple[int, Any] | None = None
        self.probe_again()

    def probe_again(self) -> None:
        """Forget whether the function works row by row: a script may switch on mixup in a later epoch."""
        self._matches, self._batches, self._samples = True, 0, 0
        self._row_shapes: Any = None

    def part(self, read: Read, size: int, places: range, seed: int) -> Any:
        """Return the samples at `places` of a batch of `size` samples. `seed` is the batch's own."""
        if self.is_row_wise:
            return self._collate(read(places))
        if len(places) == size:
            return _seeded(self._collate, read, places, seed)
        if self._can_slice is None:
            self._find_layout(read, size, seed)
        if not self._can_slice:
            return _seeded(self._collate, read, places, seed + places[0])
        is_probed = self._batches >= _PROBED_BATCHES and self._samples >= _PROBED_SAMPLES
        if self._matches and is_probed:
            own = _seeded(self._collate, read, places, seed)
            if _shapes(_slice(own, self._layout, len(places), range(1))) == self._row_shapes:
                return own
            self._matches = False  # the first batches only happened to need no padding
        if self._whole is None or self._whole[0] != seed:
            rows = self._rows_alone(read, size, seed) if self._matches else None
            self._whole = seed, _seeded(self._collate, read, range(size), seed)
            self._compare(rows, self._whole[1], size, seed)
        return _slice(self._whole[1], self._layout, size, places)

    def _try(self, read: Read, places: Sequence[int], seed: int) -> Any:
        """Collate copies, and leave the function's own state as it was. Return None if it raises."""
        generators = find_generators(collate=self._collate)
        before = get_states(generators)
        try:
            seed_host(seed)
            samples = read(places)
            return copy.copy(self._collate)([*map(copy.deepcopy, samples)] if type(samples) is list else samples)
        except Exception:  # it need not accept a batch that the script never makes
            return None
        finally:
            set_states(generators, before)

    def _find_layout(self, read: Read, size: int, seed: int) -> None:
        once, twice = (self._try(read, [*range(size)] * times, seed) for times in (1, 2))
        try:
            self._layout = _layout(once, twice, size)
        except _NoLayoutError:
            self._layout = None
        self._can_slice = self._layout is not None

    def _rows_alone(self, read: Read, size: int, seed: int) -> list[Any] | None:
        if find_generators(collate=self._collate):
            return None
        return [self._try(read, [place], seed) for place in range(size)]

    def _compare(self, alone: list[Any] | None, whole: Any, size: int, seed: int) -> None:
        if alone is None:
            self._matches = False
            return
        after = digest(random_state(torch.device("cpu")))
        seed_host(seed)
        rows = [_slice(whole, self._layout, size, range(place, place + 1)) for place in range(size)]
        shapes = _shapes(rows[0])
        self._matches = (
            after == digest(random_state(torch.device("cpu")))
            and digest(rows) == digest(alone)
            and self._row_shapes in (None, shapes)
        )
        self._row_shapes, self._batches, self._samples = shapes, self._batches + 1, self._samples + size


def _seeded(collate: Callable[[Any], Any], read: Read, places: Sequence[int], seed: int) -> Any:
    seed_host(seed)
    return collate(read(places))


class _NoLayoutError(Exception):
    """The batch is no stack of samples: a graph, a packed sequence or an object of the script's own."""


def _layout(once: Any, twice: Any, size: int) -> Any:
    """Return a batch's layout, from what changes when each of its samples is given twice."""
    if type(once) is not type(twice):
        raise _NoLayoutError
    if isinstance(once, Mapping) and once.keys() == twice.keys():
        return {key: _layout(once[key], twice[key], size) for key in once}
    if isinstance(once, list | tuple):
        if len(once) == len(twice):
            return [_layout(*pair, size) for pair in zip(once, twice, strict=True)]
        if (len(once), len(twice)) == (size, 2 * size):
            return 0
    elif once is None or isinstance(once, str | bytes):
        return None
    elif isinstance(once, Number | np.ndarray) or (
        isinstance(once, Tensor) and once.layout == torch.strided and not once.is_nested
    ):
        shapes = np.shape(once), np.shape(twice)  # type: ignore[arg-type]
        grown = {dim: pair for dim, pair in enumerate(zip(*shapes, strict=False)) if pair[0] != pair[1]}
        if list(grown.values()) == [(size, 2 * size)]:
            return next(iter(grown))
        # A value that doubles is a count or a sum over the batch, which would be wrong for a slice.
        if not grown and not (np.asarray(once != 0).any() and np.asarray(twice == once * 2).all()):  # type: ignore[operator]
            return None
    raise _NoLayoutError


def _slice(batch: Any, layout: Any, size: int, places: range) -> Any:
    if layout is None:
        return batch.clone() if isinstance(batch, Tensor) else batch
    if isinstance(layout, dict) and isinstance(batch, Mapping) and layout.keys() == batch.keys():
        part: Any = copy.copy(batch)
        part.update({key: _slice(batch[key], layout[key], size, places) for key in layout})
        return part
    if isinstance(layout, list) and isinstance(batch, list | tuple) and len(layout) == len(batch):
        items = [_slice(*pair, size, places) for pair in zip(batch, layout, strict=True)]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if layout == 0 and isinstance(batch, list | tuple) and len(batch) == size:
        return batch[places.start : places.stop]
    if isinstance(layout, int) and getattr(batch, "shape", ())[layout : layout + 1] == (size,):
        rows = batch[(slice(None),) * layout + (slice(places.start, places.stop),)]
        return rows.clone(memory_format=torch.contiguous_format) if isinstance(rows, Tensor) else rows.copy()
    raise ShardwiseError(
        f"The collate_fn did not return one row for each of {size} samples in the form of its first batch, so the "
        "batch cannot be divided. If it drops samples, filter the data set instead."
    )


def _shapes(value: Any) -> Any:
    if isinstance(value, Mapping):
        return _shapes(list(value.values()))
    return [*map(_shapes, value)] if isinstance(value, list | tuple) else getattr(value, "shape", None)


def digest(value: Any) -> int:
    """Return a hash of nested tensors, arrays and plain values that is the same in every process."""
    hashed, left = xxhash.xxh3_64(), [value]
    while left:
        item = left.pop()
        if isinstance(item, Tensor) and item.layout == torch.strided and not item.is_nested:
            hashed.update(str(item.shape).encode())
            hashed.update(
                item.detach()
                .cpu()
                .flatten()
                .clone(memory_format=torch.contiguous_format)
                .view(torch.uint8)
                .numpy()
                .data
            )
        elif isinstance(item, Mapping):
            left += [item[key] for key in sorted(item, key=str)]
        elif isinstance(item, list | tuple) and not {*map(type, item)} <= {int, float, str}:
            left += item
        elif isinstance(item, list | tuple | Number | str | bytes):
            hashed.update(repr(item).encode())
        elif hasattr(item, "tobytes"):  # arrays and images
            hashed.update(item.tobytes() if getattr(item, "dtype", None) != "O" else b"")
        elif type(item).__module__ != "builtins":
            left += [field for field in getattr(item, "__dict__", {}).values() if isinstance(field, _DATA)]
    return hashed.intdigest()
