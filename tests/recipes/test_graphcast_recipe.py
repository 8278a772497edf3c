"""The GraphCast recipe, launched as users launch it. test_backends.py has it on every backend but the pipeline."""

import os
import signal
import sys
from pathlib import Path

import pytest
import torch
import xarray as xr
from graphcast import Config

from launching import (
    BIN,
    GRAPHCAST,
    PLAIN,
    ROOT,
    SEVERAL,
    TFNO,
    Job,
    as_json,
    assert_interrupted,
    assert_same_model,
    assert_same_result,
    launcher,
    losses,
    run_here,
    succeed,
    summary,
)
from plain_loops import train_plainly
from shardwise.checkpoints.model_file import load_model
from shardwise.config import parse_config
from shardwise.data.era5.simulate import simulate_atmosphere
from shardwise.forecast.predict import predict

# Clipping that bites, and a last batch of one sample, which leaves a replica without any.
AWKWARD = [*GRAPHCAST, "--clip_norm", 0.05, "--batch_size", 5]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    run = tmp_path_factory.mktemp("reference")
    succeed(sys.executable, *AWKWARD, "--output", run)
    return run


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The run in "moved" goes from two stages, through FSDP, to four."""
    folder = tmp_path_factory.mktemp("pipelines")

    def launch(start, runs):
        succeed(*start, SEVERAL, as_json([*command, "--output", folder / name] for name, command in runs.items()))

    two = {
        "moved": [*AWKWARD, "--stop_at_step", 3],
        "plain-kernels": [PLAIN, *AWKWARD],
        "refused-rollout": [*GRAPHCAST, "--rollout_steps", 2],
        "refused-stages": [*GRAPHCAST, "--pipeline_stages", 4],
    }
    if "SHARDWISE_DATA" in os.environ:
        two["tuned"] = fine_tuning_of_an_import(folder)
    succeed(*launcher("deepspeed"), *AWKWARD, "--output", folder / "two")
    launch(launcher("deepspeed", 2, "--no_local_rank"), two)
    launch(launcher("fsdp"), {"moved": [*AWKWARD, "--stop_at_step", 9]})
    four = {"four": AWKWARD, "two-by-two": [*AWKWARD, "--pipeline_stages", 2], "moved": AWKWARD, "refused-tfno": TFNO}
    launch(launcher("pipeline", 4), four)
    run_here([*GRAPHCAST, "--pipeline_stages", 2, "--output", folder / "refused-single"])
    return folder


def fine_tuning_of_an_import(folder):
    case, imported = Path(os.environ["SHARDWISE_DATA"], "graphcast_reference"), folder / "imported"
    succeed(BIN / "shardwise", "import-graphcast", case / "params.npz", "--stats", case, "--output", imported)
    example = xr.load_dataset(case / "example.nc").isel(batch=0, time=[0, 1, 2, 3] * 3).drop_vars("datetime")
    example.assign_coords(time=xr.date_range("2020-01-01", periods=12, freq="6h")).to_netcdf(folder / "long.nc")
    recipe = [GRAPHCAST[0], "--config", imported / "config.yaml", "--init_from", imported, "--epochs", 1, "--lr", 1e-12]
    return [*recipe, "--data.path", folder / "long.nc"]


@pytest.mark.parametrize(("name", "stages"), [("two", 2), ("four", 4), ("two-by-two", 2), ("moved", 4)])
def test_every_layout_gives_one_process_s_result(name, stages, reference, folder):
    assert_same_result(folder / name, reference)
    assert_same_model(folder / name, reference, tolerance=1e-3)
    result = summary(folder / name)
    assert (result["backend"], result["pipeline_stages"]) == ("pipeline", stages)
    assert result["local_parameters"] < result["parameters"] == summary(reference)["parameters"]


def test_one_process_and_a_pipeline_of_plain_kernels_equal_plain_pytorch(reference, folder):
    expected = train_plainly(AWKWARD)
    expected.assert_equals(reference)
    expected.assert_equals(folder / "plain-kernels")
    assert summary(folder / "plain-kernels")["backend"] == "pipeline"


def test_deepspeed_runs_it_without_a_pipeline_if_the_json_says_so(reference, tmp_path):
    flags = ["--deepspeed_config", "ds_configs/zero3.json", "--stop_at_step", 2]
    succeed(*launcher("deepspeed", 1), *AWKWARD, *flags, "--output", tmp_path)
    assert summary(tmp_path)["backend"] == "zero3"
    assert losses(tmp_path) == pytest.approx(losses(reference)[:2], rel=1e-4)


def test_a_pipeline_is_preempted(tmp_path):
    job = Job(*launcher("deepspeed"), *GRAPHCAST, "--epochs", 500, "--output", tmp_path)
    job.until_step(tmp_path, 2)
    job.process.send_signal(signal.SIGTERM)
    assert job.wait(timeout=60) != 0
    assert_interrupted(tmp_path)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("rollout", "Fine-tune on another backend"),
        ("stages", "asks for 4 stages, but 2 rank(s)"),
        ("single", "asks for 2 stages, but the backend is single"),
        ("tfno", "this recipe cannot run as one"),
    ],
)
def test_what_a_pipeline_cannot_do_is_refused(name, message, folder):
    assert message in (folder / f"refused-{name}.txt").read_text()
    assert not (folder / f"refused-{name}").exists()


def test_predict_gives_the_run_s_test_error(reference, tmp_path):
    source = simulate_atmosphere(13, 41)
    truth = xr.open_dataset(source)["2m_temperature"]
    errors = []
    for index in range(37, 41):
        start = str(truth.time.values[index - 1])[:16]
        if errors:
            predict(reference, str(source), tmp_path / f"{index}.nc", start=start)
        else:
            succeed(BIN / "shardwise", "predict", reference, source, "--start", start, "--output", tmp_path / "37.nc")
        forecast = xr.load_dataset(tmp_path / f"{index}.nc")["2m_temperature"]
        errors.append(torch.tensor(forecast.values[0] - truth.values[index]).square().mean(-1))
    edges = torch.linspace(-97.5, 97.5, 14).clamp(-90, 90).deg2rad().sin()
    rmse = (torch.stack(errors).mean(0) @ edges.diff() / 2).sqrt().item()
    assert summary(reference)["metrics"]["test/rmse/2m_temperature"] == pytest.approx(rmse, rel=1e-3)
    assert summary(reference)["metrics"]["test/samples"] == 4
    assert {"rmse.png", "forecast.png", "curves.png"} <= {path.name for path in reference.iterdir()}


@pytest.mark.skipif("SHARDWISE_DATA" not in os.environ, reason="needs DeepMind's reference case")
def test_an_imported_checkpoint_is_fine_tuned_as_a_pipeline(folder):
    assert_same_model(folder / "tuned", folder / "imported", tolerance=1e-6)
    assert load_model(folder / "tuned")[1]["task"]["stddev"] == load_model(folder / "imported")[1]["task"]["stddev"]


@pytest.mark.parametrize("preset", sorted((ROOT / "recipes/configs/graphcast").glob("*.yaml")), ids=lambda p: p.stem)
def test_presets_parse(preset):
    assert parse_config(Config, ["--config", str(preset)]).model != Config().model
