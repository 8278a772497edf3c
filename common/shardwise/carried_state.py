"""A recurrent network's hidden state, carried from one window of a text stream to the next."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.distributed.collectives import rank


class CarriedState:
    """The hidden state of each stream, so that a checkpoint can hand the streams to other ranks.

    With `carries` off it stays zero.
    """

    def __init__(self, streams: int, shape: Sequence[int], device: torch.device, carries: bool = True) -> None:
        self._values = torch.zeros(streams, *shape, device=device)
        self._windows = torch.zeros(streams, dtype=torch.int64, device=device)
        self._carries = carries

    def __getitem__(self, streams: Tensor) -> Tensor:
        return self._values[streams]

    def keep(self, streams: Tensor, values: Tensor, count: int) -> None:
        """Store the new state of the first `count` streams. A dummy batch passes 0."""
        if self._carries:
            self._values[streams[:count]] = values[:count]
            self._windows[streams[:count]] += 1

    def reset(self) -> None:
        """Zero the state, as at the start of an epoch."""
        self._values.zero_()
        self._windows.zero_()

    def state_dict(self) -> dict[str, Any]:
        return {f"rank{rank()}": {"values": self._values, "windows": self._windows}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load each stream's state from the rank that had read furthest in it."""
        parts = list(state.values())
        windows, furthest = torch.stack([part["windows"] for part in parts]).max(0)
        self._windows.copy_(windows)
        self._values.copy_(torch.stack([part["values"] for part in parts])[furthest, torch.arange(len(windows))])
