"""Reasons to stop before the end: signals, and a launcher or a rank that has died."""

import os
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import NoReturn, Self

from shardwise.launch.launcher import Launcher, has_ended
from shardwise.utils.host import local_ranks

EXIT_INTERRUPTED = os.EX_TEMPFAIL
"""75: the run saved a checkpoint and is not finished. The same command carries on."""

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)
_SECONDS_TO_SAVE_AS_AN_ORPHAN = 600
_SECONDS_TO_NOTICE_A_DEAD_RANK = 10

BEFORE_ABANDONING: list[Callable[[], None]] = []
"""Called from another thread, when this rank is about to be ended while it waits for one that has died."""


class Stop(SystemExit):
    """An exception that leaves the recipe's loops, raised on all ranks at once."""

    def __init__(self, status: str, code: int) -> None:
        super().__init__(code)
        self.status = status


class SignalWatch:
    """Notes stop signals, to be acted on at a safe moment. As a context manager, it restores the handlers on exit.

    A second Ctrl-C sets `insists` and, with `interrupts`, raises KeyboardInterrupt.
    """

    def __init__(self, interrupts: bool = True) -> None:
        self.first = 0
        """The number of the first signal."""
        self.insists = False
        self._interrupts, self._first_at = interrupts, 0.0
        self._before = {
            number: signal.signal(number, self._note)
            for number in _SIGNALS
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN  # as nohup leaves it
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    @property
    def received(self) -> bool:
        return bool(self.first)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if not self.first:
            self.first, self._first_at = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._first_at > 1:  # sooner, it is a launcher's echo
            self.insists = True
            if self._interrupts:
                raise KeyboardInterrupt


def follow_launcher(launcher: Launcher) -> None:
    """Treat the launcher's death as SIGTERM.

    SIGUSR1 kills every launcher and SIGTERM kills DeepSpeed's, and their workers would train on as orphans.
    """
    if launcher.died_before_it_was_seen():
        os._exit(EXIT_INTERRUPTED)

    def watch() -> None:
        while not launcher.is_gone():
            time.sleep(0.25)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(_SECONDS_TO_SAVE_AS_AN_ORPHAN)
        os._exit(1)

    if launcher.processes:
        threading.Thread(target=watch, name="follow-launcher", daemon=True).start()


def another_rank_ends(launcher: Launcher, seconds: float) -> bool:
    """Wait up to `seconds` for a rank on this machine to exit. Most launchers then end the rest; mpirun does not."""
    deadline = time.monotonic() + seconds
    while len(launcher.workers()) >= local_ranks() or not launcher.processes:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)
    return True


def lost_contact(peer: str = "another rank") -> str:
    """Return the message for a rank whose peer has gone."""
    return (
        f"Rank {os.environ.get('RANK', 0)} lost contact with {peer}, which has died or been cut off. "
        "The same --output resumes from the last checkpoint."
    )


def abandon() -> NoReturn:
    """End this rank from another thread."""
    try:
        for action in BEFORE_ABANDONING:
            action()
    finally:
        os._exit(1)


def follow_other_ranks(launcher: Launcher, done: threading.Event) -> None:
    """Exit soon after a rank on this machine has died, unless `done` is set.

    gloo raises then, but NCCL waits. The launcher's SIGTERM only asks for a checkpoint, and DeepSpeed's allows each
    rank 30 seconds in turn.
    """
    workers = launcher.workers()

    def watch() -> None:
        while not any(map(has_ended, workers)):
            time.sleep(0.5)
        if not done.wait(_SECONDS_TO_NOTICE_A_DEAD_RANK):
            abandon()

    if len(workers) > 1:
        threading.Thread(target=watch, name="follow-ranks", daemon=True).start()
