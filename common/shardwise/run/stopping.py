"""Reasons to stop before the end: signals, a launcher that has died, and the time limit."""

import os
import signal
import threading
import time
from types import FrameType

from shardwise.backends.launcher import Launcher

EXIT_INTERRUPTED = os.EX_TEMPFAIL
"""75: the run saved a checkpoint and is not finished. The same command carries on."""

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)
_SECONDS_TO_SAVE_AS_AN_ORPHAN = 600


class Stop(SystemExit):
    """Leaves the recipe's loops on all ranks at once."""

    def __init__(self, status: str, code: int) -> None:
        super().__init__(code)
        self.status = status


class SignalWatch:
    """Notes a signal, for the ranks to act on together between steps."""

    def __init__(self) -> None:
        self._first_at: float | None = None
        for number in _SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as nohup leaves it
                signal.signal(number, self._note)

    @property
    def received(self) -> bool:
        return self._first_at is not None

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self._first_at is None:
            self._first_at = time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._first_at > 1:  # sooner, it is a launcher's echo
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
