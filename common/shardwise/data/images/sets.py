"""Images ready to be sampled: pixels in memory, or files that are decoded as they are asked for."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from math import prod
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

from shardwise.data.images.pixels import Encoded, decode
from shardwise.data.splits import Split

GATHERED_BYTES = 16 << 20


class Stored:
    """A file of uint8 [N,C,side,side], from which rows are copied."""

    def __init__(self, path: Path, shape: tuple[int, ...]) -> None:
        self._path, self._shape = path, shape
        self._mapped()  # fails now if the file is short

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        images = np.empty((len(rows), *self._shape[1:]), np.uint8)
        step = max(1, GATHERED_BYTES // prod(self._shape[1:]))
        for start in range(0, len(rows), step):
            # Mapped anew, or the file's pages would stay resident beside their copy.
            images[start : start + step] = self._mapped()[rows[start : start + step]]
        return images

    def _mapped(self) -> np.ndarray:
        return np.memmap(self._path, mode="r", shape=self._shape)


@dataclass(frozen=True)
class Prepared:
    """The splits that the source has, before any is held out."""

    classes: list[str]
    images: Mapping[Split, np.ndarray | Stored]
    """uint8 [N,C,side,side] or, if `streamed`, the files' paths."""
    labels: dict[Split, np.ndarray]
    channels: int
    side: int
    digest: str
    streamed: bool = False
    whites: dict[str, float] = field(default_factory=dict)

    def dataset(self, split: Split, rows: np.ndarray) -> "TensorDataset | Streamed":
        images, labels = self.images[split][rows], torch.from_numpy(self.labels[split][rows])
        if self.streamed:
            return Streamed(images, labels, self.channels, self.side, self.whites)
        return TensorDataset(torch.from_numpy(images), labels, torch.arange(len(rows)))


class Streamed(Dataset):
    """`paths` is an array of bytes: a worker would copy a list's pages just by counting references to its items."""

    def __init__(self, paths: np.ndarray, labels: Tensor, channels: int, side: int, whites: dict[str, float]) -> None:
        self._paths, self._labels, self._channels, self._side, self._whites = paths, labels, channels, side, whites

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor, Tensor]:
        pixels = decode(Encoded(os.fsdecode(self._paths[index])), self._channels, self._side, self._whites)
        return torch.from_numpy(pixels.copy()), self._labels[index], torch.tensor(index)
