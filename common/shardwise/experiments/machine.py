"""What this machine has for `tune`, and the watch on a trial's memory."""

from contextlib import suppress
from pathlib import Path

import psutil

from shardwise.utils.host import usable_cores

LIST_GPUS = """
import torch
kind = torch.cuda if torch.cuda.device_count() else torch.xpu
print("GPUs:", *(kind.get_device_properties(index).total_memory for index in range(kind.device_count())))
"""
"""A program for a child process, which prints each GPU's bytes."""

_MOST_CPU_RANKS = 4  # they share all cores out as threads, and each holds its own copy of Python and torch
_RESERVE = min(2**30, psutil.virtual_memory().total // 20)
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def cpu_ranks() -> int:
    return min(usable_cores(), _MOST_CPU_RANKS)


def free_host_memory() -> int:
    limits = [psutil.virtual_memory().available]
    for file in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(file).read_text()))
    return max(0, min(limits) - _RESERVE)


class MemoryWatch:
    """A host does not refuse memory as a GPU does: it swaps, or kills any process. So the trial is ended first."""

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
