"""`shardwise check`: run a script for a few steps on one process and on each backend, and compare the runs."""

import json
import os
import sys
import tempfile
import textwrap
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

import psutil

from shardwise.errors import ShardwiseError
from shardwise.experiments import runner
from shardwise.experiments.child import Ending, run_child, say
from shardwise.experiments.diagnosis import Verdict, compare
from shardwise.experiments.launcher import backend_file, existing_file, is_single, launch_command
from shardwise.experiments.recording import Recording, read_recording
from shardwise.experiments.runner import Request
from shardwise.experiments.trials import Interrupted
from shardwise.run.stopping import SignalWatch
from shardwise.utils.formatting import printable

AGREE, DIFFER, COULD_NOT_RUN = 0, 1, 2
_SECONDS_TO_LINGER = 2  # for what a script has started, once its launcher has gone


def check(script: Path, flags: Sequence[str], backends: Sequence[str], ranks: int, steps: int, seconds: int) -> int:
    """Run the script on one process and on each backend, print the report, and return the exit status."""
    existing_file(script, "script")
    files = {name: backend_file(name) for name in backends}
    counts = {name: 1 if is_single(file) else ranks for name, file in files.items()}
    request = Request(str(script), list(flags), steps, ranks, os.getpid())
    with SignalWatch(interrupts=False) as signals, tempfile.TemporaryDirectory(prefix="shardwise-check-") as folder:
        launches = _Launches(request, Path(folder), seconds, signals)
        try:
            say(f"Running {printable(str(script))} for {steps} step(s) on one process, then on {', '.join(files)}.\n")
            if not launches.run_reference():
                return COULD_NOT_RUN
            statuses = {name: launches.run_backend(name, file, counts[name]) for name, file in files.items()}
        except Interrupted:
            say("Interrupted.")
            return 128 + signals.first
    say("")
    for status, words in ((DIFFER, "Different from one process"), (COULD_NOT_RUN, "Could not run")):
        if names := [name for name in statuses if statuses[name] == status]:
            say(f"{words}: {', '.join(names)}.")
    if not any(statuses.values()):
        say("Every backend agrees with one process.")
    return DIFFER if DIFFER in statuses.values() else max(statuses.values())


class _Launches:
    """Launches one script in turn, and reports on each launch."""

    def __init__(self, request: Request, folder: Path, seconds: int, signals: SignalWatch) -> None:
        self._request, self._folder, self._seconds, self._signals = request, folder, seconds, signals
        # TF32 rounds to three digits, which would hide small faults.
        self._environment = {"WANDB_MODE": "disabled", "NVIDIA_TF32_OVERRIDE": "0"}
        self._control: Recording | None = None
        self._explained: dict[str, str] = {}

    def run_reference(self) -> bool:
        """Run the script on one process, and return whether there is something to compare with."""
        try:
            self._reference = reference = self._launch(self._request)
            reference.require_finite_losses()
        except ShardwiseError as error:
            _report("one process: could not run", [str(error)])
            return False
        notes, first, last = [], reference.steps[0], reference.steps[-1]
        if last.number < self._request.steps:
            notes.append(f"The script ends after {last.number} of the {self._request.steps} steps asked for.")
        if reference.unseeded:
            notes.append(
                f"The script is unseeded ({', '.join(reference.unseeded)}), so every run and rank was given the same "
                "seed. In a real launch each rank would draw its own data or split: call "
                "accelerate.utils.set_seed, or create Accelerator(seed=...), before anything is drawn."
            )
        if first.device == "cpu":
            self._environment["CUDA_VISIBLE_DEVICES"] = ""
        where = f"{first.device}, {first.precision}"
        _report(f"one process ({where}): {last.number} step(s), loss {first.loss:.6g} to {last.loss:.6g}", notes)
        return True

    def run_backend(self, name: str, file: Path, ranks: int) -> int:
        """Run the script on a backend, and return the status of its comparison with one process."""
        title = f"{name} on {ranks} rank(s)"
        try:
            verdict = self._compare(self._launch(self._request, file, ranks))
        except ShardwiseError as error:
            _report(f"{title}: could not run", [str(error)])
            return COULD_NOT_RUN
        causes = [f"Likely cause: {cause}" for cause in verdict.causes]
        if causes and (first := self._explained.setdefault("".join(causes), name)) != name:
            causes = [f"Likely cause: as under {first}."]
        _report(f"{title}: {'DIFFERS' if verdict.causes else 'agrees'}", [*verdict.findings, *causes])
        return DIFFER if verdict.causes else AGREE

    def _compare(self, recording: Recording) -> Verdict:
        verdict = compare(self._reference, recording, self._control)
        if verdict.causes and self._control is None:
            self._control = self._launch(replace(self._request, nudges=True))
            return compare(self._reference, recording, self._control)
        return verdict

    def _launch(self, request: Request, backend: Path | None = None, ranks: int = 1) -> Recording:
        folder, program = Path(tempfile.mkdtemp(dir=self._folder)), Path(runner.__file__)
        (folder / runner.REQUEST).write_text(json.dumps(asdict(request)))
        command = [sys.executable, str(program), str(folder)]
        if backend:
            command = launch_command(backend, ranks, program, [str(folder)])
        started = launcher_seen = time.monotonic()
        launcher: list[psutil.Process] = []

        def watch(family: list[psutil.Process]) -> str | None:
            nonlocal launcher_seen
            now = time.monotonic()
            launcher[:] = launcher or family[:1]
            if launcher[0] in family:
                launcher_seen = now
            if self._signals.received or now - launcher_seen > _SECONDS_TO_LINGER:
                return "over"
            return "time" if now - started > self._seconds else None

        ending = run_child(command, folder / "output.log", self._signals, watch, self._environment)
        if self._signals.received:
            raise Interrupted
        recording = read_recording(folder, ranks)
        if recording.error or not (recording.is_complete or (ending.status == 0 and ending.killed_for != "time")):
            raise ShardwiseError(recording.error or self._describe_failure(ending, len(recording.steps)))
        if not recording.steps and not backend:
            raise ShardwiseError(
                "The script ended without an optimizer step, so there is nothing to compare. It must prepare its "
                "model with shardwise.Accelerator, and step an optimizer. Does it need flags? Give them after `--`."
            )
        return recording

    def _describe_failure(self, ending: Ending, steps: int) -> str:
        if ending.killed_for == "time":
            return (
                f"It was ended after {self._seconds} seconds and {steps} optimizer step(s). Either the ranks wait for "
                "each other, as when only one of them makes a collective call, or it needs a larger --time_limit."
            )
        last_lines = " ".join(map(printable, ending.output.strip().splitlines()[-3:]))[-500:]
        return ending.cause or f"It exited with status {ending.status}. {last_lines}"


def _report(title: str, paragraphs: Sequence[str]) -> None:
    say(title)
    for paragraph in paragraphs:
        say(textwrap.indent(paragraph, "  "))
