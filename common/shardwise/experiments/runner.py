"""The program that `shardwise check` launches: it runs a script as Python would, seeded and observed.

It imports nothing heavy itself, because a script may set environment variables before its own imports.
"""

import json
import os
import pickle
import random
import runpy
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, NoReturn

import psutil

from shardwise.config import RunConfig
from shardwise.errors import ShardwiseError
from shardwise.experiments.hooks import AfterImport, after, before
from shardwise.launch.launcher import has_ended
from shardwise.utils.formatting import printable

REQUEST = "request.json"
_SEED = 20_240_229
_RUN_OPTIONS_OFF = ("log_with", "profile_steps", "stop_at_step", "trial_steps", "time_limit", "checkpoint_every")


@dataclass(frozen=True)
class Request:
    """What a launch is to do."""

    script: str
    flags: list[str]
    steps: int
    ranks: int
    """Those of the backends. With fewer GPUs, one process uses the CPU too."""
    parent: int
    nudges: bool = False
    """Change the initial weights a little, to show how fast rounding errors grow."""


class Runner:
    """Runs the script on one rank."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.request = folder, Request(**json.loads((folder / REQUEST).read_text()))
        self._rank = int(os.environ.get("RANK", 0))
        self._untouched: dict[str, Callable[[], bool]] = {}
        self._runs = count()

    def run(self) -> None:
        """Run the script until it ends or the observer ends it."""
        script, path = self.request.script, str(Path(self.request.script).absolute())  # as Python sets __file__
        sys.argv, sys.path[0] = [script, *self.request.flags], str(Path(script).resolve().parent)
        sys.dont_write_bytecode, os.environ["PYTHONDONTWRITEBYTECODE"] = True, "1"
        threading.Thread(target=self._follow_parent, daemon=True).start()
        after(RunConfig, "__post_init__", self._redirect)
        actions = {
            "random": lambda module: self._seed("random", module, "seed", module.getstate),
            "numpy.random": self._seed_numpy,
            "torch": self._set_up_torch,
            "accelerate.accelerator": self._refuse_stock,
            "shardwise.accelerator.accelerator": self._observe,
            "shardwise.run.run": lambda module: before(module.Run, "__init__", self._start_run),
        }
        sys.meta_path.insert(0, AfterImport(actions))
        try:
            runpy.run_path(path, run_name="__main__")
        except Exception as error:
            lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
            kind = "" if isinstance(error, ShardwiseError) else f"{type(error).__name__}: "
            self.fail(f"{kind}{error}" + (f" ({script}, line {lines[-1]})" if lines else ""))

    def note(self, kind: str, value: Any = None) -> None:
        """Write something down for the command."""
        from shardwise.experiments.recording import write_note  # it imports NumPy

        write_note(self.folder, self._rank, kind, value)

    def fail(self, message: str) -> NoReturn:
        """End this rank with a message for the report."""
        self.note("error", (time.time(), printable(" ".join(message.split()))))
        self.exit(1)

    def exit(self, status: int) -> NoReturn:
        """End this rank and its workers at once. Unwinding would let a `finally` save a barely trained model."""
        tracker = getattr(sys.modules.get("multiprocessing.resource_tracker"), "_resource_tracker", None)
        try:
            for child in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    if child.pid != getattr(tracker, "_pid", None):  # it removes the others' semaphores, then ends
                        child.kill()
        finally:  # torch raises an error when a loader's worker dies
            os._exit(status)

    def _follow_parent(self) -> None:
        with suppress(psutil.Error):
            parent = psutil.Process(self.request.parent)
            while not has_ended(parent):
                time.sleep(0.5)
        self.exit(1)

    # Equal starts

    def _seed(self, library: str, module: Any, function: str, state: Callable[[], Any]) -> None:
        """Seed a library's global generator, and notice if the script draws from it before it sets a seed itself."""
        getattr(module, function)(_SEED)
        seeded = pickle.dumps(state())
        self._untouched[library] = lambda: pickle.dumps(state()) == seeded
        before(module, function, lambda *_, **__: self._settle(library))

    def _settle(self, library: str) -> None:
        if (is_untouched := self._untouched.pop(library, None)) and not is_untouched():
            self.note("unseeded", library)

    def _settle_seeds(self) -> None:
        """Note the generators that the script has used without a seed so far."""
        for library in list(self._untouched):
            self._settle(library)

    def _seed_numpy(self, module: Any) -> None:
        self._seed("NumPy", module, "seed", module.get_state)
        module.bit_generator.randbits = random.Random(_SEED).getrandbits  # the entropy of default_rng()

    def _set_up_torch(self, torch: Any) -> None:
        if 0 < torch.cuda.device_count() < self.request.ranks:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        self._seed("torch", torch, "manual_seed", lambda: torch.get_rng_state().numpy().tobytes())

    # Shardwise's own objects

    def _refuse_stock(self, module: Any) -> None:
        message = (
            "The script uses Accelerate's own Accelerator, whose result depends on the number of ranks. "
            "Change its import to `from shardwise import Accelerator`."
        )
        for method in ("prepare", "backward"):  # Shardwise's never calls these
            before(module.Accelerator, method, lambda *_, **__: self.fail(message))

    def _observe(self, module: Any) -> None:
        from shardwise.experiments.observer import Observer

        observer = Observer(self.request.steps, self.request.nudges, self.note, self._settle_seeds, self.exit)
        after(module.Accelerator, "__init__", lambda accelerator, **_: observer.attach(accelerator))

    def _redirect(self, config: RunConfig) -> None:
        config.output = self.folder / "run"
        for name in _RUN_OPTIONS_OFF:
            setattr(config, name, None)

    def _start_run(self, run: Any, accelerator: Any, config: RunConfig) -> None:
        self._redirect(config)  # again: a script may set them after the config was made
        config.output = self.folder / f"run{next(self._runs) or ''}"


if __name__ == "__main__":
    Runner(Path(sys.argv[1])).run()
