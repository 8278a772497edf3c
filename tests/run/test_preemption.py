"""Signals, time limits, and ranks that fail. test_graphcast_recipe.py signals the deepspeed launcher."""

import signal
import sys

import pytest

from launching import (
    TOY,
    Job,
    assert_interrupted,
    assert_same_model,
    checkpoints,
    fail,
    launcher,
    losses,
    rows,
    run_here,
    steps,
    succeed,
    summary,
)

LONG = [*TOY, "--epochs", 200]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken")
    run_here([*TOY, "--output", run])
    return run


@pytest.mark.parametrize(
    ("name", "target", "number"),
    [
        ("fsdp", "launcher", signal.SIGTERM),
        ("single", "launcher", signal.SIGUSR1),
        ("zero3", "worker", signal.SIGUSR1),
        ("deepspeed", "everyone", signal.SIGINT),
        ("torchrun", "launcher", signal.SIGKILL),
        ("torchrun", "everyone", signal.SIGTERM),
        ("python", "everyone", signal.SIGUSR1),
    ],
)
def test_a_signal_saves_one_step_and_leaves_no_process(name, target, number, tmp_path):
    workers = ["--workers", 2]
    job = Job(*launcher(name), *LONG, *workers, "--output", tmp_path, STEP_SECONDS="0.05")
    job.until_step(tmp_path, 2)
    targets = {"launcher": lambda: [job.process], "worker": lambda: [job.rank(1)], "everyone": job.processes}[target]()
    for process in targets:
        process.send_signal(number)
    assert job.wait(timeout=60) != 0
    assert_interrupted(tmp_path)


def test_a_second_job_is_refused_and_the_first_exits_75_when_signalled(tmp_path):
    job = Job(sys.executable, *LONG, "--checkpoint_every", 1, "--output", tmp_path, STEP_SECONDS="0.1")
    job.until_step(tmp_path, 2)
    assert "Another job is using" in fail(sys.executable, *LONG, "--output", tmp_path)
    job.process.send_signal(signal.SIGINT)
    signalled_at = len(steps(tmp_path))
    assert job.wait() == 75
    assert_interrupted(tmp_path)
    assert summary(tmp_path)["steps"] <= signalled_at + 3


def test_a_time_limit_stops_the_run_and_the_clock_brings_checkpoints(tmp_path):
    flags = ["--time_limit", "00:00:14", "--checkpoint_minutes", 0.002, "--keep_checkpoints", 99]
    job = Job(sys.executable, *LONG, *flags, "--output", tmp_path, STEP_SECONDS="0.2")
    assert job.wait() == 75
    assert "The time limit is near" in job.output
    assert_interrupted(tmp_path)
    assert checkpoints(tmp_path)[0].startswith("step_000000001")


def test_torchrun_restarts_after_a_killed_rank_and_finds_its_folder(unbroken, tmp_path):
    succeed(*launcher("torchrun", 2, "--max_restarts", 1), *TOY, cwd=tmp_path, FAULT="die 9 1")
    (run,) = (tmp_path / "runs").iterdir()
    assert "Resuming after step 6" in (run / "train.log").read_text()
    assert losses(run) == pytest.approx(losses(unbroken), rel=1e-4)


@pytest.mark.parametrize(
    ("name", "fault", "cause"),
    [
        ("fsdp", "raise 8 1", "KeyError: 'the toy broke'"),
        ("deepspeed", "raise_and_block 8 1", "KeyError: 'the toy broke'"),
        ("ddp", "corrupt 3", "ValueError: sample 3 is corrupt"),
        ("ddp", "nan 8 1", "diverged at step 8: the loss is NaN"),
        ("zero3", "nan 8 0", "diverged at step 8"),
        ("single", "nan_gradient 12 0", "diverged at step 12"),
    ],
)
def test_a_failure_ends_all_ranks_and_is_shown_once(name, fault, cause, tmp_path):
    output = fail(*launcher(name), *TOY, "--output", tmp_path, FAULT=fault)
    assert output.count(cause) == 1, output
    assert output.count("Traceback") == ("Error" in cause), output
    assert cause in (tmp_path / "train.log").read_text()
    assert summary(tmp_path)["status"] == "failed"
    if "nan" in fault:
        assert checkpoints(tmp_path) == ["step_000000006_epoch_000001"]
        assert "step_000000006_epoch_000001" in output


def test_a_dead_rank_ends_the_others(tmp_path):
    output = fail(*launcher("deepspeed"), *TOY, "--output", tmp_path, FAULT="die 8 1")
    assert "Traceback" not in output
    assert checkpoints(tmp_path) == ["step_000000006_epoch_000001"]


@pytest.mark.parametrize("fault", ["die_in_save", "full_disk"])
def test_a_save_that_fails_leaves_the_previous_checkpoint(fault, unbroken, tmp_path):
    command = [sys.executable, *TOY, "--checkpoint_every", 1, "--keep_checkpoints", 1, "--output", tmp_path]
    output = fail(*command, FAULT=f"{fault} 4 0")
    assert ("Could not save a checkpoint" in output) == (fault == "full_disk")
    assert checkpoints(tmp_path) == ["step_000000003_epoch_000000"]
    assert "Resuming after step 3" in succeed(*command)
    assert rows(tmp_path) == rows(unbroken)
    assert_same_model(tmp_path, unbroken)


def test_the_last_line_is_the_result_or_the_error(tmp_path):
    command = [sys.executable, *TOY, "--workers", 1, "--profile_steps", 1, "--output", tmp_path]
    output = succeed(*command).splitlines()
    assert output[-1].startswith("test/mse")
    assert [line for line in output if "ERROR" in line or "leaked" in line or "USDT" in line] == []
    (refusal,) = fail(*command, "--lr", 1).splitlines()
    assert refusal.startswith("error: ")
