import json
import os
import pickle
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr

from shardwise import RunConfig, ShardwiseError
from shardwise.config import parse_config
from shardwise.data.era5 import handles
from shardwise.data.weather import WeatherConfig, WeatherTask, load_weather
from shardwise.data.weather.forcings import RADIATION, compute_forcing, solar_radiation
from weather_data import LAT, PRESSURE, RAIN, TEMPERATURE, batch_of, weather


@pytest.fixture
def load(tmp_path):
    def load(dataset, task=None, **options):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.nc"
        dataset.to_netcdf(path)
        return load_weather(WeatherConfig(path=str(path), **options), task)

    return load


def target_times(data, dataset, split, steps):
    """Each sample's targets as indices into `dataset`, found by their values."""
    found = []
    for inputs, _, targets in data.samples(split, steps):
        pressure = data.task.physical(targets, inputs)[..., data.task.target_slices[PRESSURE]].reshape(steps, 1, 7, 12)
        distance = np.abs(pressure.numpy() - dataset[PRESSURE].values).max((2, 3))
        assert distance.min(1).max() < 0.05
        found.append(distance.argmin(1).tolist())
    return found


def test_radiation_matches_the_reference():
    table = Path(os.environ.get("SHARDWISE_DATA", "missing"), "graphcast_reference/radiation.csv")
    if not table.exists():
        pytest.skip("needs SHARDWISE_DATA")
    rows = pd.read_csv(table)
    computed = [
        solar_radiation(np.datetime64(row.time), np.array([row.lat]), np.array([row.lon])).item()
        for row in rows.itertuples()
    ]
    np.testing.assert_allclose(computed, rows.joules_per_m2, rtol=0, atol=1.5e-4 * rows.joules_per_m2.max())


@pytest.mark.parametrize("time", ["2021-06-21T00", "2021-12-21T17", "1985-03-20T06"])
def test_the_globe_receives_a_quarter_of_the_irradiance(time):
    lat, lon = np.linspace(-90, 90, 181), np.arange(360.0)
    radiation = solar_radiation(np.datetime64(time), lat, lon)
    distance = 1 - 0.0167 * np.cos(2 * np.pi * (pd.Timestamp(time).day_of_year - 3) / 365.25)
    mean = np.average(radiation.mean(1), weights=np.cos(np.deg2rad(lat)))
    assert mean == pytest.approx(1361 * 3600 / 4 / distance**2, rel=2e-3)
    assert radiation.min() == 0
    assert np.ptp(radiation[[0, -1]], axis=1).max() < 20  # a pole is one point, local midnight included


def test_day_progress_follows_longitude():
    values = compute_forcing("day_progress_sin", np.datetime64("2020-05-01T06"), LAT, np.array([0.0, 90, 180]))
    np.testing.assert_allclose(values.ravel(), [1, 0, -1], atol=1e-6)


def test_a_task_uses_what_the_data_has_and_survives_json(load):
    data = load(weather())
    task = WeatherTask.from_dict(json.loads(json.dumps(data.task.to_dict())))
    assert task.to_dict() == data.task.to_dict()
    assert task.target_variables == [PRESSURE, TEMPERATURE, RAIN]
    assert task.static_variables == ["land_sea_mask"]
    assert (task.in_channels, task.out_channels) == (2 * 4 + 1 + 3 * 5, 4)
    assert task.attributes[PRESSURE]["units"] == "Pa"
    samples = pickle.loads(pickle.dumps(data.samples("train", 3)))
    assert [(t.shape, t.dtype) for t in samples[0]] == [
        (shape, torch.float32) for shape in [(84, 24), (2, 84, 5), (3, 84, 4)]
    ]
    assert data.samples("train", 1)[0][1].shape == (0, 84, 5)
    with pytest.raises(ShardwiseError, match="format 3"):
        WeatherTask.from_dict(task.to_dict() | {"format": 3})


def test_statistics_open_each_file_once(tmp_path, monkeypatch):
    for start in range(0, 40, 4):
        weather().drop_vars("land_sea_mask").isel(time=slice(start, start + 4)).to_netcdf(tmp_path / f"{start}.nc")
    monkeypatch.setattr(handles, "MAX_OPEN", 2)
    opened, handle = [], handles._netcdf_handle
    monkeypatch.setattr(handles, "_netcdf_handle", lambda path, mode: opened.append(path) or handle(path, mode))
    load_weather(WeatherConfig(path=str(tmp_path)))
    assert opened.count(str(tmp_path / "16.nc")) == 2  # the first time is for its names and times


def test_targets_stay_inside_their_split(load):
    dataset = weather()
    data = load(dataset)
    assert target_times(data, dataset, "train", 2) == [[t, t + 1] for t in range(2, 31)]
    assert target_times(data, dataset, "validation", 2) == [[32, 33], [33, 34], [34, 35]]
    assert target_times(data, dataset, "test", 1) == [[36], [37], [38], [39]]
    by_date = load(dataset, validation_start="2020-01-06", test_start="2020-01-10T18:00")
    assert target_times(by_date, dataset, "validation", 1) == [[t] for t in range(20, 39)]
    assert by_date.fingerprint != data.fingerprint == load(dataset).fingerprint


def test_neither_samples_nor_statistics_span_a_gap(load):
    dataset = weather()
    data = load(dataset.drop_isel(time=[5]), validation_start="2020-01-04")
    assert target_times(data, dataset, "train", 2) == [[2, 3], [3, 4], [8, 9], [9, 10], [10, 11]]
    changes = np.diff(dataset[PRESSURE].values[:12].astype(float), axis=0)
    assert data.task.diffs_stddev[PRESSURE] == pytest.approx([np.delete(changes, [4, 5], 0).std()], rel=1e-9)


def test_statistics_come_from_training_times_alone(load):
    dataset = weather()
    dataset[TEMPERATURE][32:] += 1000
    task, training = load(dataset).task, dataset[TEMPERATURE].values[:32].astype(float)
    assert task.mean[TEMPERATURE] == pytest.approx(training.mean((0, 2, 3)), rel=1e-9)
    assert task.stddev[TEMPERATURE] == pytest.approx(training.std((0, 2, 3)), rel=1e-9)
    assert task.diffs_stddev[TEMPERATURE] == pytest.approx(np.diff(training, axis=0).std((0, 2, 3)), rel=1e-9)


def test_constant_fields_become_zeros(load):
    dataset = weather()
    dataset[PRESSURE][:], dataset["land_sea_mask"][:] = 101325.1, 0.3
    data = load(dataset)
    inputs, _, targets = data.samples("train")[0]
    assert inputs.isfinite().all() and targets.isfinite().all()
    assert not inputs[:, data.task.input_slices[PRESSURE, 0]].any()
    assert not inputs[:, data.task.input_slices["land_sea_mask", 0]].any()


@pytest.mark.parametrize("no_inputs", [[], [RAIN, RADIATION]])
def test_a_perfect_model_is_shown_the_true_inputs_at_every_step(load, no_inputs):
    dataset = weather()
    task = load(dataset).task
    data = load(dataset, replace(task, input_variables=sorted(set(task.input_variables) - set(no_inputs))))
    inputs, later_forcings, targets = batch_of(data.samples("train", 4), 1)
    single_steps = iter(data.samples("train", 1))

    def oracle(shown):
        true_inputs, _, true_targets = next(single_steps)
        torch.testing.assert_close(shown[0], true_inputs, atol=1e-4, rtol=0)
        return true_targets

    predictions = torch.stack(list(data.task.rollout(oracle, inputs, later_forcings)), 1)
    torch.testing.assert_close(predictions, targets, atol=1e-5, rtol=0)
    rain = data.task.physical(predictions[:, 3], inputs)[0, :, -1]
    np.testing.assert_allclose(rain, dataset[RAIN][5].values.ravel(), atol=1e-8)
    persistence = data.task.physical(data.task.persistence(inputs), inputs)[0, :, -1]
    expected = task.mean[RAIN][0] if no_inputs else dataset[RAIN][1].values.ravel()
    np.testing.assert_allclose(persistence, expected, atol=1e-8)


def test_errors_are_area_weighted_and_in_physical_units(load):
    dataset = weather()
    data = load(dataset)
    inputs, _, targets = batch_of(data.samples("test"))
    area = np.cos(np.deg2rad(LAT)) * np.sin(np.deg2rad(15))
    area[[0, -1]] = np.sin(np.deg2rad(7.5)) ** 2
    changes = dataset.astype(float).isel(time=[35, 36, 37]).diff("time") ** 2
    expected = changes.weighted(xr.DataArray(area, dims="lat")).mean()
    errors = data.task.squared_errors(data.task.persistence(inputs), targets[:, 0])
    np.testing.assert_allclose(errors, [expected[name] for name in data.task.target_variables], rtol=1e-5)


def test_loss_weights_levels_and_variables(load):
    task = load(weather()).task
    with torch.inference_mode():
        task.loss(torch.zeros(1, 84, 4), torch.zeros(1, 84, 4))
    prediction = torch.tensor([1.0, 2, 3, 4]).repeat(2, 84, 1).requires_grad_()
    loss = task.loss(prediction, torch.zeros(2, 84, 4), "weighted")
    assert loss.item() == pytest.approx(0.1 * 1 + (500 * 4 + 850 * 9) / 1350 + 0.1 * 16)
    assert task.loss(prediction, torch.zeros(2, 84, 4), "mse").item() == pytest.approx(7.5)
    loss.backward()


def test_variable_weights_replace_the_published_ones(load):
    task = load(weather(), variable_weights={"mean_sea_level_pressure": 5}).task
    prediction = torch.zeros(1, 84, 4)
    prediction[..., task.target_slices["mean_sea_level_pressure"]] = 2
    assert task.loss(prediction, torch.zeros(1, 84, 4)).item() == pytest.approx(5 * 4)
    with pytest.raises(ShardwiseError, match="variable_weights names pressure"):
        load(weather(), variable_weights={"pressure": 5})


def test_batch_arithmetic_never_reads_a_value_on_the_host(load):
    data = load(weather())
    task, (inputs, forcings, targets) = data.task, (part.to("meta") for part in batch_of(data.samples("train", 2)))
    *_, prediction = task.rollout(torch.nn.Linear(24, 4, device="meta"), inputs, forcings)
    task.loss(prediction, targets[:, -1]).backward()
    assert task.squared_errors(task.persistence(inputs), targets[:, 0]).shape == (3,)
    assert task.physical(prediction, inputs).is_meta


def test_a_given_task_keeps_its_statistics_and_names_what_is_missing(load):
    dataset = weather()
    task = load(dataset.sel(level=[850]).drop_vars(RAIN)).task
    assert load(2 * dataset, task).task.to_dict() == task.to_dict()
    with pytest.raises(ShardwiseError, match="land_sea_mask"):
        load(dataset.drop_vars("land_sea_mask"), task)
    with pytest.raises(ShardwiseError, match="850"):
        load(dataset.sel(level=[500]), task)
    with pytest.raises(ShardwiseError, match=r"data\.step_hours is 12"):
        load(dataset, task, step_hours=12)


def test_an_empty_split_is_refused_with_the_numbers(load):
    with pytest.raises(ShardwiseError, match=r"test split has no sample.*36 train, 4 validation, 0 test"):
        load(weather(), test_start="2030")
    with pytest.raises(ShardwiseError, match=r"train split has no sample.*3 times"):
        load(weather(3))
    with pytest.raises(ShardwiseError, match=r"validation split has no sample: one takes 7 times"):
        load(weather()).samples("validation", 5)


def test_without_a_path_the_data_are_generated():
    data = load_weather(WeatherConfig(generated_lat_points=13, generated_steps=20))
    assert "generated" in data.description
    assert len(data.task.lat) == 13 and len(data.samples("train")) == 14


@dataclass
class Config(RunConfig):
    data: WeatherConfig = field(default_factory=WeatherConfig)


@pytest.mark.parametrize("date", ["2019", "2019-02-03", "2019-02-03T06:00:00", "2019-02-03 06:00:00"])
def test_unquoted_dates_stay_strings(tmp_path, date):
    (tmp_path / "layer.yaml").write_text(f"data:\n  validation_start: {date}\n  path: gs://bucket/era5.zarr\n")
    config = parse_config(Config, ["--config", str(tmp_path / "layer.yaml"), "--data.test_start", "2020"])
    stored = config.resolved()["data"]
    assert (stored["validation_start"], stored["test_start"], stored["path"]) == (date, "2020", "gs://bucket/era5.zarr")


@pytest.mark.parametrize(
    "options",
    [
        {"test_start": "yesterday"},
        {"test_start": "2020-13-01"},
        {"validation_start": "2021", "test_start": "2020"},
        {"step_hours": 0},
        {"workers": -1},
        {"variables": []},
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises(ShardwiseError, match=f"data.{next(iter(options))}"):
        WeatherConfig(**options)
