import multiprocessing
import os
import pickle
import shutil
import sys
import zipfile
from pathlib import Path

import netCDF4
import numpy as np
import pytest
import xarray as xr
from cachetools import LRUCache

from shardwise.data.era5 import handles, pieces
from shardwise.data.era5.load import assemble, open_record, select
from shardwise.data.era5.sources import as_url
from shardwise.errors import ShardwiseError
from weather_data import GRID, HOUR, START, era5_dataset, save, serving

SHORT = {"2m_temperature": "t2m", "geopotential": "z", "land_sea_mask": "lsm"}
DATA = Path(os.environ.get("SHARDWISE_DATA", ""))
real_data = pytest.mark.skipif("SHARDWISE_DATA" not in os.environ, reason="needs SHARDWISE_DATA")


def with_rain(data):
    return data.assign(tp=xr.full_like(data["2m_temperature"], 1e-3))


def assert_holds(record, expected, atol=0):
    np.testing.assert_array_equal(record.times, expected.time)
    np.testing.assert_array_equal(record.lat, expected.lat)
    np.testing.assert_array_equal(record.lon, expected.lon)
    assert record.levels == expected.level.values.tolist()
    assert sorted(record.surface + record.atmospheric + record.static) == sorted(expected)
    for name, variable in expected.items():
        for index in np.random.default_rng(0).permutation(len(record.times)):
            field = record.read(name, index)
            wanted = variable.isel(time=index, missing_dims="ignore").values.reshape(-1, *field.shape[1:])
            assert field.dtype == np.float32 and field.shape == wanted.shape
            np.testing.assert_allclose(field, wanted, rtol=0, atol=atol)


@pytest.fixture
def small_cache(monkeypatch):
    cache = LRUCache(4000, getsizeof=pieces._blocks.getsizeof)
    monkeypatch.setattr(pieces, "_blocks", cache)
    return cache


@pytest.fixture
def server(tmp_path):
    with serving(tmp_path) as served:
        yield served


def new_cds(data):
    data = data.rename(SHORT).rename(time="valid_time", level="pressure_level", lat="latitude", lon="longitude")
    data["lsm"] = data.lsm.expand_dims(valid_time=data.valid_time)
    return data.assign_coords(number=0, expver=("valid_time", ["0001"] * data.sizes["valid_time"]))


def deepmind(data):
    timed = data.drop_vars("land_sea_mask").assign(day_progress_sin=data["2m_temperature"]).expand_dims("batch")
    timed = timed.assign_coords(datetime=(("batch", "time"), data.time.values[None]), time=data.time.values - START)
    return timed.assign(land_sea_mask=data.land_sea_mask)


def expver(data):
    final = data.time < data.time[5]
    timed = data.drop_vars("land_sea_mask")
    halves = xr.concat([timed.where(~final), timed.where(final)], xr.DataArray([5, 1], dims="expver"))
    return halves.assign(land_sea_mask=data.land_sea_mask)


def centred(data):
    return data.assign_coords(lon=(data.lon + 180) % 360 - 180).sortby("lon")


LAYOUTS = {
    "new CDS": lambda d: [new_cds(d)],
    "DeepMind": lambda d: [deepmind(d)],
    "expver": lambda d: [expver(d)],
    "all descending": lambda d: [d.isel({dim: slice(None, None, -1) for dim in d.dims})],
    "-180 to 180": lambda d: [centred(d)],
    "column at 360": lambda d: [d.isel(lon=[*range(8), 0]).assign_coords(lon=np.arange(0, 361, 45))],
    "transposed": lambda d: [d.transpose("lon", "level", "lat", "time")],
    "levels in Pa": lambda d: [d.assign_coords(level=("level", d.level.values * 100, {"units": "Pa"}))],
    "by time, mixed": lambda d: [new_cds(d.isel(time=slice(4, None))), centred(d.isel(time=slice(4)))],
    "interleaved": lambda d: [d.isel(time=slice(1, None, 2)), d.isel(time=slice(0, None, 2))],
    "overlapping": lambda d: [d.isel(time=slice(3, None)), d.isel(time=slice(5))],
    "a file a time": lambda d: [d.isel(time=index) for index in range(8)],
    "by variable": lambda d: [d[[name]] for name in d],
    "by level": lambda d: [d.sel(level=500), d[["geopotential"]].sel(level=[850, 250])],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_tensors(layout, tmp_path):
    record = open_record(save(tmp_path / "other", *LAYOUTS[layout](era5_dataset())))
    assert_holds(record, era5_dataset())
    assert [record.surface, record.atmospheric, record.static] == [[name] for name in SHORT]
    assert record.fingerprint == open_record(save(tmp_path / "plain", era5_dataset())).fingerprint


def test_files_are_unpacked_each_by_its_own_scale(tmp_path):
    data = era5_dataset()
    for index, (scale, offset) in enumerate([(1e-3, 280.0), (4e-4, 283.0)]):
        packing = {"dtype": "int16", "scale_factor": scale, "add_offset": offset, "_FillValue": -32767}
        part = data.isel(time=slice(4 * index, 4 * index + 5))
        part.to_netcdf(tmp_path / f"{index}.nc", format="NETCDF3_64BIT", encoding={"2m_temperature": packing})
    assert_holds(open_record(tmp_path), data, atol=6e-4)


def test_a_zip_named_nc_among_stray_files_under_a_tilde(tmp_path, monkeypatch):
    parts = save(tmp_path / "parts", *LAYOUTS["by variable"](era5_dataset()))
    folder = tmp_path / "my data"
    folder.mkdir()
    with zipfile.ZipFile(folder / "download.nc", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("licence.txt", "words")
        for part in parts.iterdir():
            archive.write(part, f"data/{part.name}")
    for stray in (".DS_Store", "README", "._download.nc"):
        (folder / stray).write_text("words")
    era5_dataset().mean(GRID).to_netcdf(folder / "means.nc")
    before = sorted(folder.iterdir())
    monkeypatch.setenv("HOME", str(tmp_path))
    assert_holds(open_record("~/my data"), era5_dataset())
    assert sorted(folder.iterdir()) == before


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("block_bytes", [1, 2500, 1 << 20])
def test_chunked_hourly_data_are_subsampled_within_the_cache_limit(
    zarr_format, block_bytes, tmp_path, monkeypatch, small_cache
):
    monkeypatch.setattr(pieces, "MAX_BLOCK_BYTES", block_bytes)
    data = era5_dataset(range(1, 50))
    encoding = {"geopotential": {"chunks": (17, 2, 3, 8)}}
    data.to_zarr(tmp_path / "store", zarr_format=zarr_format, consolidated=False, encoding=encoding)
    record = open_record(tmp_path, levels=[850, 250])
    assert_holds(record, data.isel(time=slice(5, None, 6), level=[0, 2]))
    assert 0 < small_cache.currsize <= 4000


def test_a_url_is_read_lazily_and_each_chunk_once(tmp_path, server):
    url, requests = server
    data = era5_dataset(range(0, 240, 6))
    data.to_zarr(tmp_path / "a.zarr", zarr_format=2, encoding={"geopotential": {"chunks": (4, 3, 5, 8)}})
    record = open_record(Path(f"{url}/a.zarr"))

    def chunks():
        return [path for path in requests if "geopotential/" in path and path[-1].isdigit()]

    assert chunks() == ["/a.zarr/geopotential/0.0.0.0"]
    assert_holds(record, data)
    assert len(chunks()) == 10
    with pytest.raises(ShardwiseError, match=r"absent\.zarr cannot be read"):
        open_record(f"{url}/absent.zarr")


def test_a_public_bucket_is_addressed_over_https():
    assert as_url("gs://bucket/era5/a.zarr/") == "https://storage.googleapis.com/bucket/era5/a.zarr"
    assert as_url("data/era5") is None


def _read_all(record, queue):
    queue.put(np.stack([record.read("geopotential", index) for _ in range(3) for index in range(8)]))


@pytest.mark.parametrize("form", ["NETCDF4", "NETCDF3_64BIT", "zarr", "url"])
def test_forked_workers_read_beside_their_parent(form, tmp_path, server, monkeypatch):
    monkeypatch.setattr(pieces, "_blocks", LRUCache(0))
    data, path = era5_dataset(), tmp_path / "data"
    data.to_netcdf(path, format=form) if form.startswith("NETCDF") else data.to_zarr(path, zarr_format=2)
    record = open_record(f"{server[0]}/data" if form == "url" else path)
    record.read("geopotential", 0)
    context = multiprocessing.get_context("fork")
    queue = context.Queue()
    workers = [context.Process(target=_read_all, args=(record, queue), daemon=True) for _ in range(2)]
    for worker in workers:
        worker.start()
    _read_all(record, queue)
    for _ in range(3):
        np.testing.assert_array_equal(queue.get(timeout=60), np.tile(data.geopotential.values, (3, 1, 1, 1)))
    for worker in workers:
        worker.join()


def test_a_record_pickles_and_outlasts_the_limit_on_open_files(tmp_path, monkeypatch):
    monkeypatch.setattr(handles, "MAX_OPEN", 2)
    record = open_record(save(tmp_path, *LAYOUTS["a file a time"](era5_dataset())))
    assert_holds(pickle.loads(pickle.dumps(record)), era5_dataset())
    assert len(handles._open) == 2


def test_changing_a_field_does_not_change_the_record(tmp_path):
    record = open_record(save(tmp_path, era5_dataset()))
    for name in SHORT:
        record.read(name, 0)[:] = 0
    assert_holds(record, era5_dataset())


def test_the_cache_key_follows_files_and_selections_and_the_fingerprint_values(tmp_path):
    first = open_record(save(tmp_path / "a", era5_dataset()))
    fingerprint = first.fingerprint
    assert open_record(tmp_path / "a").cache_key == first.cache_key
    selections = [{"levels": [500]}, {"variables": ["t2m"]}, {"step_hours": 12}]
    others = [open_record(tmp_path / "a", **selection) for selection in selections]
    assert len({fingerprint, *(record.fingerprint for record in others)}) == 4
    handles.close_all()
    changed = open_record(save(tmp_path / "a", era5_dataset() + 1))
    assert len({record.cache_key for record in [first, changed, *others]}) == 5
    assert changed.fingerprint != fingerprint


@pytest.mark.parametrize("step_hours", [3, 6])
def test_hourly_precipitation_is_summed_over_the_hours_up_to_each_time(step_hours, tmp_path):
    data = with_rain(era5_dataset(range(25)))
    data["tp"] *= xr.DataArray(np.arange(25) * 7 % 11, dims="time")
    data["tisr"] = data.tp
    record = open_record(
        save(tmp_path, data.isel(time=slice(10)), data.isel(time=slice(10, 25))), step_hours=step_hours
    )
    ends = range(step_hours, 25, step_hours)  # the window that ends at 00:00 began the day before
    np.testing.assert_array_equal(record.times, START + np.array(ends) * HOUR)
    for index, end in enumerate(ends):
        total = 1e-3 * sum(hour * 7 % 11 for hour in range(end - step_hours + 1, end + 1))
        np.testing.assert_allclose(record.read(f"total_precipitation_{step_hours}hr", index), total, rtol=1e-6)
        np.testing.assert_allclose(record.read("toa_incident_solar_radiation", index), 1e-3 * (end * 7 % 11), rtol=1e-6)


def test_a_gap_is_kept_and_the_incomplete_window_after_it_dropped(tmp_path):
    record = open_record(save(tmp_path, with_rain(era5_dataset([*range(1, 24), *range(72, 85)]))))
    assert ((record.times - START) / HOUR).tolist() == [6, 12, 18, 78, 84]
    np.testing.assert_allclose(record.read("total_precipitation_6hr", 3), 6e-3, rtol=1e-6)
    assert "1 gap" in record.description


@pytest.mark.parametrize("hours", [[9], [12], range(7, 19), [hour for hour in range(25) if hour % 6]])
def test_missing_hours_of_precipitation_are_refused(hours, tmp_path):
    data = with_rain(era5_dataset(range(25)))
    save(tmp_path, data.drop_vars("tp"), data[["tp"]].drop_isel(time=list(hours)))
    with pytest.raises(ShardwiseError, match=r"missing hours.*data\.variables"):
        open_record(tmp_path)
    assert len(open_record(tmp_path, variables=["t2m"]).times) == 5


def test_a_stored_sum_is_preferred_and_its_empty_start_passed_over(tmp_path):
    data = with_rain(era5_dataset())
    data["total_precipitation_6hr"] = (5 * data.tp).where(data.time > data.time[1])
    record = open_record(save(tmp_path, data))
    assert_holds(record, data.drop_vars("tp").isel(time=slice(2, None)))


def test_only_times_that_every_variable_has_are_listed(tmp_path):
    data = era5_dataset(range(3, 51, 6))
    save(tmp_path, data[["geopotential"]].drop_isel(time=[3]), data.drop_vars("geopotential").drop_isel(time=[0]))
    assert_holds(open_record(tmp_path), data.drop_isel(time=[0, 3]))


def test_nans_are_never_read(tmp_path, caplog):
    data = era5_dataset()
    data["sst"] = data["2m_temperature"].where(data.lat > 0)
    data["2m_temperature"][2, 1, 1] = np.nan
    record = open_record(save(tmp_path, data))
    assert record.surface == ["2m_temperature"] and "Leaving out sea_surface_temperature" in caplog.text
    with pytest.raises(ShardwiseError, match=r"2m_temperature has 1 missing .* 2020-01-01T12.*data\.variables"):
        record.read("2m_temperature", 2)
    with pytest.raises(ShardwiseError, match="sea_surface_temperature has 24 missing"):
        open_record(tmp_path, variables=["sst"]).read("sea_surface_temperature", 0)


def test_geopotential_without_levels_is_the_static_orography(tmp_path):
    data = era5_dataset()
    surface = data.land_sea_mask.expand_dims(time=data.time[:2]).to_dataset(name="z")
    record = open_record(save(tmp_path, new_cds(data), surface))
    assert_holds(record, data.assign(geopotential_at_surface=data.land_sea_mask))
    assert record.attributes("geopotential_at_surface") == {
        "long_name": "geopotential at surface",
        "units": "m2 s-2",
        "standard_name": "surface_geopotential",
    }


@pytest.mark.parametrize("in_one_file", [True, False])
def test_an_ensemble_needs_a_member(in_one_file, tmp_path):
    data = era5_dataset().drop_vars("land_sea_mask")
    members = [(data + number).assign_coords(number=number) for number in (2, 7)]
    save(tmp_path, *([xr.concat(members, "number")] if in_one_file else members))
    for member in (None, 1):
        with pytest.raises(ShardwiseError, match=r"ensemble members 2, 7.*data\.member"):
            open_record(tmp_path, member=member)
    assert_holds(open_record(tmp_path, member=7), data + 7)


def in_metres(data):
    return data.assign({"2m_temperature": data["2m_temperature"].assign_attrs(units="m")})


REFUSALS = {
    "regional grid .* longitudes 315 to 45": lambda d: [d.isel(lon=[7, 0, 1])],
    "regional grid .* latitudes 0 to 90": lambda d: [d.isel(lat=slice(2, None))],
    "grids differ": lambda d: [d[["geopotential"]], d[["2m_temperature"]].isel(lon=slice(None, None, 2))],
    "every 12 hours.*data.step_hours to 12": lambda d: [d.isel(time=slice(None, None, 2))],
    "duplicate times, such as 2020-01-01T06": lambda d: [d.isel(time=[0, 1, 1])],
    "conflicting values at the duplicate time 2020-01-01T00": lambda d: [d, d + 1],
    "conflicting units": lambda d: [d.isel(time=[0, 1]), in_metres(d.isel(time=[2, 3]))],
    "has the levels .*data.levels": lambda d: [d.isel(time=[0, 1]), d.isel(time=[2, 3], level=[0, 1])],
    "different levels": lambda d: [d, d.geopotential.sel(level=850).to_dataset(name="t")],
    "no time in common": lambda d: [d[["geopotential"]].isel(time=[0, 1]), d[["2m_temperature"]].isel(time=[2, 3])],
    "static geopotential_at_surface, but it changes": lambda d: [d.sel(level=500, drop=True)],
    "dimension step of size 2": lambda d: [d.expand_dims(step=2)],
    "holds no dates": lambda d: [d.assign_coords(time=range(8))],
    "missing hours": lambda d: [with_rain(d)],
    "Nothing .* changes with time": lambda d: [d[["land_sea_mask"]]],
    "Found no NetCDF, GRIB or Zarr": lambda d: [],
}


@pytest.mark.parametrize("message", REFUSALS)
def test_unusable_data_are_refused_by_name(message, tmp_path):
    save(tmp_path, *REFUSALS[message](era5_dataset()))
    with pytest.raises(ShardwiseError, match=message):
        open_record(tmp_path)


def test_selections_that_the_data_lack_are_refused_with_what_there_is(tmp_path):
    save(tmp_path, era5_dataset())
    with pytest.raises(ShardwiseError, match=r"asks for wind, .* only 2m_temperature, geopotential, land_sea_mask"):
        open_record(tmp_path, variables=["z", "wind"])
    with pytest.raises(ShardwiseError, match=r"only the levels \[250, 500, 850\]"):
        open_record(tmp_path, levels=[700])


@pytest.mark.parametrize(
    ("form", "kept", "message"),
    [("NETCDF3_64BIT", 0.7, "cut short"), ("NETCDF4", 0.7, "cannot be read"), ("NETCDF4", 0, "is not NetCDF")],
)
def test_a_broken_download_is_refused(form, kept, message, tmp_path):
    path = save(tmp_path, era5_dataset(), format=form) / "0.nc"
    os.truncate(path, int(kept * path.stat().st_size))
    with pytest.raises(ShardwiseError, match=rf"0\.nc .*{message}"):
        open_record(tmp_path)


@pytest.mark.parametrize("form", ["NETCDF3_CLASSIC", "NETCDF3_64BIT", "NETCDF3_64BIT_DATA"])
@pytest.mark.parametrize("unlimited", [[], ["time"]])
def test_a_classic_file_that_lacks_one_byte_is_refused(form, unlimited, tmp_path):
    data = era5_dataset().assign(flag=("time", np.ones(8, np.int8)))[["flag", *SHORT]]  # one byte pads each record
    encoding = {"time": {"dtype": "int32"}}
    path = save(tmp_path, data, format=form, engine="netcdf4", unlimited_dims=unlimited, encoding=encoding) / "0.nc"
    assert_holds(open_record(path), era5_dataset())
    handles.close_all()
    os.truncate(path, path.stat().st_size - 1)
    with pytest.raises(ShardwiseError, match=r"0\.nc is cut short"):
        open_record(path)


@pytest.mark.parametrize("hours", [1, 6])
def test_a_pass_in_order_reads_ahead_and_a_sample_does_not(hours, tmp_path, monkeypatch):
    data = era5_dataset(range(0, 600, hours))
    record, expected = open_record(save(tmp_path, data)), data.geopotential.values[:: 6 // hours]
    lengths, decode = [], pieces.Piece._decode

    def counted(*arguments, **options):
        lengths.append(len(block := decode(*arguments, **options)))
        return block

    monkeypatch.setattr(pieces.Piece, "_decode", counted)
    for index in (70, 71, 72):
        record.read("geopotential", index)
    assert lengths == [1, 1, 1]
    np.testing.assert_array_equal([record.read("geopotential", index) for index in range(100)], expected)
    assert len(lengths) < 10


def test_grib_without_its_extra_names_the_command(tmp_path, monkeypatch):
    (tmp_path / "a.grib").write_bytes(b"GRIB")
    monkeypatch.setitem(sys.modules, "cfgrib", None)
    with pytest.raises(ShardwiseError, match=r'pip install "\.\[grib\]"'):
        open_record(tmp_path)


def test_grib_with_analyses_levels_and_forecast_accumulations(tmp_path):
    eccodes = pytest.importorskip("eccodes")
    data = with_rain(era5_dataset(range(7, 25)))
    data["geopotential_at_surface"] = data.land_sea_mask
    grid = {"Ni": 8, "Nj": 5, "iDirectionIncrement": 45000, "jDirectionIncrement": 45000}
    grid |= {"latitudeOfFirstGridPoint": 90000, "latitudeOfLastGridPoint": -90000, "longitudeOfLastGridPoint": 315000}

    def write(file, field, hour, **keys):
        message = eccodes.codes_grib_new_from_samples("regular_ll_sfc_grib1")
        when = {"dataDate": 20200101 + hour // 24, "dataTime": hour % 24 * 100, "bitsPerValue": 24}
        for key, value in (grid | when | keys).items():
            eccodes.codes_set(message, key, value)
        eccodes.codes_set_values(message, field.values[::-1].ravel().astype(float))
        eccodes.codes_write(message, file)
        eccodes.codes_release(message)

    with (tmp_path / "a.grib").open("wb") as file:
        for index, hour in enumerate(range(7, 25)):
            now, start = data.isel(time=index), 6 if hour <= 18 else 18
            write(file, now.tp, start, paramId=228, stepType="accum", stepRange=f"{hour - start - 1}-{hour - start}")
            if hour % 6 == 0:
                write(file, now["2m_temperature"], hour, paramId=167)
                write(file, now.land_sea_mask, hour, paramId=172)
                write(file, now.geopotential_at_surface, hour, paramId=129)
                for level in (250, 500, 850):
                    field = now.geopotential.sel(level=level)
                    write(file, field, hour, paramId=129, typeOfLevel="isobaricInhPa", level=level)
    expected = data.assign(total_precipitation_6hr=6 * data.tp).drop_vars("tp").isel(time=slice(5, None, 6))
    assert_holds(open_record(tmp_path), expected, atol=1e-4)
    assert [path.name for path in tmp_path.iterdir()] == ["a.grib"]


@real_data
def test_real_stores_split_by_variable():
    record = open_record(DATA / "era5")
    assert (record.surface, record.atmospheric, record.levels) == (["mean_sea_level_pressure"], ["vorticity"], [850])
    assert len(record.times) == 360 and record.attributes("mean_sea_level_pressure")["units"] == "Pa"
    stored = xr.open_dataset(next((DATA / "era5").glob("*vo850*")), engine="zarr").vo
    for index in (359, 0, 90, 89):
        np.testing.assert_array_equal(record.read("vorticity", index), stored[index].values[:, ::-1])


@real_data
@pytest.mark.parametrize(
    ("file", "name", "stored_name", "index", "arrange"),
    [
        ("era5_formats/arco_names_64x32_one_step.nc", "temperature", "temperature", 0, lambda x: x.swapaxes(1, 2)),
        ("era5_formats/cds_old_levels_global.nc", "temperature", "t", 0, lambda x: x[1, ::-1, ::-1]),
        ("graphcast_reference/example.nc", "geopotential", "geopotential", 3, lambda x: x[0, 3]),
    ],
)
def test_real_global_files(file, name, stored_name, index, arrange):
    field = open_record(DATA / file).read(name, index)
    with netCDF4.Dataset(DATA / file) as stored:
        np.testing.assert_allclose(field, arrange(stored[stored_name][:]), rtol=1e-6)


@real_data
def test_real_regional_files_are_decoded_but_refused():
    new, old = (DATA / "era5_formats" / f"cds_{name}_regional.nc" for name in ("new_surface", "old_expver"))
    for path in (new, old):
        with pytest.raises(ShardwiseError, match="regional grid"):
            open_record(path)
    with netCDF4.Dataset(new) as stored:
        field = assemble(select(new)).read("10m_u_component_of_wind", 2)
        np.testing.assert_array_equal(field[0], stored["u10"][12][::-1])
    with pytest.raises(ShardwiseError, match="monthly means"):
        assemble(select(old))
    (piece,) = select(old).pieces["100m_u_component_of_wind"]
    with netCDF4.Dataset(old) as stored:
        merged = stored["u100"][:].sum(axis=1).filled(np.nan)[:, ::-1]
    np.testing.assert_allclose(np.concatenate([piece.read(i) for i in range(22)]), merged, rtol=1e-6, equal_nan=False)


@real_data
def test_real_grib_with_members(tmp_path):
    pytest.importorskip("cfgrib")
    path = shutil.copy(DATA / "era5_formats" / "era5-levels-members.grib", tmp_path)
    with pytest.raises(ShardwiseError, match="ensemble members 0, 1, 2"):
        open_record(path)
    with pytest.raises(ShardwiseError, match="every 12 hours"):
        open_record(path, member=3)
    record = open_record(path, member=3, step_hours=12)
    stored = xr.open_dataset(path, engine="cfgrib", indexpath="")
    np.testing.assert_array_equal(record.read("temperature", 2), stored.t.values[3, 2, ::-1, ::-1])
    assert len(list(tmp_path.iterdir())) == 1
