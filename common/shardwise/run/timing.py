"""Times and profiles a run's steps."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity

from shardwise.config import RunConfig
from shardwise.distributed import traffic
from shardwise.distributed.collectives import rank

_SLOW_STEP_SECONDS = 0.5
_SECONDS_TO_EXIT = 3
_ASSUMED_BYTES_PER_SECOND = 200e6
_STEPS_TO_WARM_UP = 2

logger = logging.getLogger(__name__)


class StepTimer:
    """Times steps and saves, to give the run's speed and to say when a checkpoint is due or time runs out."""

    def __init__(self, config: RunConfig, launched_at: float, checkpoint_bytes: int, first_steps: int = 1) -> None:
        self._deadline = launched_at + float(config.time_limit or "inf")
        self._checkpoint_interval = 60 * config.checkpoint_minutes
        self._save_seconds = checkpoint_bytes / _ASSUMED_BYTES_PER_SECOND  # until a save has been timed
        self._saved_at = self._step_started = time.monotonic()
        self._steps: list[tuple[int, float]] = []  # samples and seconds: of the first steps, and of all the others
        self._first_steps_left = first_steps
        self._last_seconds = 0.0
        self._sent_before_step = 0
        self.bytes_sent_per_step: int | None = None
        """In the latest training step, since the first ones of a compressed run are not compressed."""

    def start_step(self) -> None:
        self._step_started, self._sent_before_step = time.monotonic(), traffic.bytes_sent()

    def end_step(self, trained_samples: int = 0) -> None:
        self._last_seconds = time.monotonic() - self._step_started
        if trained_samples:
            self.bytes_sent_per_step = traffic.bytes_sent() - self._sent_before_step
            is_new_group = not self._steps or self._first_steps_left == 0
            samples, seconds = (0, 0.0) if is_new_group else self._steps.pop()
            self._first_steps_left -= 1
            self._steps.append((samples + trained_samples, seconds + self._last_seconds))
        self.start_step()

    @contextmanager
    def saving(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._saved_at = self._step_started = time.monotonic()
        self._save_seconds = self._saved_at - started

    @property
    def samples_per_second(self) -> float | None:
        """The speed without the first steps, which compile, allocate and capture, unless there are no others."""
        return self._steps[-1][0] / self._steps[-1][1] if self._steps else None

    @property
    def slow_step(self) -> bool:
        return self._last_seconds > _SLOW_STEP_SECONDS

    @property
    def checkpoint_due(self) -> bool:
        return time.monotonic() + 2 * self._last_seconds >= self._saved_at + self._checkpoint_interval

    @property
    def out_of_time(self) -> bool:
        return time.time() + 2 * (self._last_seconds + self._save_seconds) + _SECONDS_TO_EXIT >= self._deadline


class Profiling:
    """Writes a torch.profiler trace of `steps` steps, after a launch's first ones, which compile and allocate."""

    def __init__(self, steps: int | None, folder: Path, device: torch.device) -> None:
        self._steps, self._path, self._done = steps, folder / f"profile/rank{rank()}.pt.trace.json", 0
        self._activities = list(dict.fromkeys([ProfilerActivity.CPU, getattr(ProfilerActivity, device.type.upper())]))
        self._profiler: torch.profiler.profile | None = None

    def end_step(self) -> None:
        self._done += 1
        if self._steps and self._done == _STEPS_TO_WARM_UP:
            os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it prints its steps, and an error if there is no GPU
            self._profiler = torch.profiler.profile(activities=self._activities, record_shapes=True)
            self._profiler.start()
        elif self._steps and self._done == _STEPS_TO_WARM_UP + self._steps:
            self.close()

    def close(self) -> None:
        if self._profiler:
            self._profiler.stop()
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._profiler.export_chrome_trace(str(self._path))
            logger.info("The profile is in %s. Open it in Perfetto or chrome://tracing.", self._path.parent)
        elif self._steps:
            logger.warning("Nothing was profiled: that starts after %d steps.", _STEPS_TO_WARM_UP)
        self._profiler = self._steps = None
