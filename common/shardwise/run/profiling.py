"""A torch.profiler trace of a few steps, one file a rank."""

import logging
import os
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity

from shardwise.collectives import rank

_STEPS_TO_WARM_UP = 2

logger = logging.getLogger(__name__)


class Profiling:
    """Leaves out a launch's first steps, which compile and allocate."""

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
