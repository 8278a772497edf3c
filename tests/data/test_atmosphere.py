import shutil
from itertools import islice

import netCDF4
import numpy as np
import pytest

from shardwise.data.era5 import simulate
from shardwise.data.era5.load import open_record
from shardwise.data.era5.simulate import simulate_atmosphere
from shardwise.errors import ShardwiseError


@pytest.fixture(scope="module")
def record():
    return open_record(simulate_atmosphere(19, 240))


def history(record, name):
    return np.stack([record.read(name, index)[0] for index in range(len(record.times))]).astype(float)


def test_it_is_a_global_six_hourly_record_that_says_it_is_generated(record):
    np.testing.assert_array_equal(record.lat, np.arange(-90, 91, 10))
    np.testing.assert_array_equal(record.lon, np.arange(0, 360, 10))
    assert len(record.times) == 240 and set(np.diff(record.times)) == {np.timedelta64(6, "h")}
    assert (record.levels, record.static) == ([500, 850], ["land_sea_mask"])
    assert (len(record.surface), len(record.atmospheric)) == (3, 4)
    assert "generated" in record.description
    assert all("generated" in record.attributes(name)["long_name"] for name in record.variables)
    assert record.attributes("mean_sea_level_pressure")["units"] == "Pa"


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [("2m_temperature", 240, 320), ("mean_sea_level_pressure", 93e3, 109e3), ("v_component_of_wind", -60, 60)],
)
def test_values_are_plausible_and_stationary(record, name, low, high):
    values = history(record, name)
    assert low < values.min() and values.max() < high
    early, late = (half.std() for half in np.split(values - values.mean(axis=0), 2))
    assert late == pytest.approx(early, rel=0.25)


def test_a_local_linear_model_beats_persistence_on_every_variable(record):
    for name in record.surface + record.atmospheric:
        changes = np.diff(history(record, name), axis=0)
        daily_cycle = np.stack([changes[hour:120:4].mean(axis=0) for hour in range(4)])
        persistence_error = changes[121:].std()
        changes -= daily_cycle[np.arange(len(changes)) % 4]
        neighbours = np.stack([np.roll(changes[:-1], shift, axis=-1) for shift in (-2, -1, 0, 1, 2)], axis=-1)
        weights = np.linalg.lstsq(neighbours[:120].reshape(-1, 5), changes[1:121].ravel())[0]
        assert (neighbours[120:] @ weights - changes[121:]).std() < 0.6 * persistence_error, name


def test_a_finer_and_shorter_record_has_the_same_weather(record):
    fine = open_record(simulate_atmosphere(37, 4))
    np.testing.assert_allclose(fine.read("temperature", 3)[:, ::2, ::2], record.read("temperature", 3), atol=1e-4)
    assert fine.fingerprint != record.fingerprint


def test_a_rossby_wave_on_air_at_rest_travels_west_at_its_exact_speed(monkeypatch):
    monkeypatch.setattr(simulate, "STIRRING", 0)
    flow = simulate.Flow()
    flow.climate[:] = 0
    start = np.zeros_like(flow.climate)
    order, degree = 4, 5
    start[0, order, degree] = 1e-5
    after_a_day = next(islice(flow.run(start), 3, None))[0, order, degree]
    frequency = 2 * simulate.ROTATION * order / (degree * (degree + 1))
    assert np.angle(after_a_day) == pytest.approx(frequency * simulate.DAY, rel=1e-4)


def test_rounding_errors_fade():
    flow = simulate.Flow()
    nudged = flow.climate.copy()
    nudged[0, 3, 6] += 1e-9
    one, other = (next(islice(flow.run(start), 200, None))[0] for start in (flow.climate, nudged))
    assert np.abs(one - other).max() < 1e-11


def test_the_fingerprint_ignores_another_machines_rounding(record, tmp_path, monkeypatch):
    here, fingerprint = simulate_atmosphere(19, 240), record.fingerprint
    monkeypatch.setenv("SHARDWISE_CACHE", str(tmp_path))
    (tmp_path / "era5").mkdir()
    copy = shutil.copy(here, tmp_path / "era5")
    with netCDF4.Dataset(copy, "a") as file:
        file["temperature"][0] += 1e-4
    assert open_record(simulate_atmosphere(19, 240)).fingerprint == fingerprint


@pytest.mark.parametrize(
    ("lat_points", "steps", "message"),
    [(4, 40, "5 to 721 latitudes"), (19, 2, "3 to 60,000 steps"), (721, 400, "over the limit of 8")],
)
def test_sizes_past_the_limits_are_refused(lat_points, steps, message):
    with pytest.raises(ShardwiseError, match=message):
        simulate_atmosphere(lat_points, steps)
