"""Images ready to be sampled: pixels in memory, or files that are decoded as they are asked for."""

import os
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

from shardwise.data.images.pixels import Encoded, decode
from shardwise.data.images.source import Split


@dataclass(frozen=True)
class Prepared:
    """The splits that the source has, before any is held out."""

    classes: list[str]
    images: dict[Split, np.ndarray]
    """uint8 [N,C,side,side] or, if `streamed`, the files' paths."""
    labels: dict[Split, np.ndarray]
    channels: int
    side: int
    digest: str
    streamed: bool = False

    def dataset(self, split: Split, rows: np.ndarray) -> "TensorDataset | Streamed":
        images, labels = self.images[split][rows], torch.from_numpy(self.labels[split][rows])
        if self.streamed:
            return Streamed(images, labels, self.channels, self.side)
        return TensorDataset(torch.from_numpy(images), labels, torch.arange(len(rows)))


class Streamed(Dataset):
    """`paths` is an array of bytes: a worker would copy a list's pages just by counting references to its items."""

    def __init__(self, paths: np.ndarray, labels: Tensor, channels: int, side: int) -> None:
        self._paths, self._labels, self._channels, self._side = paths, labels, channels, side

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor, Tensor]:
        pixels = decode(Encoded(os.fsdecode(self._paths[index])), self._channels, self._side)
        return torch.from_numpy(pixels.copy()), self._labels[index], torch.tensor(index)
