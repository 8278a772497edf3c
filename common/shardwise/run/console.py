"""What a run prints: one bar on a terminal, plain lines elsewhere, and a log file that also takes the chatter."""

import logging
import site
import sys
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from logging.handlers import MemoryHandler
from pathlib import Path
from typing import Any

from tqdm import tqdm

_SECONDS_BETWEEN_LINES = 10
_INSTALLED = (
    *site.getsitepackages(),
    site.getusersitepackages(),
    *(str(Path(p).parents[1]) for p in (logging.__file__, __file__)),
)

logger = logging.getLogger(__name__)
_to_file = MemoryHandler(capacity=1)  # holds records until it has a target


class _Screen(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        for handler in logging.root.handlers:  # the script's own, which would show the record again
            if getattr(handler, "stream", None) in (sys.stdout, sys.stderr):
                handler.addFilter(_is_not_ours)
        if getattr(record, "file_only", False):
            return
        label = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        stream = sys.stderr if label else sys.stdout
        with suppress(OSError):  # a launcher that has died takes its pipes with it, and the run must still save
            tqdm.write(label + self.format(record), file=stream)
            stream.flush()


def start_logging(is_main: Callable[[], bool]) -> None:
    """Show Shardwise's records: all of rank 0's, and the other ranks' errors and data preparation.

    The script's records and warnings appear as in any program, and installed libraries' only in the log file.
    """

    def is_shown(record: logging.LogRecord) -> bool:
        return is_main() or record.levelno >= logging.ERROR or record.name.startswith("shardwise.data")

    tqdm.set_lock(threading.RLock())  # its own has a named semaphore, which is reported as leaked after an error
    ours = logging.getLogger("shardwise")
    ours.setLevel(logging.INFO)
    ours.handlers = [_Screen()]
    for handler in (*ours.handlers, _to_file):
        handler.addFilter(is_shown)
    logging.setLogRecordFactory(_make_record)  # a handler on the root logger would turn basicConfig off
    if logging.lastResort:
        logging.lastResort.addFilter(_is_the_scripts)
    warnings.showwarning = _show_warning


def _make_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
    _to_file.handle(record := logging.LogRecord(*args, **kwargs))
    return record


def _show_warning(message: Any, category: type[Warning], filename: str, lineno: int, *_: Any, **__: Any) -> None:
    text = warnings.formatwarning(message, category, filename, lineno)
    if _is_the_scripts(_make_record("py.warnings", logging.WARNING, filename, lineno, text.rstrip(), None, None)):
        sys.stderr.write(text)


def _is_not_ours(record: logging.LogRecord) -> bool:
    return record.name.partition(".")[0] != "shardwise"


def _is_the_scripts(record: logging.LogRecord) -> bool:
    return not record.pathname.startswith(_INSTALLED)


def log_to_file(path: Path) -> None:
    """Send log records to a file too, starting with those held back so far."""
    handler = logging.FileHandler(path, encoding="utf-8", delay=True)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    _to_file.setTarget(handler)
    _to_file.flush()


class ProgressDisplay:
    """A progress bar on a terminal, and elsewhere a line every few seconds. Of a stream, the length may be unknown."""

    def __init__(self, first_step: int, total_steps: int | None, epochs: int | None) -> None:
        self._first_step, self._total_steps, self._epochs = first_step, total_steps, epochs or "?"
        self._started = self._last_line = time.monotonic()
        self._bar = tqdm(
            initial=first_step,
            total=total_steps,
            unit="step",
            file=sys.stdout,
            disable=not sys.stdout.isatty(),
            dynamic_ncols=True,
            smoothing=0.02,
            leave=False,
        )

    def show(self, step: int, epoch: int, loss: float, lr: float) -> None:
        if not self._bar.disable:
            self._bar.set_description_str(f"epoch {epoch}/{self._epochs}", refresh=False)
            self._bar.set_postfix_str(f"loss {loss:.4g}", refresh=False)
            self._bar.update(step - self._bar.n)
        now = time.monotonic()
        if step == self._first_step + 1 or now - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = now
            line = f"step {step}/{self._total_steps or '?'}  epoch {epoch}/{self._epochs}  loss {loss:.4g}  lr {lr:.3g}"
            if self._total_steps and step > self._first_step + 1:
                left = (now - self._started) / (step - self._first_step) * (self._total_steps - step)
                line += f"  ETA {tqdm.format_interval(left)}"
            logger.info(line, extra={"file_only": not self._bar.disable})

    def close(self) -> None:
        with suppress(OSError):
            self._bar.close()
