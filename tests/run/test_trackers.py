"""Trackers, read back from their own files, and the profile and the timeline. No service is contacted."""

import json
import shutil
import sys

import pytest

from launching import SEVERAL, TOY, as_json, column, losses, succeed, summary
from shardwise.utils.metrics_log import read_rows

OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Stopped after step 10, and resumed from step 8, as after a kill."""
    folder = tmp_path_factory.mktemp("tracked")
    run = folder / "run"
    command = [*TOY, "--log_with=[tensorboard,wandb,mlflow]", "--checkpoint_every", 4, "--output", run]
    settings = OFFLINE | {"MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db", "HOME": str(folder)}
    succeed(sys.executable, *command, "--stop_at_step", 10, "--profile_steps", 3, cwd=folder, **settings)
    shutil.rmtree(run / "checkpoints/step_000000010_epoch_000001")
    trial = [*TOY, "--trial_steps", 3, "--log_with", "tensorboard", "--output", folder / "trial"]
    succeed(sys.executable, SEVERAL, as_json([command, trial]), cwd=folder, **settings)
    return run


def test_tensorboard_has_each_step_once(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("loss")] == list(range(1, 19))
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(losses(run))
    assert [event.value for event in events.Scalars("val/mse")] == pytest.approx(column(run, "val/mse"))
    assert events.Scalars("test/mse")[0].value == pytest.approx(summary(run)["metrics"]["test/mse"])


def test_mlflow_continues_one_run(run, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.chdir(run.parent)
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{run.parent}/mlflow.db")
    (entry,) = client.search_runs([client.get_experiment_by_name("shardwise-toy").experiment_id])
    history = {metric.step: metric.value for metric in client.get_metric_history(entry.info.run_id, "loss")}
    assert [history[step] for step in range(1, 19)] == pytest.approx(losses(run))
    assert entry.data.params["lr"] == "0.02"


def test_wandb_continues_one_run(run):
    run_id = json.loads((run / "trackers.json").read_text())["wandb"]
    files = sorted(run.glob("wandb/offline-run-*/*.wandb"))
    assert [file.name for file in files] == [f"run-{run_id}.wandb"] * 2
    assert b"test/mse" in files[1].read_bytes()


def test_the_profile_holds_the_steps_asked_for(run):
    events = json.loads((run / "profile/rank0.pt.trace.json").read_text())["traceEvents"]
    assert sum(event.get("name", "").startswith("Optimizer.step") for event in events) == 3


def test_time_goes_on_after_a_resume(run):
    rows = read_rows(run / "times.jsonl")
    assert [row["seconds"] for row in rows] == sorted(row["seconds"] for row in rows)
    assert [row["step"] for row in rows] == sorted(row["step"] for row in rows)
    assert {0, 4, 8, 18} <= {row["step"] for row in rows}


def test_a_trial_saves_nothing(run):
    trial = run.parent / "trial"
    assert (summary(trial)["steps"], len(losses(trial))) == (3, 3)
    assert not (trial / "checkpoints").exists()
