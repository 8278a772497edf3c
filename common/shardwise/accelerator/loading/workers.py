"""A DataLoader's worker processes, started quickly and kept alive through the signals that ask a run to save."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

# Terminals and launchers send these to a rank's children too, which it needs until it has saved.
_STOP_SIGNALS = {signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP} if sys.platform == "linux" else set()


class WorkerPool:
    """Runs passes through a new DataLoader that has the worker settings of a script's own, `like`."""

    def __init__(self, like: DataLoader, device: torch.device | None, **arguments: Any) -> None:
        self._is_reading = False
        self._new_loader = partial(
            DataLoader,
            num_workers=like.num_workers,
            prefetch_factor=like.prefetch_factor,
            multiprocessing_context=like.multiprocessing_context or (_start_method() if like.num_workers else None),
            timeout=like.timeout,
            pin_memory=like.pin_memory if device is None else device.type != "cpu",
            worker_init_fn=partial(_start_worker, like.worker_init_fn, os.getpid()),
            **arguments,
        )
        self._is_persistent = like.persistent_workers
        self._loader: DataLoader | None = None
        self._requests = _Requests()

    def read(self, requests: Iterable[Any] | None = None, generator: torch.Generator | None = None) -> Iterator[Any]:
        """Yield `dataset[request]` for each request or, without any, a stream's batches. `generator` seeds workers."""
        generator = generator or torch.Generator()  # or starting a pass would draw from the stream that dropout uses
        if self._is_reading or not self._is_persistent:  # a pass within a pass cannot share its workers
            yield from _start(self._new_loader(sampler=requests, generator=generator))
            return
        if self._loader is None:
            sampler = None if requests is None else self._requests
            self._loader = self._new_loader(sampler=sampler, generator=generator, persistent_workers=True)
        self._requests.current, self._is_reading = requests or (), True
        try:
            yield from _start(self._loader)
        finally:
            self._is_reading = False


class _Requests:
    """A sampler that can be refilled, since a DataLoader's cannot be replaced."""

    current: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.current)


def _start_method() -> str | None:
    """Choose fork on Linux, unless the script chose spawn. Under forkserver, workers would import torch anew."""
    chosen = multiprocessing.get_start_method(allow_none=True)
    return "fork" if sys.platform == "linux" and chosen in (None, "forkserver") else chosen


def _start(loader: DataLoader) -> Iterator[Any]:
    """Start the workers with the stop signals blocked. They inherit that, so no such signal can end them."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS if loader.num_workers else ())
    try:
        return iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _start_worker(user_init: Callable[[int], None] | None, rank_pid: int, worker: int) -> None:
    def obey_the_rank_alone() -> None:
        while signal.sigwaitinfo(_STOP_SIGNALS).si_pid != rank_pid:
            pass
        os._exit(0)

    if _STOP_SIGNALS:
        threading.Thread(target=obey_the_rank_alone, daemon=True).start()
    if user_init:
        user_init(worker)


def unchanged(batch: Any) -> Any:
    return batch
