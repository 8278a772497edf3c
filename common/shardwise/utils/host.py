"""This process's cores, allocator and garbage collector. It imports no torch."""

import atexit
import ctypes
import gc
import os
import platform

import psutil

_paused = False

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_KEPT_BLOCK = 64 * 2**20


def usable_cores(pid: int = 0) -> int:
    """Count the physical cores that a process may run on; by default, this one."""
    allowed = len(os.sched_getaffinity(pid)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def local_ranks() -> int:
    """Return the number of ranks on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", os.environ.get("LOCAL_SIZE", 1)))


def before_heavy_imports() -> None:
    """Pause the garbage collector, which would take a quarter of the imports' time and find nothing."""
    global _paused
    _paused = gc.isenabled()
    gc.disable()


def after_heavy_imports() -> None:
    """Resume the garbage collector, and exempt the objects made so far from it."""
    global _paused
    if _paused:
        _paused = False
        gc.freeze()
        atexit.register(gc.unfreeze)  # or Triton's bindings report all that was frozen as leaked
        gc.enable()


def tune_allocator() -> None:
    """Have glibc keep freed blocks, which it would return to the kernel for every step to fault in again.

    Keeping the largest ones too fragments the heap, and doubles a sharded model's memory. Huge pages make those cheap.
    """
    if platform.libc_ver()[0] == "glibc":
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch reads it when it first allocates
        libc = ctypes.CDLL(None)
        if not libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT_BLOCK):
            libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT_BLOCK // 2)  # the most that glibc before 2.35 accepts
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
