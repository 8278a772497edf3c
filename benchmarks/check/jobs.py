"""Starts the check's processes side by side, ends them at its deadline, and writes down what they show."""

import json
import multiprocessing
import os
import runpy
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]

_FORKS = multiprocessing.get_context("forkserver")


class Job:
    """A Python script or another program, with its output in `log`."""

    def __init__(self, command: list, log: Path, deadline: float, environment: dict[str, str]) -> None:
        self.log, self.deadline = log, deadline
        self._process = _FORKS.Process(target=_execute, args=([*map(str, command)], log, environment))
        self._process.start()

    def wait(self, marker: Path | None = None) -> str | None:
        """Wait until the job has made the file `marker`, or else has ended. Return what went wrong, if anything."""
        while not (marker and marker.exists()):
            if not self._process.is_alive():
                status = self._process.exitcode
                return f"exit status {status}: see {self.log.name}" if status or marker else None
            if time.monotonic() > self.deadline:
                self.kill()
                return f"out of time: see {self.log.name}"
            time.sleep(0.05)
        return None

    def kill(self) -> None:
        with suppress(psutil.NoSuchProcess):
            if self._process.is_alive():
                process = psutil.Process(self._process.pid)
                for member in [*process.children(recursive=True), process]:
                    member.kill()


def _execute(command: list[str], log: Path, environment: dict[str, str]) -> None:
    os.environ.update(environment)
    os.chdir(ROOT)
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if not command[0].endswith(".py"):
        os.execv(command[0], command)
    multiprocessing.set_start_method("fork", force=True)
    sys.argv = command
    runpy.run_path(command[0], run_name="__main__")


class Check:
    """One check's folder, jobs and results. Its parts use it from several threads."""

    def __init__(self, folder: Path, on_cpu: bool, seconds: float) -> None:
        self.folder, self.on_cpu, self.failures = folder, on_cpu, 0
        self.deadline = time.monotonic() + seconds
        self._started, self._lock = time.monotonic(), threading.Lock()
        self._jobs: list[Job] = []
        (folder / "logs").mkdir(parents=True)
        if on_cpu:  # scripts then run in a fork, which spares each its imports. CUDA does not survive one
            _FORKS.set_forkserver_preload(["torch._dynamo", "torchvision", "matplotlib.figure", "shardwise.run.run"])

    def start(self, name: str, command: list, spare_seconds: float = 0, **environment: str) -> Job:
        """Start a job, which must end `spare_seconds` before the check does."""
        if str(command[0]).endswith(".py") and not self.on_cpu:
            command = [sys.executable, *command]
        with self._lock:
            self._jobs.append(
                Job(command, self.folder / f"logs/{name}.log", self.deadline - spare_seconds, environment)
            )
            return self._jobs[-1]

    def report(self, part: str, case: str, verdict: str, details: str, **figures: object) -> None:
        """Print a result, and add it to results.jsonl. The verdict is ok, missed or FAILED."""
        row = {"part": part, "case": case, "verdict": verdict, "details": details, **figures}
        with self._lock, (self.folder / "results.jsonl").open("a") as file:
            self.failures += verdict == "FAILED"
            file.write(json.dumps(row) + "\n")
            print(f"{time.monotonic() - self._started:4.0f} s  {verdict:<7}{part:<9}{case:<22} {details}", flush=True)

    def fallbacks(self, name: str) -> list[str]:
        """Return a job's notices that it ran without the CUDA graphs that it asked for."""
        lines = (self.folder / f"logs/{name}.log").read_text(errors="replace").splitlines()
        return list(dict.fromkeys(line.rstrip(".") for line in lines if "runs without CUDA graphs" in line))

    def end_jobs(self) -> None:
        self.deadline = 0  # for any job that a part has yet to start
        for job in self._jobs:
            job.kill()
