"""Slow checks, outside the test suite: python tests/soak.py kills | signals"""

import argparse
import itertools
import random
import signal
import tempfile
import time
from pathlib import Path

from launching import TFNO, TOY, Job, assert_interrupted, assert_same_model, launcher, losses, rows, succeed


def kills(folder, backend, count=20):
    """Kill a run that saves every step at random moments. It must end as the unbroken run does, bit for bit."""
    recipe = [*TFNO, "--epochs", 30, "--checkpoint_every", 1, "--keep_checkpoints", 1, "--model.hidden_channels", 24]
    succeed(*launcher(backend), *recipe, "--output", folder / "unbroken")
    run, moments = folder / "killed", random.Random(0)
    for kill in range(1, count + 1):
        job = Job(*launcher(backend), *recipe, "--output", run)
        job.until_step(run, len(losses(run)) + 1)
        time.sleep(moments.uniform(0, 0.15))
        job.kill()
        assert job.wait() == -signal.SIGKILL, job.output
        in_save = any(run.glob("checkpoints/.partial*"))
        print(f"kill {kill}: after step {len(losses(run))}{', inside a save' if in_save else ''}", flush=True)
    succeed(*launcher(backend), *recipe, "--output", run)
    assert rows(run) == rows(folder / "unbroken")
    assert_same_model(run, folder / "unbroken")
    print("The weights and every row of metrics.jsonl equal the unbroken run's.")


def signals(folder):
    """Every signal, to the launcher and to one rank, under every launcher."""
    numbers = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
    for name, number, target in itertools.product(("fsdp", "deepspeed", "torchrun"), numbers, ("launcher", "rank")):
        run = folder / f"{name}-{number.name}-{target}"
        job = Job(*launcher(name), *TOY, "--epochs", 200, "--output", run, STEP_SECONDS="0.05")
        job.until_step(run, 2)
        (job.process if target == "launcher" else job.rank(1)).send_signal(number)
        status = job.wait(timeout=60)
        assert status != 0
        assert_interrupted(run)
        print(f"{run.name}: saved; the launcher's status is {status}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["kills", "signals"])
    parser.add_argument("--backend", default="ddp", help="for kills")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        kills(Path(name), options.backend) if options.check == "kills" else signals(Path(name))
