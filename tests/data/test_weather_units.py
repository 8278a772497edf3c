"""Units, wherever weather data meet a model or each other."""

import numpy as np
import pytest
import torch
import xarray as xr

from shardwise import ShardwiseError
from shardwise.data.era5.load import open_record
from shardwise.data.era5.units import conversion
from shardwise.data.weather import WeatherTask
from shardwise.forecast.predict import predict
from weather_data import PRESSURE, RAIN, TEMPERATURE, load, make_run, save, weather


@pytest.mark.parametrize(
    ("name", "value", "spellings", "expected", "wanted"),
    [
        ("", 1013, "hPa,mb,mbar,millibars,Millibar,hectopascals,hectoPascal", 101300, "Pa"),
        ("", 101300, "Pascal,pascals,pa,N m-2,N/m^2,kg m-1 s-2", 101.3, "kPa"),
        ("", 20, "degC,°C,C,celsius,degrees_Celsius,deg_C,degree C,degrees C", 293.15, "K"),
        ("", 373.15, "K,kelvin,Kelvin,kelvins,degK,degrees_K", 212, "degF"),
        ("", 1852, "m s**-1,m/s,m s^-1,ms-1,m.s-1,m s⁻¹,meters per second,m/sec,m*s**-1", 3600, "knots"),
        ("", 36, "km/h,km h-1,km hr**-1", 10, "m s-1"),
        ("", 50, "%,percent", 0.5, "(0 - 1)"),
        ("", 5, "g/kg,g kg**-1", 0.005, "kg kg-1"),
        ("", 1, "1/s,s**-1,/s", 1, "s-1"),
        ("", 180, "degrees_north,degree_N,degreesE,degrees east,degree", np.pi, "radians"),
        ("", 45, "decimal_degrees,Decimal Degrees,arc_degree,degrees latitude,degrees_longitude", 45, "degrees"),
        (RAIN, 6, "mm,kg m**-2,kg/m2,kg/m^2,millimeters", 0.006, "m of water equivalent"),
        ("geopotential", 1000, "gpm,m,geopotential metres", 9806.65, "m**2 s**-2"),
        ("geopotential", 9806.65, "m2/s2,J kg-1,m^2/s^2", 100, "dam"),
    ],
)
def test_spellings_and_conversions(name, value, spellings, expected, wanted):
    for given in spellings.split(","):
        scale, offset = conversion(given, wanted, name)
        assert scale * value + offset == pytest.approx(expected, rel=1e-9), given


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ("K", "Pa"),
        ("m", "m2 s-2"),
        ("W m-2", "J m-2"),
        ("furlongs", "m"),
        ("0.1 K", "K"),
        ("1e-5 s-1", "s-1"),
        ("10**-3 m", "m"),
        ("degrees_west", "degrees"),
    ],
)
def test_other_quantities_are_not_converted(given, wanted):
    assert conversion(given, wanted, "boundary_layer_height") is None


OTHER_UNITS = {PRESSURE: (0.01, 0, "millibars"), TEMPERATURE: (1, -273.15, "degC"), RAIN: (1000, 0, "kg m**-2")}
OTHER_UNITS["land_sea_mask"] = (100, 0, "%")


def in_other_units(data, names=OTHER_UNITS, **attributes):
    for name in names:
        scale, offset, units = OTHER_UNITS[name]
        data[name] = data[name].astype(float) * scale + offset
        data[name].attrs = attributes.get("attrs", {"units": units})
    return data


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return make_run(tmp_path_factory.mktemp("trained"))


def test_a_forecast_is_the_same_from_other_units(trained, tmp_path):
    predict(trained.run, str(trained.source), tmp_path / "a.nc", steps=2)
    predict(trained.run, str(save(tmp_path / "other", in_other_units(weather()))), tmp_path / "b.nc", steps=2)
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "a.nc"), xr.load_dataset(tmp_path / "b.nc"))


def test_training_on_from_other_units_and_a_mixed_folder_give_the_same_samples(tmp_path):
    first = load(save(tmp_path / "a", weather()))
    other = load(save(tmp_path / "b", in_other_units(weather())), first.task)
    mixed = load(
        save(tmp_path / "c", in_other_units(weather().isel(time=slice(9))), weather().isel(time=slice(5, None)))
    )
    for data in (other, mixed):
        assert data.task.data_units == {PRESSURE: "Pa", TEMPERATURE: "K", RAIN: "m", "land_sea_mask": "1"}
        torch.testing.assert_close(data.samples("train")[2], first.samples("train")[2])
    back = load(tmp_path / "a", load(tmp_path / "b").task)
    assert back.task.data_units[PRESSURE] == "millibars"
    torch.testing.assert_close(back.samples("train")[2], first.samples("train")[2], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", OTHER_UNITS)
@pytest.mark.parametrize("label", ["none", "stale", "furlongs"])
def test_other_units_that_a_file_does_not_own_to_are_refused(trained, name, label, tmp_path):
    attrs = {"none": {}, "stale": weather()[name].attrs}.get(label, {"units": label})
    source = save(tmp_path / "data", in_other_units(weather(), [name], attrs=attrs))
    with pytest.raises(ShardwiseError, match=f"{name} .*the model's"):
        predict(trained.run, str(source), tmp_path / "forecast.nc")
    with pytest.raises(ShardwiseError, match=f"{name} .*the model's"):
        load(source, trained.task)


def test_unlabelled_hectopascals_are_neither_called_pascals_nor_mixed_with_them(tmp_path):
    data = in_other_units(weather(), [PRESSURE], attrs={})
    assert load(save(tmp_path / "a", data)).task.data_units[PRESSURE] == "unknown"
    with pytest.raises(ShardwiseError, match="as if in other units"):
        load(save(tmp_path / "b", data.isel(time=slice(20)), weather().isel(time=slice(20, None))))


def test_a_task_of_format_1_gains_what_is_known_of_its_statics(tmp_path):
    data = weather()
    data["geopotential_at_surface"] = 9806.65 * data.land_sea_mask
    first = load(save(tmp_path / "a", data))
    targets = {name: first.task.attributes[name] for name in first.task.target_variables}
    task = WeatherTask.from_dict(first.task.to_dict() | {"format": 1, "attributes": targets})
    data["geopotential_at_surface"] = (1000 * data.land_sea_mask).assign_attrs(units="gpm")
    torch.testing.assert_close(load(save(tmp_path / "b", data), task).samples("test")[0], first.samples("test")[0])
    with pytest.raises(ShardwiseError, match="land_sea_mask is not in the model's units"):
        load(save(tmp_path / "c", in_other_units(data, ["land_sea_mask"])), task)


@pytest.mark.parametrize(
    ("units", "scale"), [("Pascal", 100), ("pa", 100), ("", 100), ("mb", 1), ("kPa", 0.1), ("bar", 1e-3)]
)
def test_coordinates_are_read_in_their_units(units, scale, tmp_path):
    data = weather()
    radians = {axis: (axis, np.deg2rad(data[axis].values), {"units": "radians"}) for axis in ("lat", "lon")}
    other = data.assign_coords(level=("level", data.level.values * scale, {"units": units}), **radians)
    assert open_record(save(tmp_path / "a", other)).fingerprint == open_record(save(tmp_path / "b", data)).fingerprint


def test_levels_in_metres_are_refused(tmp_path):
    with pytest.raises(ShardwiseError, match=r"not distinct pressures.*500 to 850 m\."):
        open_record(save(tmp_path, weather().assign_coords(level=("level", [500, 850], {"units": "m"}))))
