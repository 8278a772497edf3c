"""Tensors stored as runs of elements, so that any division among ranks can read what any other wrote."""

from collections.abc import Iterable, Iterator, Sequence
from math import prod
from pathlib import Path
from typing import Any, TypedDict

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from shardwise.errors import ShardwiseError

FILE_BYTES = 128 * 2**20
"""The most data in one file, and so the most that saving or loading stages in memory."""


class Entry(TypedDict):
    """Where the pieces of one tensor are stored."""

    shape: list[int]
    dtype: str
    pieces: list[dict[str, Any]]
    """Each has a `file`, the `name` in it, and the `start` and `length` of its run."""


Index = dict[str, Entry]


class TensorWriter:
    """Writes one rank's runs into numbered safetensors files."""

    def __init__(self, folder: Path, rank: int, file_bytes: int = FILE_BYTES) -> None:
        self.index: Index = {}
        self.files: list[Path] = []
        self._folder, self._rank, self._file_bytes = folder, rank, file_bytes
        self._waiting: dict[str, Tensor] = {}
        self._waiting_bytes = 0

    def add(self, key: str, run: Tensor, shape: Sequence[int], start: int = 0) -> None:
        """Store `run` as the elements from `start` on, in row-major order, of a tensor of this shape."""
        entry = self.index[key] = Entry(shape=list(shape), dtype=str(run.dtype).removeprefix("torch."), pieces=[])
        for piece in run.detach().reshape(-1).split(self._file_bytes // run.element_size()) if run.numel() else ():
            if self._waiting_bytes + piece.nbytes > self._file_bytes:
                self.flush()
            name = f"{key}@{start}"
            # A copy, because safetensors refuses tensors that overlap, and runs are views of shared buffers.
            self._waiting[name] = piece.to("cpu", copy=True, memory_format=torch.contiguous_format)
            self._waiting_bytes += piece.nbytes
            entry["pieces"].append({"file": self._next_file.name, "name": name, "start": start, "length": len(piece)})
            start += len(piece)

    def flush(self) -> None:
        """Write the waiting pieces into the next file."""
        if self._waiting:
            try:
                save_file(self._waiting, self._next_file)
            except SafetensorError as error:  # how it reports a full disk
                raise OSError(str(error)) from error
            # safetensors writes for the owner alone. The folder's mode is what the umask allows.
            self._next_file.chmod(self._folder.stat().st_mode & 0o666)
            self.files.append(self._next_file)
            self._waiting, self._waiting_bytes = {}, 0

    @property
    def _next_file(self) -> Path:
        return self._folder / f"rank{self._rank:05}-{len(self.files):04}.safetensors"


def merge_indexes(indexes: Iterable[Index]) -> Index:
    """Join the ranks' indexes, and make sure that together they hold each element of each tensor once."""
    merged: Index = {}
    for index in indexes:
        for key, entry in index.items():
            merged.setdefault(key, {**entry, "pieces": []})["pieces"].extend(entry["pieces"])
    for key, entry in merged.items():
        entry["pieces"].sort(key=lambda piece: piece["start"])
        starts = [piece["start"] for piece in entry["pieces"]]
        ends = [piece["start"] + piece["length"] for piece in entry["pieces"]]
        if [*starts, prod(entry["shape"])] != [0, *ends]:
            raise RuntimeError(f"The ranks' parts of {key} do not make up the whole tensor.")
    return merged


class TensorReader:
    """Reads any range of a stored tensor's elements."""

    def __init__(self, folder: Path, index: Index) -> None:
        self.folder, self.index = folder, index

    @classmethod
    def of_model_file(cls, path: Path) -> "TensorReader":
        """Read a plain safetensors file as if it were a checkpoint's weights."""
        index: Index = {}
        try:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    tensor = file.get_tensor(name)  # mapped, not read
                    piece = {"file": path.name, "name": name, "start": 0, "length": tensor.numel()}
                    dtype = str(tensor.dtype).removeprefix("torch.")
                    index[f"model/{name}"] = Entry(shape=list(tensor.shape), dtype=dtype, pieces=[piece])
        except SafetensorError as error:
            raise ShardwiseError(f"{path} is not a whole safetensors file: {error}") from error
        return cls(path.parent, index)

    def dtype(self, key: str) -> torch.dtype:
        return getattr(torch, self.index[key]["dtype"])

    def runs(self, key: str, start: int, end: int) -> Iterator[Tensor]:
        """Yield the elements from `start` to `end`. Each run maps its file anew, which bounds the resident memory."""
        step = FILE_BYTES // self.dtype(key).itemsize
        for piece in self.index[key]["pieces"]:
            first, last = max(start - piece["start"], 0), min(end - piece["start"], piece["length"])
            for offset in range(first, last, step):
                with safe_open(self.folder / piece["file"], "pt") as file:
                    yield file.get_tensor(piece["name"]).reshape(-1)[offset : min(offset + step, last)]

    @torch.no_grad()
    def fill(self, target: Tensor, key: str, start: int = 0) -> None:
        """Overwrite `target` with the stored elements from `start` on."""
        staging = target.contiguous()
        flat, filled = staging.view(-1), 0
        for run in self.runs(key, start, start + len(flat)):
            flat[filled : filled + len(run)] = run
            filled += len(run)
        if filled != len(flat):
            raise ShardwiseError(f"{self.folder} holds only part of {key}.")
        if staging is not target:
            target.copy_(staging)

    def read(self, key: str) -> Tensor:
        tensor = torch.empty(self.index[key]["shape"], dtype=self.dtype(key))
        self.fill(tensor, key)
        return tensor
