"""Run folders that earlier releases wrote. Never regenerate one: add another when the format changes."""

import json
import shutil
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import xarray as xr

from launching import ROOT, SEVERAL, as_json, launcher, losses, run_here, steps, succeed, summary
from shardwise import cli

STORED = sorted(
    path for path in (ROOT / "tests/stored").glob("format*") if path.is_dir() and "-state-" not in path.name
)
DATA = ROOT / "tests/stored/data"  # generated noise


def resume(run, *flags):
    about = json.loads((run / "run.json").read_text())
    moved = ["--data.path", DATA / Path(path).name] if (path := about["config"]["data"]["path"]) else []
    recipe = ROOT / f"recipes/{about['recipe']}.py"
    return [recipe, "--config", run / "config.yaml", "--stop_at_step=null", *moved, *flags, "--output", run]


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    commands = [resume(shutil.copytree(stored, folder / stored.name)) for stored in STORED]
    before_sorters = shutil.copytree(Path(__file__).parents[1] / "stored/format1-tfno", folder / "refused")
    commands.append(resume(before_sorters, "--sorter", "D-RR"))
    return folder, succeed(*launcher("torchrun"), SEVERAL, as_json(commands))


@pytest.mark.parametrize("stored", STORED, ids=lambda path: path.name)
def test_a_stored_run_resumes_and_ends_as_it_would_have(stored, resumed):
    run, output = resumed[0] / stored.name, resumed[1]
    assert f"Resuming after step {summary(stored)['steps']}, from {run}" in output
    unbroken = json.loads(stored.with_suffix(".json").read_text())
    assert steps(run) == list(range(1, len(unbroken["losses"]) + 1))
    assert losses(run) == pytest.approx(unbroken["losses"], rel=1e-4)
    assert summary(run)["metrics"] == pytest.approx(unbroken["metrics"], rel=1e-4)


def test_an_option_that_a_stored_run_predates_counts_as_its_default(resumed):
    assert "sorter was None and is now D-RR" in (resumed[0] / "refused.txt").read_text()


def predict(run, source, output, *flags):
    with patch.object(sys, "argv", ["shardwise", "predict", *map(str, (run, source, "--output", output, *flags))]):
        cli.main()
    return output


@pytest.mark.parametrize("damaged", [False, True])
def test_a_tfno_from_an_odd_grid_predicts_as_it_did(damaged, tmp_path):
    run = shutil.copytree(ROOT / "tests/stored/format1-tfno-odd", tmp_path / "run")
    if damaged:
        (run / "model.safetensors").write_bytes((run / "model.safetensors").read_bytes()[:-4] + bytes(4))
    predicted = np.load(predict(run, DATA / "fields.npy", tmp_path / "out.npy"))
    np.testing.assert_allclose(predicted, np.load(ROOT / "tests/stored/format1-tfno-odd.npy"), rtol=1e-5)
    assert (run / "damaged_1_model.safetensors").exists() == damaged


@pytest.mark.parametrize("part", ["", "model.safetensors", "checkpoints/step_000000005_epoch_000001"])
def test_a_run_that_starts_from_that_tfno_computes_as_it_did(part, tmp_path):
    stored = ROOT / "tests/stored/format1-tfno-odd"
    flags = ["--stop_at_step=null", "--epochs", 1, "--lr", 1e-12, "--init_from", stored / part]
    run_here([ROOT / "recipes/tfno.py", "--config", stored / "config.yaml", *flags, "--output", tmp_path / "run"])
    predicted = np.load(predict(tmp_path / "run", DATA / "fields.npy", tmp_path / "out.npy"))
    np.testing.assert_allclose(predicted, np.load(stored.with_suffix(".npy")), rtol=1e-5)


def test_a_stored_weather_model_forecasts_as_it_did(tmp_path):
    stored = ROOT / "tests/stored/format1-graphcast-files"
    forecast = predict(stored, DATA / "weather.nc", tmp_path / "out.nc", "--steps", 2)
    xr.testing.assert_allclose(xr.load_dataset(forecast), xr.load_dataset(stored.with_suffix(".nc")), rtol=1e-6)
