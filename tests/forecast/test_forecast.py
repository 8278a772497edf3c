import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr
from matplotlib.image import imread

from shardwise import RunConfig, cli
from shardwise.checkpoints.model_file import load_model
from shardwise.config import parse_config
from shardwise.data.era5.load import open_record
from shardwise.data.weather import WeatherTask
from shardwise.data.weather.forcings import RADIATION
from shardwise.data.weather.samples import Encoder
from shardwise.forecast import forecast_errors, plot_maps, plot_rmse, rmse_metrics
from shardwise.forecast.deepmind import import_graphcast
from shardwise.models.graphcast import GraphCastConfig, graphcast_layers
from shardwise.models.graphcast.convert import deepmind_names
from shardwise.models.graphcast.graphs import build_graphs
from shardwise.models.layers import LayerStack
from weather_data import PRESSURE, RAIN, TEMPERATURE, make_run, save_run, weather


@pytest.fixture
def shardwise(monkeypatch):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["shardwise", *map(str, arguments)])
        cli.main()

    return run


# A run as the recipe leaves it


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return make_run(tmp_path_factory.mktemp("trained"))


@torch.no_grad()
def test_scores_by_lead_and_their_pictures(trained, tmp_path):
    task, batch = trained.task, trained.batch
    errors = forecast_errors(task, lambda x: torch.ones(2, 84, 4), batch)
    metrics = rmse_metrics(task, {key: value.item() for key, value in errors.items()} | {"samples": 2})
    assert metrics.pop("samples") == 2 and len(metrics) == 2 * 3 * 3
    pressure = weather()[PRESSURE].values.astype(float)
    area = np.diff(np.sin(np.deg2rad([-90, -75, -45, -15, 15, 45, 75, 90])))
    for step, lead in enumerate(["", "_12h", "_18h"], 1):
        change = pressure[35 + step : 37 + step] - pressure[35:37]
        for score, forecast in {"persistence_rmse": 0, "rmse": step * task.diffs_stddev[PRESSURE][0]}.items():
            expected = np.sqrt(np.average(((forecast - change) ** 2).mean((0, 2)), weights=area))
            assert metrics[f"{score}{lead}/{PRESSURE}"] == pytest.approx(expected, rel=1e-5)
    plot_rmse(tmp_path / "rmse.png", task, metrics)
    plot_maps(tmp_path / "maps.png", task, batch, trained.model(batch[0]))
    assert imread(tmp_path / "rmse.png").std() > 0.02 and imread(tmp_path / "maps.png").std() > 0.02


@pytest.mark.parametrize("name", ["forecast.nc", "forecast.zarr"])
def test_predict_writes_the_rollout_as_cf(trained, shardwise, tmp_path, name):
    output = tmp_path / "new folder" / name
    shardwise("predict", trained.run, trained.source, "--output", output)
    with xr.open_dataset(output) as forecast:
        assert list(forecast.time.values) == [np.datetime64("2020-01-11T00")]
    shardwise("predict", trained.run, trained.source, "--output", output, "--steps", 3, "--start", "2020-01-09T18")
    assert list(output.parent.iterdir()) == [output]

    forecast, (inputs, later_forcings, _) = xr.load_dataset(output), trained.batch
    with torch.no_grad():
        steps = [trained.task.physical(p, inputs) for p in trained.task.rollout(trained.model, inputs, later_forcings)]
    expected = torch.stack(steps)[:, 0].reshape(3, 7, 12, 4).permute(0, 3, 1, 2)
    np.testing.assert_allclose(forecast[PRESSURE], expected[:, 0], rtol=0, atol=0.05)
    np.testing.assert_allclose(forecast[TEMPERATURE], expected[:, 1:3], rtol=0, atol=1e-3)
    np.testing.assert_array_equal(forecast.time, weather().time[36:39])
    assert forecast.forecast_reference_time == np.datetime64("2020-01-09T18")
    assert list(forecast.data_vars) == [PRESSURE, TEMPERATURE, RAIN]
    assert forecast[TEMPERATURE].dims == ("time", "level", "lat", "lon")
    assert forecast.level.values.tolist() == [500, 850]
    units = {name: forecast[name].units for name in (PRESSURE, "level", "lat", "lon")}
    assert units == {PRESSURE: "Pa", "level": "hPa", "lat": "degrees_north", "lon": "degrees_east"}
    assert forecast[PRESSURE].long_name and forecast.Conventions.startswith("CF-")


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda data: data.isel(lon=slice(0, None, 2)), [], "grid of 7 x 12.*input has 7 x 6"),
        (lambda data: data.drop_vars("land_sea_mask"), [], "land_sea_mask"),
        (lambda data: data.sel(level=[500]), [], "850"),
        (lambda data: data.drop_isel(time=[38]), [], "2020-01-10T12:00 is missing"),
        (lambda data: data.isel(time=[0]), [], "2019-12-31T18:00 is missing"),
        (lambda data: data.assign(data[[PRESSURE]].where(data.time < data.time[-1])), [], "NaN"),
        (lambda data: data, ["--start", "2020-01-02T03"], "2020-01-02T03:00 is missing"),
        (lambda data: data, ["--start", "noon"], "--start must be a date"),
        (lambda data: data, ["--steps", "0"], "--steps must be at least 1"),
    ],
)
def test_predict_refuses_bad_input_and_keeps_the_old_output(trained, shardwise, tmp_path, change, options, message):
    change(weather()).to_netcdf(tmp_path / "input.nc")
    (tmp_path / "old.nc").write_text("old")
    with pytest.raises(SystemExit, match=message):
        shardwise("predict", trained.run, tmp_path / "input.nc", "--output", tmp_path / "old.nc", *options)
    assert (tmp_path / "old.nc").read_text() == "old" and len(list(tmp_path.iterdir())) == 2


def test_predict_destroys_nothing(trained, shardwise, tmp_path):
    (tmp_path / "link.nc").symlink_to(trained.source)
    (tmp_path / "notes.zarr").mkdir()
    for source, output, message in [
        (trained.source, trained.source, "would replace or join the input"),
        (tmp_path / "link.nc", trained.source, "would replace or join the input"),
        (tmp_path, tmp_path / "forecast.nc", "would replace or join the input"),
        (trained.source, tmp_path / "notes.zarr", "not a Zarr store"),
        (trained.source, tmp_path / "forecast.csv", "must end in .nc or .zarr"),
    ]:
        with pytest.raises(SystemExit, match=message):
            shardwise("predict", trained.run, source, "--output", output)


def test_predict_refuses_other_runs(trained, shardwise, tmp_path):
    other = save_run(tmp_path / "tfno", {"weight": torch.zeros(1)}, recipe="tfno")
    for run, message in {other: "run of the tfno recipe", tmp_path: "not a run folder"}.items():
        with pytest.raises(SystemExit, match=message):
            shardwise("predict", run, trained.source, "--output", tmp_path / "forecast.nc")


def test_the_command_starts_without_torch():
    subprocess.run([sys.executable, "-c", "import sys, shardwise.cli; assert 'torch' not in sys.modules"], check=True)


# DeepMind's reference case


class Reference:
    def __init__(self, folder, run):
        self.folder, self.run = folder, run
        self.expected = json.loads((folder / "expected.json").read_text())
        self.ties = {int(node): senders for node, senders in self.expected["tied_points"].items()}
        self.example = xr.load_dataset(folder / "example.nc", decode_timedelta=True)
        import_graphcast(folder / "params.npz", folder, run)
        self.weights, description = load_model(run)
        self.config = GraphCastConfig(**description["config"]["model"])
        record = open_record(folder / "example.nc")
        self.task = WeatherTask.from_dict(description["task"]).on_grid(record.lat, record.lon)
        self.batch = [part[None] for part in Encoder(self.task, record, with_targets=True).sample(1, steps=2)]
        self.graphs = build_graphs(self.config, record.lat, record.lon, self.ties)

    def errors(self, forecast):
        """(steps, nodes): the largest difference from DeepMind's prediction, in diffs_stddev."""
        ours = xr.load_dataset(forecast).drop_vars(["time", "forecast_reference_time"])
        theirs = (
            xr.load_dataset(self.folder / "prediction.nc", decode_timedelta=True).squeeze("batch").drop_vars("time")
        )
        errors = abs(ours - theirs) / xr.load_dataset(self.folder / "diffs_stddev_by_level.nc")
        assert set(errors) == set(theirs)
        return errors.to_dataarray().max(["variable", "level"], skipna=False).values.reshape(2, -1)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = Path(os.environ.get("SHARDWISE_DATA", "missing"), "graphcast_reference")
    if not folder.exists():
        pytest.skip("needs SHARDWISE_DATA")
    return Reference(folder, tmp_path_factory.mktemp("reference"))


def test_inputs_match_deepmind(reference):
    expected = np.load(reference.folder / "graph.npz")["grid_node_input"]
    np.testing.assert_allclose(reference.batch[0][0], expected[:, :-3], rtol=0, atol=2e-5)


def test_losses_and_gradients_match_deepmind(reference):
    task, (inputs, later_forcings, targets), expected = reference.task, reference.batch, reference.expected
    plans = graphcast_layers(
        reference.config, task.lat, task.lon, task.in_channels, task.out_channels, reference.graphs
    )
    model = LayerStack(plans, seed=0)
    model.load_state_dict(reference.weights)
    first, second = map(task.loss, task.rollout(model, inputs, later_forcings), targets.unbind(1))
    assert first.item() == pytest.approx(expected["loss"], rel=3e-5)
    assert (first + second).item() / 2 == pytest.approx(expected["two_step_loss"], rel=3e-5)
    first.backward()
    names = deepmind_names(reference.config)
    for key, norm in expected["gradient_norm"].items():
        squares = sum(model.get_parameter(name).grad.square().sum().item() for name in names.get(key, []))
        assert squares**0.5 == pytest.approx(norm, rel=3e-5), key


def test_the_rollout_is_differentiable_through_its_steps(reference):
    task, (inputs, later_forcings, targets) = reference.task, [part.double() for part in reference.batch]
    weights = torch.randn(task.in_channels, task.out_channels, generator=torch.Generator().manual_seed(0)).double()

    def last_loss(gain):
        *_, last = task.rollout(lambda x: gain * x @ weights, inputs, later_forcings)
        return task.loss(last, targets[:, -1])

    assert torch.autograd.gradcheck(last_loss, torch.tensor(0.1, dtype=torch.float64, requires_grad=True))


def test_the_two_commands_match_deepmind_at_untied_nodes(reference, shardwise, tmp_path):
    shardwise(
        "import-graphcast", reference.folder / "params.npz", "--stats", reference.folder, "--output", tmp_path / "run"
    )
    shardwise("predict", tmp_path / "run", reference.folder / "example.nc", "--steps", 2, "--output", tmp_path / "f.nc")
    assert np.delete(reference.errors(tmp_path / "f.nc")[0], list(reference.ties)).max() < 3e-4
    forecast = xr.load_dataset(tmp_path / "f.nc")
    np.testing.assert_array_equal(forecast.time, reference.example.datetime[0, 2:])
    assert forecast.geopotential.units == "m2 s-2"
    assert "no published weights" in load_model(tmp_path / "run")[1]["license"]

    @dataclass
    class Config(RunConfig):
        model: GraphCastConfig = field(default_factory=GraphCastConfig)

    assert parse_config(Config, ["--config", str(tmp_path / "run/config.yaml")]).model == reference.config


def with_placeholders(example):
    changing = [name for name in example if "time" in example[name].dims]
    return example.assign(example[changing].where(example.time < example.time[2]))


@pytest.mark.parametrize(
    "change",
    [
        lambda example: example,
        lambda example: example.assign_coords(time=example.time - example.time[1]),
        lambda example: example.isel(time=[0, 1]),
        lambda example: example.drop_vars(RADIATION),
        with_placeholders,
    ],
    ids=["as published", "leads from the latest input", "inputs alone", "no radiation", "placeholders"],
)
def test_with_its_ties_the_rollout_matches_deepmind(reference, shardwise, tmp_path, monkeypatch, change):
    monkeypatch.setattr(
        "shardwise.forecast.predict.graphcast_layers", partial(graphcast_layers, graphs=reference.graphs)
    )
    change(reference.example).to_netcdf(tmp_path / "input.nc")
    shardwise("predict", reference.run, tmp_path / "input.nc", "--steps", 2, "--output", tmp_path / "forecast.nc")
    assert reference.errors(tmp_path / "forecast.nc").max() < 3e-4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_config:mesh_size": None}, "no valid model_config:mesh_size"),
        ({"model_config:latent_size": 32}, "has shape"),
        ({"model_config:latent_size": "wide"}, "model_config:latent_size"),
        ({"task_config:pressure_levels:2": None}, "63 input and 23 output channels"),
        ({"task_config:pressure_levels:2": 851}, "lacks level 851"),
        ({"task_config:target_variables:0": "snow"}, "lacks snow"),
        ({"task_config:forcing_variables:0": "tides"}, "tides"),
        ({"task_config:input_duration": "18h"}, "input_duration is 18h"),
        ({"description": np.array([{}], object)}, "cannot be read"),
    ],
)
def test_import_refuses_wrong_checkpoints(reference, shardwise, tmp_path, changes, message):
    entries = dict(np.load(reference.folder / "params.npz")) | changes
    np.savez(tmp_path / "params.npz", **{key: value for key, value in entries.items() if value is not None})
    with pytest.raises(SystemExit, match=message):
        shardwise(
            "import-graphcast", tmp_path / "params.npz", "--stats", reference.folder, "--output", tmp_path / "run"
        )
    assert not (tmp_path / "run").exists()


def test_import_refuses_wrong_paths(reference, shardwise, tmp_path):
    folder, new = reference.folder, tmp_path / "run"
    shutil.copy(folder / "mean_by_level.nc", tmp_path)
    for params, stats, output, message in [
        (folder / "params.npz", folder, reference.run, "already exists"),
        (folder / "params.npz", tmp_path, new, "has no stddev_by_level.nc"),
        (folder / "example.nc", folder, new, "not a whole .npz"),
        (folder / "graph.npz", folder, new, "not a GraphCast"),
        (tmp_path / "absent.npz", folder, new, "does not exist"),
    ]:
        with pytest.raises(SystemExit, match=message):
            shardwise("import-graphcast", params, "--stats", stats, "--output", output)
