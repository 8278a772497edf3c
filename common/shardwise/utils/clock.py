"""Time per phase of a run."""

import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


class PhaseClock:
    """Charges the time between two calls of `enter` to the phase that the first named.

    On a GPU the marks are stream events, read once they have passed, so timing never waits for the device.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._seconds: dict[str, float] = defaultdict(float)
        self._marks: deque[tuple[str, Any]] = deque()
        self.enter("other")

    def enter(self, phase: str) -> None:
        """Charge the time from now on to `phase`."""
        if self._device.type == "cpu":
            now: Any = time.perf_counter()
        else:
            now = torch.Event(self._device, enable_timing=True)
            now.record()
        self._marks.append((phase, now))
        while len(self._marks) > 1 and (self._device.type == "cpu" or self._marks[1][1].query()):
            (name, start), end = self._marks.popleft(), self._marks[0][1]
            self._seconds[name] += end - start if self._device.type == "cpu" else start.elapsed_time(end) / 1000

    @contextmanager
    def during(self, phase: str) -> Iterator[None]:
        """Enter a phase, and go back to the present one afterwards."""
        outer = self.phase
        self.enter(phase)
        yield
        self.enter(outer)

    @property
    def phase(self) -> str:
        return self._marks[-1][0]

    @property
    def seconds(self) -> dict[str, float]:
        return dict(self._seconds)
