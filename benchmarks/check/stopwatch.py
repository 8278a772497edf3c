"""Times training steps in turn with other processes. As a script, it runs the given recipe under the stopwatch."""

import json
import os
import runpy
import statistics
import sys
import time
from pathlib import Path

import torch

from shardwise.run.summary import peak_memory_bytes
from shardwise.run.timing import StepTimer

_WARM_UP_STEPS, _STEPS_TO_SETTLE, _LAPS, _STEPS_A_LAP = 6, 2, 3, 3


class Stopwatch:
    """Waits for leave to warm up and for leave to be timed, writes the median speed of three laps, and exits.

    It waits by making the file NAME.waiting in `folder`, until NAME.go is there.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._gpu = folder, torch.cuda.is_available()
        self._rates: list[float] = []
        self._steps = self._lap_steps = self._lap_samples = 0
        self._wait("warm_up")
        self._began = self._lap_began = self._now()

    def step(self, samples: int) -> None:
        """Count a step that has just been taken."""
        self._steps += 1
        if self._steps == _WARM_UP_STEPS:
            self._warm_up_seconds = self._now() - self._began
            torch.cuda.empty_cache()
            self._wait("timing")
        if self._steps <= _WARM_UP_STEPS + _STEPS_TO_SETTLE:
            self._lap_began = self._now()
            return
        self._lap_steps, self._lap_samples = self._lap_steps + 1, self._lap_samples + samples
        if self._lap_steps >= _STEPS_A_LAP and time.perf_counter() - self._lap_began >= 0.4 * self._gpu:
            now = self._now()
            self._rates.append(self._lap_samples / (now - self._lap_began))
            self._lap_began, self._lap_steps, self._lap_samples = now, 0, 0
        if len(self._rates) == _LAPS:
            result = {
                "samples_per_second": statistics.median(self._rates),
                "laps": self._rates,
                "warm_up_seconds": self._warm_up_seconds,
                "peak_memory_bytes": peak_memory_bytes(torch.device("cuda" if self._gpu else "cpu")),
            }
            (self._folder / "speed.json").write_text(json.dumps(result))
            sys.stdout.flush()
            os._exit(0)

    def _now(self) -> float:
        if self._gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    def _wait(self, name: str) -> None:
        (self._folder / f"{name}.waiting").touch()
        while not (self._folder / f"{name}.go").exists():
            time.sleep(0.05)


def time_recipe(folder: Path, command: list[str]) -> None:
    """Run a recipe as it is, with a stopwatch beside the run's own timer."""
    watch = None
    start_step, end_step = StepTimer.start_step, StepTimer.end_step

    def start(timer: StepTimer) -> None:
        nonlocal watch
        watch = watch or Stopwatch(folder)
        start_step(timer)

    def end(timer: StepTimer, trained_samples: int = 0) -> None:
        end_step(timer, trained_samples)
        assert watch
        watch.step(trained_samples)
        start_step(timer)  # or the wait would count as a slow step

    StepTimer.start_step, StepTimer.end_step = start, end  # type: ignore[method-assign, assignment]
    sys.argv = [*command, "--epochs=1", "--epoch_steps=1000000", f"--output={folder / 'run'}"]
    runpy.run_path(command[0], run_name="__main__")


if __name__ == "__main__":
    time_recipe(Path(sys.argv[1]), sys.argv[2:])
