"""Brings batches to a GPU without making it wait: by copies beside its work, or from a data set that it holds."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor
from torch.utils.data import TensorDataset

from shardwise.accelerator.loading.collating import digest

_BYTES_WORTH_A_STREAM = 2**22
_RESIDENT_SHARE = 1 / 64  # of the card's memory

_verdicts: dict[str, bool] = {}

logger = logging.getLogger(__name__)


def to_device(data: Any, device: torch.device) -> Any:
    """Start copying a batch. The host runs a step ahead, so on a stream of its own the copy overlaps that step."""
    parts = _parts(data)
    is_flat = all(type(part) is Tensor and part.is_cpu and part.layout == torch.strided for part in parts)
    if device.type != "cuda" or not is_flat or sum(part.nbytes for part in parts) < _BYTES_WORTH_A_STREAM:
        return send_to_device(data, device, True)
    computing, copying = torch.cuda.current_stream(device), _copy_stream(device)
    with torch.cuda.stream(copying):
        moved = send_to_device(data, device, True)
    computing.wait_stream(copying)
    for part in _parts(moved):
        part.record_stream(computing)  # or a later copy could take its memory while the step reads it
    return moved if _is_trusted("a copy stream", _parts(moved), lambda: parts) else send_to_device(data, device, True)


def _is_trusted(way: str, batch: Sequence[Tensor], on_host: Callable[[], Sequence[Tensor]]) -> bool:
    """Return whether the first batch that this process brought in that way had the host's bytes."""
    if way not in _verdicts:
        pairs = zip(batch, on_host(), strict=True)
        _verdicts[way] = all(digest(ours) == digest(theirs) for ours, theirs in pairs)
        if not _verdicts[way]:
            logger.warning("A batch reached the GPU changed through %s, which is not used from now on.", way)
    return _verdicts[way]


def _parts(data: Any) -> Sequence[Any]:
    return list(data.values()) if isinstance(data, Mapping) else data if isinstance(data, list | tuple) else [data]


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def read_rows(dataset: TensorDataset, batches: Iterable[Sequence[int]], device: torch.device | None) -> Iterator[Any]:
    """Yield a pass over a TensorDataset, with one indexing operation for each tensor and batch.

    A GPU gets a copy of a small data set for the pass, unless the script changes the tensors as it goes. It does so
    at the second batch, since a script may start a pass only to take one.
    """
    gpu = device if device and device.type == "cuda" else None
    copies: list[Tensor] = []
    copied: list[tuple[int, int]] = []
    for number, rows in enumerate(batches):
        if gpu and number == 1 and _fits(dataset.tensors, gpu):
            copied, copies = _versions(dataset), [tensor.to(gpu, non_blocking=True) for tensor in dataset.tensors]
        if copies and copied == _versions(dataset):
            places = torch.as_tensor(rows).pin_memory().to(gpu, non_blocking=True)
            batch = [tensor[places] for tensor in copies]
            if _is_trusted("its copy of the data set", batch, partial(_on_host, dataset, rows)):
                yield batch
                continue
        pins = device is not None and device.type != "cpu"
        yield [part.pin_memory() if pins and part.is_cpu else part for part in _on_host(dataset, rows)]


def _on_host(dataset: TensorDataset, rows: Sequence[int]) -> Sequence[Tensor]:
    return dataset[torch.as_tensor(rows)]


def _fits(tensors: Sequence[Tensor], gpu: torch.device) -> bool:
    is_plain = all(type(t) is Tensor and t.is_cpu and not (t.requires_grad or t.is_inference()) for t in tensors)
    limit = _RESIDENT_SHARE * torch.cuda.get_device_properties(gpu).total_memory
    return is_plain and sum(tensor.nbytes for tensor in tensors) <= limit


def _versions(dataset: TensorDataset) -> list[tuple[int, int]]:
    return [(id(tensor), tensor._version) for tensor in dataset.tensors]
