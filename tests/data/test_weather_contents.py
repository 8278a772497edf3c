"""What the pass over a record's values notices, and what its reader refuses or names."""

import shutil
import zipfile

import numpy as np
import pytest
import xarray as xr
import zarr

from shardwise import ShardwiseError
from shardwise.data.era5.load import open_record
from shardwise.data.era5.record import Record
from shardwise.data.era5.simulate import simulate_atmosphere
from weather_data import HOUR, PRESSURE, RAIN, START, TEMPERATURE, era5_dataset, load, save, serving, weather


def changed(index, by=5000):
    data = weather()
    data[PRESSURE][index, 3, 4] += by
    return data


@pytest.mark.parametrize("index", [0, 17, 33, 39])
def test_one_nan_in_any_split_is_found_before_training(index, tmp_path):
    task = load(save(tmp_path / "whole", weather())).task
    for given in (None, task):
        with pytest.raises(ShardwiseError, match=f"{PRESSURE} has 1 missing .* at {START + 6 * index * HOUR}"):
            load(save(tmp_path / "holed", changed(index, np.nan)), given)


def test_the_fingerprint_covers_the_values_in_use_and_no_others(tmp_path):
    first = load(save(tmp_path / "a", weather()))
    weather().transpose("lon", ...).to_zarr(tmp_path / "b.zarr", consolidated=False)
    assert load(tmp_path / "b.zarr").fingerprint == load(tmp_path / "a", first.task).fingerprint == first.fingerprint
    others = [load(save(tmp_path / "a", changed(index)), first.task).fingerprint for index in (5, 33, 37)]
    assert len({first.fingerprint, *others}) == 4
    assert {other.in_format_1() for other in others} == {first.fingerprint.in_format_1()}
    narrow = [load(save(tmp_path / "a", data), variables=["t"]).fingerprint for data in (weather(), changed(5))]
    assert narrow[0] == narrow[1]


def test_an_edited_copy_of_the_generated_atmosphere_has_another_fingerprint(tmp_path):
    data = xr.load_dataset(simulate_atmosphere(13, 20))
    first = load(save(tmp_path, data))
    data[PRESSURE][5:-5] += 5000
    assert load(save(tmp_path, data), first.task).fingerprint != first.fingerprint


def test_a_record_is_read_once_and_then_not_again(tmp_path, monkeypatch):
    reads, read = [], Record.read
    monkeypatch.setattr(Record, "read", lambda record, *field: reads.append(field) or read(record, *field))
    task = load(save(tmp_path, weather())).task
    assert len(reads) == len(set(reads)) == 3 * 40 + 1
    load(tmp_path), load(tmp_path, task)
    assert len(reads) == 3 * 40 + 1


def test_statistics_follow_the_last_chunk_of_many(tmp_path):
    weather().to_zarr(tmp_path, zarr_format=2, consolidated=False, encoding={TEMPERATURE: {"chunks": (1, 2, 7, 12)}})
    for number in range(5100):  # as an earlier variable's chunks would, these sort first
        (tmp_path / "lat" / f"{number}.0").touch()
    before = load(tmp_path).task.mean[TEMPERATURE]
    zarr.open_array(tmp_path / TEMPERATURE, mode="r+")[9] += 32
    assert load(tmp_path).task.mean[TEMPERATURE] == pytest.approx(np.add(before, 1), abs=1e-4)


@pytest.fixture
def server(tmp_path):
    with serving(tmp_path) as served:
        yield served


def test_a_served_store_is_measured_again_when_it_is_rewritten(tmp_path, server):
    weather().to_zarr(tmp_path / "a", zarr_format=2)
    first = load(f"{server[0]}/a")
    assert first.fingerprint == load(tmp_path / "a").fingerprint
    changed(5).assign_attrs(history="corrected").to_zarr(tmp_path / "a", zarr_format=2, mode="w")
    assert load(f"{server[0]}/a", first.task).fingerprint != first.fingerprint


def test_files_that_differ_inside_their_overlap_are_refused(tmp_path):
    save(tmp_path, weather().isel(time=slice(25)), changed(20, 2).isel(time=slice(15, None)))
    with pytest.raises(ShardwiseError, match=rf"{PRESSURE} has conflicting .* 2020-01-06T00.*0\.nc and .*1\.nc"):
        load(tmp_path)


PACKED = {"dtype": "int16", "scale_factor": 0.1, "add_offset": 1e5}


@pytest.mark.filterwarnings("ignore:saving variable")
@pytest.mark.parametrize(
    ("zarr_format", "encoding", "message"),
    [
        (2, PACKED, "lacks a chunk"),
        (3, PACKED | {"_FillValue": -32767}, "lacks a chunk"),
        (2, {"_FillValue": None}, "lacks a chunk"),
        (3, {"fill_value": 0.0}, "lacks a chunk"),
        (2, PACKED | {"_FillValue": -32767}, "has 84 missing"),
        (3, {}, "has 84 missing"),
    ],
)
@pytest.mark.parametrize("chunk", [0, 4])
def test_a_lost_chunk_is_refused(zarr_format, encoding, message, chunk, tmp_path):
    encoding = {PRESSURE: encoding | {"chunks": (4, 7, 12)}}
    weather().to_zarr(tmp_path, zarr_format=zarr_format, consolidated=False, encoding=encoding)
    assert load(tmp_path).task.mean[PRESSURE] == pytest.approx([1e5], abs=50)
    (tmp_path / PRESSURE / (f"{chunk}.0.0" if zarr_format == 2 else f"c/{chunk}/0/0")).unlink()
    with pytest.raises(ShardwiseError, match=f"{PRESSURE} .*{message}"):
        load(tmp_path)


def test_omitted_dry_chunks_are_refused_with_a_remedy_that_works(tmp_path):
    data = weather()
    data[RAIN][8:12] = 0
    data.to_zarr(tmp_path / "a", consolidated=False, encoding={RAIN: {"chunks": (4, 7, 12), "fill_value": 0.0}})
    with pytest.raises(ShardwiseError, match=r"2020-01-03T00.*write_empty_chunks=True"):
        load(tmp_path / "a")
    xr.open_zarr(tmp_path / "a", consolidated=False, chunks=None).to_zarr(
        tmp_path / "b", consolidated=False, write_empty_chunks=True
    )
    assert load(tmp_path / "b").fingerprint == load(save(tmp_path / "c", data)).fingerprint


def padded(data, before, after):
    return data.reindex(time=START + np.arange(-before, 40 + after) * 6 * HOUR)


@pytest.mark.parametrize(("before", "after"), [(0, 1), (3, 0), (100, 300), (1995, 1165)])
def test_padding_is_left_out_and_named(before, after, tmp_path, caplog):
    data = weather()
    data["land_sea_mask"] = data.land_sea_mask.expand_dims(time=data.time)  # ARCO-ERA5 pads its statics too
    padded(data, before, after).to_zarr(tmp_path / "a", zarr_format=2)
    assert load(tmp_path / "a").fingerprint == load(save(tmp_path / "b", weather())).fingerprint
    assert f"the {after or before:,} time(s) from" in caplog.text and "padding" in caplog.text


@pytest.mark.parametrize("hole", range(30, 39))
def test_a_hole_is_not_taken_for_the_start_of_the_padding(hole, tmp_path):
    with pytest.raises(ShardwiseError, match=r"missing values \(NaN\)"):
        load(save(tmp_path, padded(weather().drop_isel(time=hole), 0, 24)))


def test_whatever_goes_unused_is_named(tmp_path, caplog):
    data = weather().drop_vars([TEMPERATURE, "level"])
    task = load(save(tmp_path / "first", data.drop_vars(RAIN))).task
    off_step = data.drop_vars("land_sea_mask").isel(time=[3]).assign_coords(time=[START + HOUR])
    folder = save(
        tmp_path / "data",
        data.assign(nino=("time", np.ones(40)), tisr=data[RAIN]),
        off_step.assign(tisr=off_step[RAIN]),
    )
    for name in ("stations.csv", "README.md", ".DS_Store"):
        (folder / name).write_text("words")
    with zipfile.ZipFile(folder / "more.zip", "w") as archive:
        archive.writestr("buoys.txt", "words")
        archive.writestr("__MACOSX/._0.nc", "words")
    load(folder, task, member=3, levels=[500], generated_steps=10)
    unused = [
        "stations.csv",
        "buoys.txt",
        "1.nc",
        "nino",
        RAIN,
        "toa_incident",
        "data.member",
        "data.levels",
        "data.generated_steps",
    ]
    assert [name for name in unused if name not in caplog.text] == []
    assert [name for name in ("README", "DS_Store", "MACOSX") if name in caplog.text] == []
    caplog.clear()
    load(save(tmp_path / "clean", weather()), levels=[500])
    assert "Not using" not in caplog.text
    with zipfile.ZipFile(folder / "more.zip", "w") as archive:
        archive.writestr("february.nc", "<html>")
    with pytest.raises(ShardwiseError, match=r"february\.nc is not NetCDF"):
        load(folder)


# Precipitation


def showers(hours):
    data = era5_dataset(hours)[["2m_temperature"]]
    amounts = np.random.default_rng(1).exponential(1e-3, data["2m_temperature"].shape)
    return data.assign(tp=data["2m_temperature"].copy(data=np.where(amounts > 1e-3, amounts, 0)))


@pytest.mark.parametrize("steady", [True, False])
@pytest.mark.parametrize("reset_hours", [6, 12, 24, 96])
def test_a_running_total_without_attributes_is_refused(reset_hours, steady, tmp_path):
    data = showers(range(1, 97))
    if steady:
        data["tp"][:] = 1e-3
    record = open_record(save(tmp_path / "hourly", data))
    np.testing.assert_allclose(record.read(RAIN, 1)[0], data.tp[6:12].sum("time"), rtol=1e-6)
    data["tp"][:] = data.tp.values.reshape(-1, reset_hours, 5, 8).cumsum(1).reshape(-1, 5, 8)
    with pytest.raises(ShardwiseError, match="accumulated since midnight or a forecast's start"):
        open_record(save(tmp_path / "total", data))


@pytest.mark.parametrize("reset_steps", [4, 40])
def test_a_running_total_that_is_named_as_each_steps_sum_is_refused(reset_steps, tmp_path):
    data = weather()
    data[RAIN][:] = data[RAIN].values.reshape(-1, reset_steps, 7, 12).cumsum(1).reshape(-1, 7, 12)
    with pytest.raises(ShardwiseError, match=f"{RAIN} falls nowhere .* steps from 2020-01-01T00"):
        open_record(save(tmp_path, data))


def test_a_running_total_among_hourly_files_is_refused(tmp_path):
    parts = [showers(range(start, start + 48)) for start in (1, 49, 97)]
    parts[1]["tp"][:] = parts[1].tp.values.cumsum(0)
    with pytest.raises(ShardwiseError, match="hours from 2020-01-03T01"):
        load(save(tmp_path, *parts))


def test_time_bounds_say_what_a_value_covers(tmp_path):
    def bounded(hours):
        data = showers(hours)
        data["time"].attrs["bounds"], data["time"].encoding["units"] = "bounds", "hours since 2020-01-01"
        return data.assign(bounds=(("time", "two"), data.time.values[:, None] - [6 * HOUR, 0 * HOUR]))

    for name, hours in {"six-hourly": range(6, 49, 6), "rolling": range(6, 49)}.items():
        record = open_record(save(tmp_path / name, data := bounded(hours)))
        np.testing.assert_allclose(record.read(RAIN, 1)[0], data.tp.sel(time=START + 12 * HOUR), rtol=1e-6)
    with pytest.raises(ShardwiseError, match="accumulated over 6 hours"):
        open_record(tmp_path / "rolling", step_hours=12)


def test_time_bounds_without_a_length_say_nothing_of_the_rain(tmp_path):
    data = showers(range(1, 49))
    data["time"].attrs["bounds"], data["time"].encoding["units"] = "bounds", "hours since 2020-01-01"
    record = open_record(save(tmp_path, data.assign(bounds=(("time", "two"), data.time.values[:, None].repeat(2, 1)))))
    np.testing.assert_allclose(record.read(RAIN, 1)[0], data.tp[6:12].sum("time"), rtol=1e-6)


def write_grib(path, messages, edition=1):
    eccodes = pytest.importorskip("eccodes")
    grid = {"Ni": 8, "Nj": 5, "iDirectionIncrementInDegrees": 45, "jDirectionIncrementInDegrees": 45}
    grid |= {"latitudeOfFirstGridPointInDegrees": 90, "latitudeOfLastGridPointInDegrees": -90}
    grid |= {"longitudeOfLastGridPointInDegrees": 315, "dataDate": 20200101, "dataTime": 0}
    with path.open("wb") as file:
        for value, keys in messages:
            message = eccodes.codes_grib_new_from_samples(f"regular_ll_sfc_grib{edition}")
            for key, setting in (grid | keys).items():
                eccodes.codes_set(message, key, setting)
            eccodes.codes_set_values(message, np.full(40, value))
            eccodes.codes_write(message, file)
            eccodes.codes_release(message)
    return path


def rain(start, end):
    return (end - start) / 1000, {"paramId": 228, "stepType": "accum", "stepRange": f"{start}-{end}"}


@pytest.mark.parametrize("edition", [1, 2])
def test_step_ranges_say_what_a_value_covers(edition, tmp_path):
    for period in (1, 6):
        path = write_grib(tmp_path / "a.grib", [rain(end - period, end) for end in range(period, 25, period)], edition)
        np.testing.assert_allclose(open_record(path).read(RAIN, 2), 6e-3, rtol=1e-5)
        write_grib(path, [rain(0, end) for end in range(period, 25, period)], edition)
        with pytest.raises(ShardwiseError, match=f"periods that vary from {period} to 24 hours"):
            open_record(path)
    shutil.rmtree(tmp_path), tmp_path.mkdir()
    for end in (6, 12, 18):
        write_grib(tmp_path / f"{end}.grib", [rain(0, end)], edition)
    with pytest.raises(ShardwiseError, match="periods that vary from 6 to 18 hours"):
        open_record(tmp_path)


@pytest.mark.parametrize("again", [{"dataTime": 600}, {"stepRange": "6", "dataType": "fc"}])
def test_a_conflict_within_one_grib_file_is_placed(again, tmp_path):
    messages = [(280.0, {"paramId": name, "dataTime": time}) for name in (167, 168) for time in (0, 600, 1200)]
    path = write_grib(tmp_path / "a.grib", [*messages, (280.0, {"paramId": 167} | again)])
    assert len(open_record(path).times) == 3
    write_grib(path, [*messages, (290.0, {"paramId": 167} | again)])
    with pytest.raises(
        ShardwiseError, match=r"2m_temperature .* within .*a\.grib: messages 2 and 7, .*2020-01-01T06:00"
    ):
        open_record(path)
    assert len(open_record(path, variables=["d2m"]).times) == 3
