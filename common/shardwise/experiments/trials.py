"""Launches a recipe for a few steps within a memory budget, and measures it."""

import re
import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import psutil
import yaml

from shardwise.errors import ShardwiseError
from shardwise.experiments.child import Ending, Watch, run_child
from shardwise.experiments.launcher import as_flags, backend_file, launch_command
from shardwise.run.folder import RunFolder
from shardwise.run.stopping import SignalWatch
from shardwise.utils.host import usable_cores

_FEWEST_STEPS, _MOST_STEPS, _SECONDS_OF_STEPS = 3, 100, 2.0
_OUT_OF_MEMORY = re.compile(r"out of memory|MemoryError|(can't|cannot) allocate|bad_alloc|ALLOC_FAILED", re.I)
_MEASURED = ("peak_memory_bytes", "samples_per_second", "accumulation", "batchnorm")
_OFF = ("log_with", "profile_steps", "stop_at_step", "time_limit", "checkpoint_every")


Verdict = Literal["fits", "too large", "refused"]

_LIST_GPUS = """
import torch
kind = torch.cuda if torch.cuda.device_count() else torch.xpu
print("GPUs:", *(kind.get_device_properties(index).total_memory for index in range(kind.device_count())))
"""
"""A program for a child process, which prints each GPU's bytes."""

_MOST_CPU_RANKS = 4  # they share all cores out as threads, and each holds its own copy of Python and torch
_RESERVE = min(2**30, psutil.virtual_memory().total // 20)
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class Choice:
    """A configuration that `tune` can try."""

    backend: str
    processes: int
    micro_batch_size: int

    def __str__(self) -> str:
        return f"{self.backend} on {self.processes} rank(s) with micro-batches of {self.micro_batch_size}"


@dataclass(frozen=True)
class Trial:
    """The outcome of trying one configuration."""

    choice: Choice
    verdict: Verdict
    note: str = ""
    peak_memory_bytes: int | None = None
    """Only of a trial that took all its steps, as is the speed."""
    samples_per_second: float | None = None
    accumulation: int | None = None
    batchnorm: bool = False

    @property
    def changes_result(self) -> bool:
        return self.batchnorm and self.accumulation != 1


class Interrupted(Exception):
    """A signal ended a trial."""


class Trials:
    """Launches the trials of one recipe, in a scratch folder."""

    def __init__(
        self,
        recipe: Path,
        flags: Sequence[str],
        memory: int | None,
        steps: int | None,
        folder: Path,
        signals: SignalWatch,
    ) -> None:
        self._recipe, self._flags, self._memory, self._steps = recipe, flags, memory, steps
        self._folder, self._signals = folder, signals
        self._is_first = True
        self.config = self._read_config()
        listed = re.search(r"^GPUs:(.*)", self._ask(["-c", _LIST_GPUS]), re.M)
        self.gpus = [int(size) for size in listed[1].split()] if listed else []
        self._host_memory = free_host_memory()

    def budget(self, processes: int) -> int:
        """Return the bytes that each of this many ranks may use."""
        return self._memory or (min(self.gpus) if self.gpus else self._host_memory // processes)

    def attempt(self, choice: Choice, to_the_end: bool = False) -> Trial:
        """Try a configuration. With `to_the_end` it may pass the budget, to show how much it needs."""
        is_first, self._is_first = self._is_first, False
        trial = self._launch(choice, to_the_end)
        if is_first and trial.verdict == "refused":  # its backend takes every option that the recipe was given
            raise ShardwiseError(trial.note)
        if self._steps is None and trial.samples_per_second:
            steps = int(_SECONDS_OF_STEPS * trial.samples_per_second / self.config["batch_size"])
            self._steps = max(_FEWEST_STEPS, min(steps, _MOST_STEPS))
            if trial.verdict == "fits" and self._steps > 2 * _FEWEST_STEPS:  # too short to have been timed well
                return self._launch(choice, to_the_end)
        return trial

    def _launch(self, choice: Choice, to_the_end: bool) -> Trial:
        run, budget = self._folder / "run", self.budget(choice.processes)
        options = {"micro_batch_size": choice.micro_batch_size, "trial_steps": self._steps or _FEWEST_STEPS}
        flags = [*self._flags, *as_flags([*options.items(), *dict.fromkeys(_OFF).items(), ("output", str(run))])]
        command = launch_command(backend_file(choice.backend), choice.processes, self._recipe, flags)
        ending = self._run(command, MemoryWatch(None if self.gpus or to_the_end else budget))
        summary = RunFolder(run).read_summary()
        shutil.rmtree(run, ignore_errors=True)
        return judge(choice, ending, summary, budget)

    def _read_config(self) -> dict[str, Any]:
        printed = self._ask([str(self._recipe), *self._flags, "--print_config"])
        # Warnings of the recipe's imports may surround it.
        found = re.search(r"^output:.*\n(?:(?:\w+:(?: .*)?|[ -] .*)\n)*", printed, re.M)
        try:
            config = yaml.safe_load(found[0]) if found else {}
        except yaml.YAMLError:
            config = {}
        if "trial_steps" not in config:
            raise ShardwiseError(f"{self._recipe} is not a recipe: it must call shardwise.run_recipe.")
        if config["batch_size"] < 1:
            raise ShardwiseError(f"batch_size must be positive, not {config['batch_size']}.")
        if config.get("deepspeed_config"):
            raise ShardwiseError("deepspeed_config chooses a backend, as tune does. Leave it out.")
        return dict(config)

    def _ask(self, arguments: list[str]) -> str:
        ending = self._run([sys.executable, *arguments])
        if ending.status:
            raise ShardwiseError(ending.cause or f"{self._recipe} could not start: {ending.output.strip()[-500:]}")
        return ending.output

    def _run(self, command: list[str], watch: Watch | None = None) -> Ending:
        def end_early(family: list[Any]) -> str | None:  # a trial has nothing to save
            return "interrupted" if self._signals.received else watch(family) if watch else None

        ending = run_child(command, self._folder / "output.log", self._signals, end_early)
        if self._signals.received:
            raise Interrupted
        return ending


def judge(choice: Choice, ending: Ending, summary: dict[str, Any], budget: int) -> Trial:
    """Decide from how a launch ended whether it fits, is too large, or was refused."""
    if ending.killed_for:
        return Trial(choice, "too large", f"{ending.killed_for}, and was ended")
    if not ending.status and summary.get("status") in ("stopped", "finished"):
        measured = {key: summary[key] for key in _MEASURED}
        if summary["peak_memory_bytes"] > budget:
            return Trial(choice, "too large", "over the budget", **measured)
        return Trial(choice, "fits", **measured)
    cause = ending.cause
    if _OUT_OF_MEMORY.search(cause or ending.output):
        return Trial(choice, "too large", "ran out of memory")
    if ending.status and (not cause or "lost contact with another rank" in cause):
        return Trial(choice, "too large", "was killed, most likely for its memory")
    return Trial(choice, "refused", cause or "The recipe ended without a summary.json.")


def cpu_ranks() -> int:
    """Return how many ranks to try on a machine without a GPU."""
    return min(usable_cores(), _MOST_CPU_RANKS)


def free_host_memory() -> int:
    """Return the bytes that trials may use together, within any container's limit."""
    limits = [psutil.virtual_memory().available]
    for file in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(file).read_text()))
    return max(0, min(limits) - _RESERVE)


class MemoryWatch:
    """Ends a trial that takes too much host memory. A host does not refuse it as a GPU does: it swaps, or kills."""

    def __init__(self, rank_limit: int | None) -> None:
        self._rank_limit, self._total_limit = rank_limit, free_host_memory()
        self._launcher: psutil.Process | None = None

    def __call__(self, family: list[psutil.Process]) -> str | None:
        if self._launcher is None:
            self._launcher = family[0]
            with suppress(OSError):  # ranks inherit it: should the kernel be quicker, it picks one of them
                Path(f"/proc/{family[0].pid}/oom_score_adj").write_text("1000")
        total = 0
        for process in family:
            with suppress(psutil.Error):
                memory = process.memory_info()
                if self._rank_limit and process != self._launcher and memory.rss > self._rank_limit:
                    return "passed the budget"
                if process == self._launcher or process.ppid() == self._launcher.pid:  # loaders share a rank's pages
                    total += memory.rss - getattr(memory, "shared", 0)
        if total > self._total_limit or psutil.virtual_memory().available < _RESERVE:
            return "would exhaust the machine's memory"
        return None
