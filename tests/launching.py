"""Starts scripts through the real launchers, and reads the run folders that they leave."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest
import torch
from safetensors.torch import load_file

from scripts import several

ROOT = Path(__file__).parent.parent
SEVERAL = several.__file__
TFNO = [ROOT / "recipes/tfno.py", "--config", ROOT / "recipes/configs/tfno/tiny.yaml"]
GRAPHCAST = [ROOT / "recipes/graphcast.py", "--config", ROOT / "recipes/configs/graphcast/tiny.yaml"]
LSTM = [ROOT / "recipes/lstm.py", "--config", ROOT / "recipes/configs/lstm/tiny.yaml"]
# An odd width, accumulation, clipping that bites, and a last batch of one sample, which leaves a rank without any.
AWKWARD_TFNO = [
    *TFNO,
    *("--model.hidden_channels", 7, "--micro_batch_size", 3, "--clip_norm", 0.01, "--warmup_steps", 2),
    *("--data.generated_train_samples", 37),
]
MNIST = [ROOT / "recipes/mnist.py", "--config", ROOT / "recipes/configs/mnist/tiny.yaml"]
RESNET = [ROOT / "recipes/resnet.py", "--config", ROOT / "recipes/configs/resnet/tiny.yaml"]
PLAIN = several.PLAIN
TOY = [ROOT / "tests/scripts/toy.py"]
BACKENDS = ["single", "ddp", "fsdp", "fsdp_offload", "zero1", "zero2", "zero3", "zero3_offload"]
BIN = Path(sys.executable).parent


def launcher(name, ranks=2, *flags):
    """The start of a command: for python, mpirun, torchrun, deepspeed, a shipped backend, or a launcher config."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    if name == "python":
        return [sys.executable]
    if name == "mpirun":
        return ["mpirun", "-n", ranks, sys.executable]
    if name == "torchrun":
        return [BIN / "torchrun", "--nproc_per_node", ranks, "--master_port", port, *flags]
    if name == "deepspeed":
        return [BIN / "deepspeed", "--num_gpus", ranks, "--master_port", port, *flags]
    config = ROOT / f"accelerate_configs/{name}.yaml" if name in (*BACKENDS, "pipeline") else name
    count = [] if name == "single" else ["--num_processes", ranks]
    # The same as `accelerate launch`, without the imports of its other commands.
    return [BIN / "accelerate-launch", "--config_file", config, *count, "--main_process_port", port, *flags]


def as_json(commands):
    """The argument of scripts/several.py."""
    return json.dumps([list(map(str, command)) for command in commands])


@contextmanager
def as_a_rank(**environment):
    """Lends the test's own process to a recipe, and leaves it as it was."""
    handlers = {n: signal.getsignal(n) for n in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)}
    try:
        with patch.dict(os.environ, ACCELERATE_USE_CPU="true", **environment), patch("torch.set_num_threads"):
            yield
    finally:
        several.forget_accelerator()
        for number, handler in handlers.items():
            signal.signal(number, handler)


def run_here(*commands, pictures=False, **environment):
    """One process needs no launch."""
    with as_a_rank(**environment):
        for command in commands:
            several.run(*command, pictures=pictures)


class Job:
    def __init__(self, *command, cwd=ROOT, gpu=False, **environment):
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (a pipe would stay open in orphans, and hide them)
        self._mark = f"{os.getpid()}-{time.time_ns()}"
        hidden = {} if gpu else {"CUDA_VISIBLE_DEVICES": ""}
        settings = os.environ | {"OMP_NUM_THREADS": "1", "TEST_JOB": self._mark} | hidden | environment
        settings["PYTHONPATH"] = os.pathsep.join(filter(None, [settings.get("PYTHONPATH"), str(ROOT / "tests/site")]))
        self.process = subprocess.Popen(
            list(map(str, command)),
            cwd=cwd,
            env={key: value for key, value in settings.items() if value is not None},
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    @property
    def output(self):
        return os.pread(self._log.fileno(), 2**24, 0).decode(errors="replace")

    def processes(self):
        """Everything alive that this job started, orphans included."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("TEST_JOB") == self._mark:
                    found.append(process)
        return found

    def rank(self, number):
        return next(p for p in self.processes() if p.environ().get("RANK") == str(number))

    def until(self, condition, timeout=180):
        deadline = time.monotonic() + timeout
        while not condition():
            if time.monotonic() > deadline:
                self.kill()
                raise TimeoutError(self.output)
            time.sleep(0.05)

    def until_step(self, run, step):
        self.until(lambda: len(losses(run)) >= step or self.process.poll() is not None)
        assert self.process.poll() is None, self.output

    def kill(self):
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def wait(self, timeout=240):
        """The launcher's exit status, once it and all that it started have gone."""
        self.until(lambda: self.process.poll() is not None and not self.processes(), timeout)
        return self.process.returncode


def succeed(*command, **options):
    job = Job(*command, **options)
    assert job.wait() == 0, job.output
    return job.output


def fail(*command, **options):
    job = Job(*command, **options)
    assert job.wait(timeout=120) != 0, job.output
    return job.output


def rows(run):
    path = Path(run, "metrics.jsonl")
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def column(run, key):
    return [row[key] for row in rows(run) if key in row]


def losses(run):
    return column(run, "loss")


def steps(run):
    return [row["step"] for row in rows(run) if "loss" in row]


def summary(run):
    return json.loads(Path(run, "summary.json").read_text())


def checkpoints(run):
    return sorted(path.name for path in Path(run, "checkpoints").glob("step_*"))


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_interrupted(run):
    result = summary(run)
    assert result["status"] == "interrupted"
    assert checkpoints(run)[-1].startswith(f"step_{result['steps']:09}")
    assert steps(run) == list(range(1, result["steps"] + 1))


def assert_same_result(run, reference, rel=1e-4):
    assert run != reference
    assert steps(run) == list(range(1, summary(reference)["steps"] + 1))
    assert losses(run) == pytest.approx(losses(reference), rel=rel)
    assert column(run, "lr") == column(reference, "lr")
    assert summary(run)["metrics"] == pytest.approx(summary(reference)["metrics"], rel=rel)


def assert_same_model(run, other, tolerance=0.0):
    first, second = (load_file(Path(folder, "model.safetensors")) for folder in (run, other))
    torch.testing.assert_close(first, second, rtol=tolerance, atol=tolerance)
