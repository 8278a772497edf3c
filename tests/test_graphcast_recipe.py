"""The GraphCast recipe, launched as users launch it. test_backends.py has it on every backend but the pipeline."""

import os
import signal
import sys
from pathlib import Path

import pytest
import torch
import xarray as xr

from launching import (
    BIN,
    GRAPHCAST,
    ROOT,
    TFNO,
    Job,
    assert_same_model,
    column,
    fail,
    launcher,
    losses,
    steps,
    succeed,
    summary,
)
from shardwise.checkpoints.model_file import load_model
from shardwise.config import parse_config
from shardwise.data.era5 import simulate_atmosphere
from test_preemption import assert_interrupted

sys.path.append(str(ROOT / "recipes"))
from graphcast import Config

# Clipping that bites, and a last batch of one sample, which leaves a replica without any.
AWKWARD = [*GRAPHCAST, "--clip_norm", 0.05, "--batch_size", 5]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    run = tmp_path_factory.mktemp("reference")
    succeed(sys.executable, *AWKWARD, "--output", run)
    return run


def assert_same_result(run, reference):
    assert steps(run) == steps(reference)
    assert losses(run) == pytest.approx(losses(reference), rel=1e-4)
    assert column(run, "lr") == column(reference, "lr")
    assert summary(run)["metrics"] == pytest.approx(summary(reference)["metrics"], rel=1e-4)


@pytest.mark.parametrize(
    ("name", "ranks", "flags", "backend", "stages"),
    [
        ("deepspeed", 2, [], "pipeline", 2),
        ("pipeline", 4, [], "pipeline", 4),
        ("deepspeed", 4, ["--pipeline_stages", 2], "pipeline", 2),
        ("ddp", 2, ["--data.workers", 1], "ddp", 1),
        ("deepspeed", 2, ["--deepspeed_config", "ds_configs/zero3.json"], "zero3", 1),
    ],
)
def test_every_backend_gives_one_process_s_result(name, ranks, flags, backend, stages, reference, tmp_path):
    succeed(*launcher(name, ranks), *AWKWARD, *flags, "--output", tmp_path)
    assert_same_result(tmp_path, reference)
    assert_same_model(tmp_path, reference, tolerance=1e-3)
    result = summary(tmp_path)
    assert (result["backend"], result["pipeline_stages"]) == (backend, stages)
    assert result["parameters"] == summary(reference)["parameters"]
    assert (result["local_parameters"] < result["parameters"]) == (backend != "ddp")


def test_a_run_goes_from_two_stages_through_fsdp_to_four(reference, tmp_path):
    for name, ranks, stop in (("deepspeed", 2, 3), ("fsdp", 2, 9), ("deepspeed", 4, 99)):
        succeed(*launcher(name, ranks), *AWKWARD, "--stop_at_step", stop, "--output", tmp_path)
    assert_same_result(tmp_path, reference)


def test_a_pipeline_is_preempted(tmp_path):
    job = Job(*launcher("deepspeed"), *GRAPHCAST, "--epochs", 500, "--output", tmp_path)
    job.until_step(tmp_path, 2)
    job.process.send_signal(signal.SIGTERM)
    assert job.wait(timeout=60) != 0
    assert_interrupted(tmp_path)


def test_rollout_fine_tuning_agrees_between_backends_and_keeps_the_statistics(reference, tmp_path):
    tuning = [*AWKWARD, "--init_from", reference, "--rollout_steps", 3, "--epochs", 1, "--data.generated_steps", 50]
    succeed(sys.executable, *tuning, "--output", tmp_path / "single")
    assert load_model(tmp_path / "single")[1]["task"] == load_model(reference)[1]["task"]
    for backend in ("fsdp", "zero3"):
        succeed(*launcher(backend), *tuning, "--activation_checkpointing=true", "--output", tmp_path / backend)
        assert_same_result(tmp_path / backend, tmp_path / "single")


@pytest.mark.parametrize(
    ("name", "recipe", "message"),
    [
        ("deepspeed", [*GRAPHCAST, "--rollout_steps", 2], "Fine-tune on another backend"),
        ("deepspeed", [*GRAPHCAST, "--pipeline_stages", 2], "asks for 2 stages, but 1 rank(s)"),
        ("python", [*GRAPHCAST, "--pipeline_stages", 2], "asks for 2 stages, but the backend is single"),
        ("pipeline", TFNO, "this recipe cannot run as one"),
    ],
)
def test_what_a_pipeline_cannot_do_is_refused(name, recipe, message, tmp_path):
    assert fail(*launcher(name, 1), *recipe, "--output", tmp_path / "run").count(message) == 1
    assert not (tmp_path / "run").exists()


def test_predict_gives_the_run_s_test_error(reference, tmp_path):
    source = simulate_atmosphere(13, 41)
    truth = xr.open_dataset(source)["2m_temperature"]
    errors = []
    for index in range(37, 41):
        start = str(truth.time.values[index - 1])[:16]
        succeed(BIN / "shardwise", "predict", reference, source, "--start", start, "--output", tmp_path / f"{index}.nc")
        forecast = xr.load_dataset(tmp_path / f"{index}.nc")["2m_temperature"]
        errors.append(torch.tensor(forecast.values[0] - truth.values[index]).square().mean(-1))
    edges = torch.linspace(-97.5, 97.5, 14).clamp(-90, 90).deg2rad().sin()
    rmse = (torch.stack(errors).mean(0) @ edges.diff() / 2).sqrt().item()
    assert summary(reference)["metrics"]["test/rmse/2m_temperature"] == pytest.approx(rmse, rel=1e-3)
    assert summary(reference)["metrics"]["test/samples"] == 4
    assert {"rmse.png", "forecast.png", "curves.png"} <= {path.name for path in reference.iterdir()}


@pytest.mark.skipif("SHARDWISE_DATA" not in os.environ, reason="needs DeepMind's reference case")
def test_an_imported_checkpoint_is_fine_tuned_as_a_pipeline(tmp_path):
    case, imported = Path(os.environ["SHARDWISE_DATA"], "graphcast_reference"), tmp_path / "imported"
    succeed(BIN / "shardwise", "import-graphcast", case / "params.npz", "--stats", case, "--output", imported)
    example = xr.load_dataset(case / "example.nc").isel(batch=0, time=[0, 1, 2, 3] * 3).drop_vars("datetime")
    example.assign_coords(time=xr.date_range("2020-01-01", periods=12, freq="6h")).to_netcdf(tmp_path / "long.nc")
    recipe = [GRAPHCAST[0], "--config", imported / "config.yaml", "--init_from", imported, "--epochs", 1, "--lr", 1e-12]
    succeed(*launcher("deepspeed"), *recipe, "--data.path", tmp_path / "long.nc", "--output", tmp_path / "tuned")
    assert_same_model(tmp_path / "tuned", imported, tolerance=1e-6)
    assert load_model(tmp_path / "tuned")[1]["task"]["stddev"] == load_model(imported)[1]["task"]["stddev"]


@pytest.mark.parametrize("preset", sorted((ROOT / "recipes/configs/graphcast").glob("*.yaml")), ids=lambda p: p.stem)
def test_presets_parse(preset):
    assert parse_config(Config, ["--config", str(preset)]).model != Config().model


@pytest.mark.gpu
def test_a_pipeline_on_gpus_gives_the_cpu_s_result(reference, tmp_path):
    succeed(*launcher("deepspeed", torch.cuda.device_count()), *AWKWARD, "--output", tmp_path, gpu=True)
    assert summary(tmp_path)["device"] != "cpu"
    assert_same_result(tmp_path, reference)
