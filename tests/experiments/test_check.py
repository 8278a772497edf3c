"""`shardwise check`: real launches of users' scripts, and the diagnosis of recorded steps."""

import signal
import sys
from collections import Counter
from copy import deepcopy

import numpy as np
import pytest

from launching import BIN, ROOT, TOY, Job, contents
from shardwise.experiments.diagnosis import compare
from shardwise.experiments.recording import Clues, Recording, Step

# Unseeded, with a neighbour, a relative path, flags, dropout, and biases before a norm, whose true gradient is zero.
CONTRASTIVE = """
import argparse, pathlib, torch
from torch.utils.data import DataLoader, TensorDataset
from shardwise import Accelerator
from nets import encoder

parser = argparse.ArgumentParser()
parser.add_argument("--faults", nargs="*", default=[])
faults = parser.parse_args().faults
accelerator = Accelerator()
ranks = accelerator.num_processes
x = torch.randn(int(pathlib.Path("size.txt").read_text()), 6)
loader = DataLoader(TensorDataset(x, x + 0.3 * torch.randn_like(x)), 16, shuffle=True)
model = encoder()
optimizer = torch.optim.Adam(model.parameters(), 0.01 * (ranks if "rate" in faults else 1))
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
try:
    for epoch in range(3):
        for views in loader:
            a, b = map(model, views)
            if "local" not in faults:
                a, b = accelerator.gather_with_grad(a), accelerator.gather_with_grad(b)
            accelerator.backward(torch.nn.functional.cross_entropy(a @ b.T, torch.arange(len(a))))
            optimizer.step()
            optimizer.zero_grad()
finally:
    torch.save(model.state_dict(), "model.pt")
"""

NETS = """
from torch import nn

def encoder():
    return nn.Sequential(nn.Linear(6, 20), nn.BatchNorm1d(20), nn.ReLU(), nn.Dropout(0.1), nn.Linear(20, 5))
"""

HANGS = """
import pathlib, subprocess, time
subprocess.Popen(["sleep", "600"], start_new_session=True)
pathlib.Path("started").touch()
time.sleep(600)
"""


@pytest.fixture
def project(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/train.py").write_text(CONTRASTIVE)
    (tmp_path / "code/nets.py").write_text(NETS)
    (tmp_path / "size.txt").write_text("70")
    return tmp_path


def start(folder, *words):
    return Job(BIN / "shardwise", "check", *words, cwd=folder, PYTHONDONTWRITEBYTECODE=None)


def check(folder, status, *words):
    before = contents(folder), set(folder.rglob("*"))
    job = start(folder, *words)
    assert job.wait(timeout=600) == status, job.output
    assert (contents(folder), set(folder.rglob("*"))) == before
    return job.output


def test_a_contrastive_loss_and_a_scaled_rate_are_caught(project):
    output = check(project, 1, "code/train.py", "--backends", "ddp", "--", "--faults", "local", "rate")
    assert "Losses part at step 1" in output
    assert "16 x 16 matrix on one process, and 8 x 8 on a rank" in output
    assert "gather_with_grad" in output
    assert "learning rate at step 1: 0.02, and 0.01 on one process. The script scales it by num_processes" in output


def test_their_corrected_form_agrees_though_it_is_unseeded(project):
    output = check(project, 0, "code/train.py", "--backends", "fsdp")
    assert "10 step(s), loss" in output
    assert "unseeded (torch)" in output
    assert "rounding" not in output


def test_a_recipe_agrees_and_its_output_is_left_alone(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/model.safetensors").write_text("trained for a week")
    output = check(tmp_path, 0, *TOY, "--backends", "ddp", "--steps", 1000, "--", "--output", "run", "--epochs", 1)
    assert "of the 1000 steps asked for" in output
    assert "unseeded" not in output


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (CONTRASTIVE.replace("from shardwise", "from accelerate"), "from shardwise import Accelerator"),
        ("print('hello')", "without an optimizer step"),
        (
            "import shardwise\nraise shardwise.ShardwiseError('Not like this.')",
            "Not like this. (code/train.py, line 2)",
        ),
        ("import argparse\nargparse.ArgumentParser().error('--data is required')", "--data is required"),
    ],
    ids=["stock", "no step", "refusal", "flags"],
)
def test_a_script_that_cannot_be_checked_says_why(project, script, message):
    (project / "code/train.py").write_text(script)
    assert message in check(project, 2, "code/train.py")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["absent.py"], "does not exist"),
        (["code/train.py", "--backends", "ddp,zero9"], "no backend called zero9"),
        (["code/train.py", "--faults", "rate"], "go after `--`"),
    ],
)
def test_a_wrong_command_exits_2(project, words, message):
    assert message in check(project, 2, *words)


def test_a_hang_and_ctrl_c_leave_no_process(tmp_path):
    (tmp_path / "hangs.py").write_text(HANGS)
    job = start(tmp_path, "hangs.py")
    job.until((tmp_path / "started").exists)
    job.process.send_signal(signal.SIGINT)
    assert job.wait(timeout=60) == 130
    job = start(tmp_path, "hangs.py", "--time_limit", 2)
    assert job.wait(timeout=60) == 2
    assert "ended after 2 seconds" in job.output


def test_the_command_loads_without_torch():
    job = Job(
        sys.executable, "-c", "import sys, shardwise.experiments.check; sys.exit('torch' in sys.modules)", cwd=ROOT
    )
    assert job.wait() == 0, job.output


def recording(ranks):
    """Four steps, each of which moves every weight by 0.1."""
    steps = [
        Step(
            number,
            loss=1 / number,
            weights={"w": np.full(8, 0.1 * number), "bias": np.full(8, 0.1 * number)},
            initial={"w": np.zeros(8), "bias": np.zeros(8)} if number == 1 else {},
            gradients={"w": np.ones(8), "bias": np.full(8, 1e-8)},
            options={"lr": {0.1}},
            batches=Counter(samples=16, order=number),
            clues=Clues(rows=16 // ranks),
        )
        for number in range(1, 5)
    ]
    return Recording(steps, ranks)


@pytest.mark.parametrize(
    ("change", "clues", "cause"),
    [
        ({"loss": 2 / 3}, {}, "2 times that of one process"),
        ({"loss": 0.4, "batches": Counter(samples=32)}, {}, "32 samples, and 16"),
        ({"loss": 0.4, "batches": Counter(samples=16, order=9)}, {}, "other samples"),
        ({"loss": 0.4, "precision": "bf16"}, {}, "mixed precision"),
        ({"loss": 0.4}, {"divides_by_count": True}, "count=n"),
        ({"loss": 0.4}, {"draws": {"NumPy"}}, "random draws from NumPy"),
        ({"loss": float("nan")}, {}, "no plain mean"),
        ({"options": {"lr": {0.09}}}, {}, "learning rate at step 3"),
        ({"weights": {"w": np.full(8, 0.32), "bias": np.zeros(8)}}, {}, "equal losses but different weights"),
    ],
)
def test_the_cause_follows_from_the_evidence(change, clues, cause):
    reference, other = recording(1), recording(2)
    vars(other.steps[2]).update(change)
    vars(reference.steps[2].clues).update(clues)
    (found,) = compare(reference, other, deepcopy(reference)).causes
    assert cause in found


def test_other_initial_weights_or_fewer_steps_are_a_difference():
    other = recording(2)
    other.steps[0].initial["w"] += 0.5
    assert "different initial weights" in compare(recording(1), other).causes[0]
    assert "does not repeat itself" in compare(recording(1), other, control=other).causes[0]
    assert "steps: 3, and 4" in compare(recording(1), Recording(recording(2).steps[:3], 2)).causes[0]


def test_rounding_is_no_fault_but_excuses_no_more_than_itself():
    reference, other, control = recording(1), recording(2), recording(1)
    other.steps[1].weights["bias"] *= -1
    assert not compare(reference, other).causes
    other.steps[3].loss += 0.002
    control.steps[3].loss -= 0.001
    assert compare(reference, other).causes
    verdict = compare(reference, other, control)
    assert not verdict.causes
    assert "From step 4 on, rounding" in verdict.findings[-1]
    other.steps[2].loss += 0.002
    assert "Losses part at step 3" in compare(reference, other, control).findings[0]
