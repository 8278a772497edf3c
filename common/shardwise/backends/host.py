"""This process's share of the machine: threads and memory."""

import ctypes
import os
import platform
import resource
import sys
from pathlib import Path

import psutil
import torch

from shardwise.backends.cluster import has_variable
from shardwise.backends.launcher import Launcher
from shardwise.cores import local_ranks, usable_cores

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_KEPT_BLOCK = 64 * 2**20


def share_cores(launcher: Launcher) -> None:
    """Launchers give every rank one thread. Share the cores out instead, unless the user chose a number."""
    chooser = launcher.outermost if launcher.sets_threads else psutil.Process()
    if has_variable(chooser, "OMP_NUM_THREADS") or launcher.stated("num_cpu_threads_per_process"):
        return
    # mpirun and srun may have bound this rank to its share already.
    torch.set_num_threads(max(1, min(usable_cores(), usable_cores(launcher.outermost.pid) // local_ranks())))


def tune_allocator() -> None:
    """glibc returns blocks to the kernel when they are freed, so every step would fault them in again.

    Keeping the largest ones too fragments the heap, and doubles a sharded model's memory. Huge pages make those cheap.
    """
    if platform.libc_ver()[0] == "glibc":
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch reads it when it first allocates
        libc = ctypes.CDLL(None)
        if not libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT_BLOCK):
            libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT_BLOCK // 2)  # the most that glibc before 2.35 accepts
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def peak_memory_bytes(device: torch.device) -> int:
    """The most that this rank has allocated on its GPU or, on a CPU, held resident."""
    if device.type != "cpu":
        return torch.accelerator.max_memory_allocated(device)
    if sys.platform == "linux":  # where getrusage would count the parent's peak too
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
