"""Random crops, flips and cutouts for a whole batch, from a hash of each sample's number."""

from itertools import accumulate
from operator import mul

import torch
from torch import Tensor

_MULTIPLIERS = (0x9E3779B97F4A7C15 - 2**64, 0xBF58476D1CE4E5B9 - 2**64)  # SplitMix64's, as int64


class Augmentation:
    """For images of one shape. Each choice picks a row of a small table, so nothing returns to the host."""

    def __init__(self, height: int, width: int, padding: int, flip: bool, cutout: int, device: torch.device) -> None:
        self._moves, self._cuts = bool(padding or flip), bool(cutout)
        self._rows = (_windows(height, padding) * width)[:, :, None].to(device)
        columns = _windows(width, padding)
        self._columns = (torch.cat([columns, columns.flip(1)]) if flip else columns)[:, None].to(device)
        self._cut_rows = _spans(height, cutout)[:, None, :, None].to(device)
        self._cut_columns = _spans(width, cutout)[:, None, None].to(device)
        options = [len(self._rows), len(self._columns), height, width]
        self._options = torch.tensor(options, device=device)[:, None]
        self._place_values = torch.tensor([1, *accumulate(options[:-1], mul)], device=device)[:, None]
        self._multipliers = [torch.tensor(multiplier, device=device) for multiplier in _MULTIPLIERS]

    def choose(self, numbers: Tensor, key: int) -> tuple[Tensor, ...]:
        """The crop's top, its left with the flip, and the cutout's centre: digits of a hash. Products wrap around."""
        mixed = numbers ^ key
        for multiplier in self._multipliers:
            mixed *= multiplier
            mixed += mixed >> 32
        return (mixed // self._place_values % self._options).unbind()

    def move(self, images: Tensor, choices: tuple[Tensor, ...]) -> Tensor:
        """Pad, crop and flip in one pass."""
        if not self._moves:
            return images
        places = self._rows.index_select(0, choices[0]) + self._columns.index_select(0, choices[1])
        pixels = images.flatten(2)
        return pixels.gather(2, places.flatten(1)[:, None].expand_as(pixels)).view(images.shape)

    def cut(self, images: Tensor, choices: tuple[Tensor, ...]) -> None:
        """Zero a square in place. Its centre is any pixel, so it may overhang the edge."""
        if self._cuts:
            rows, columns = self._cut_rows.index_select(0, choices[2]), self._cut_columns.index_select(0, choices[3])
            images.masked_fill_(rows & columns, 0)


def _windows(length: int, padding: int) -> Tensor:
    """For each shift, the pixels that it shows. Those beyond an edge are reflected in it."""
    period = max(2 * length - 2, 1)
    places = (torch.arange(-padding, padding + 1)[:, None] + torch.arange(length)) % period
    return torch.minimum(places, period - places)


def _spans(length: int, side: int) -> Tensor:
    """For each centre, a mask of the pixels that a span of `side` covers."""
    offsets = torch.arange(length) - torch.arange(length)[:, None] + side // 2
    return (offsets >= 0) & (offsets < side)
