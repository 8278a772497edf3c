"""Runs a launch to its end, passes signals on to its ranks, and leaves no process behind."""

import os
import re
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from shardwise.launch.launcher import has_ended
from shardwise.run.stopping import SignalWatch
from shardwise.utils.formatting import printable

_SECONDS_BETWEEN_LOOKS = 0.05
_SECONDS_BETWEEN_SEARCHES = 0.5  # for new processes, which costs a pass over all of the machine's
_SECONDS_FOR_ORPHANS = 600  # as long as they give themselves to save

Watch = Callable[[list[psutil.Process]], str | None]
"""Given a launch's processes, a reason to kill it at once."""


@dataclass(frozen=True)
class Ending:
    """A child process's exit status and output, and the reason if it was killed."""

    status: int
    output: str
    killed_for: str | None = None

    @property
    def cause(self) -> str | None:
        """The first error, on one line. A process that was killed leaves none."""
        stated = re.search(r"^(?:\[rank\d+\]: )?error: (?!Rank \d+ failed)(.*(?:\n[ \t]+.*)*)", self.output, re.M)
        raised = re.search(r"^(?:\[rank\d+\]: )?([\w.]*(?:Error|Exception)\b.*)", self.output, re.M)
        after_header = re.search(r"Traceback \(most recent call last\):\n(?: .*\n)+(\w.*)", self.output)
        found = stated or after_header or raised
        return printable(" ".join(found[1].split())) if found else None


def run_child(
    command: Sequence[str],
    log: Path,
    signals: SignalWatch,
    watch: Watch | None = None,
    variables: Mapping[str, str] = {},
) -> Ending:
    """Run a command with its output appended to `log`, and return once everything that it started has gone."""
    with log.open("ab") as file:
        start = file.tell()
        # In its own session, so that a terminal's Ctrl-C does not reach the launcher.
        child = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            start_new_session=True,
            env={**os.environ, **variables},
        )
    family, killed_for, told = [psutil.Process(child.pid)], None, False
    searched_at = launcher_seen_at = time.monotonic()
    try:
        while family := _alive(family):
            now = time.monotonic()
            if now - searched_at > _SECONDS_BETWEEN_SEARCHES:
                family, searched_at = _with_descendants(family), now
            if child.poll() is None:
                launcher_seen_at = now
            if (watch and (killed_for := watch(family))) or signals.insists:
                break
            if now - launcher_seen_at > _SECONDS_FOR_ORPHANS:
                break
            if not told and (signals.received or now - launcher_seen_at > 1):
                family, told = _with_descendants(family), True
                _ask_to_stop(family, child.pid)
            time.sleep(_SECONDS_BETWEEN_LOOKS)
    finally:
        _kill(family)
        child.wait()
    with log.open("rb") as file:
        file.seek(start)
        return Ending(child.returncode, file.read().decode(errors="replace"), killed_for)


def say(text: str) -> None:
    """Print a line at once."""
    with suppress(OSError):  # a closed terminal or pipe must not end the runs
        print(text, flush=True)


def _ask_to_stop(family: list[psutil.Process], launcher: int) -> None:
    """Signal the ranks where there are any: a launcher that is signalled gives them only 5 or 30 seconds to save."""
    ranks, topmost, python = [], [], psutil.Process().exe()
    for process in family:
        with suppress(psutil.Error):
            if process.ppid() == launcher and process.exe() == python:
                ranks.append(process)
            elif process.parent() not in family:  # the launcher or its orphans, and not their data loaders
                topmost.append(process)
    for process in ranks or topmost:
        with suppress(psutil.Error):
            process.terminate()


def _kill(family: list[psutil.Process]) -> None:
    """Kill the processes and their descendants, and wait, since the next launch needs their memory."""
    family = _with_descendants(family)
    for process in family:
        with suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + 60
    while _alive(family) and time.monotonic() < deadline:
        time.sleep(_SECONDS_BETWEEN_LOOKS)


def _with_descendants(family: list[psutil.Process]) -> list[psutil.Process]:
    """Add the processes' descendants. Ranks have their own sessions and may outlive the launcher."""
    found = dict.fromkeys(family)
    covered: set[psutil.Process] = set()
    for process in family:
        with suppress(psutil.Error):
            if process not in covered:
                covered.update(below := process.children(recursive=True))
                found |= dict.fromkeys(below)
    return list(found)


def _alive(family: list[psutil.Process]) -> list[psutil.Process]:
    return [process for process in family if not has_ended(process)]
