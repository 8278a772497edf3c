"""A forecast as CF NetCDF or Zarr, written a step at a time."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import xarray as xr

from shardwise.data.weather import WeatherTask
from shardwise.errors import ShardwiseError
from shardwise.utils.files import flush_to_disk, replacing

_AXES = {
    "level": {"standard_name": "air_pressure", "units": "hPa", "positive": "down", "axis": "Z"},
    "lat": {"standard_name": "latitude", "units": "degrees_north", "axis": "Y"},
    "lon": {"standard_name": "longitude", "units": "degrees_east", "axis": "X"},
}
Row = dict[str, np.ndarray]
"""One step of the time and of each variable."""


def check_format(path: Path) -> None:
    """Refuse an output that is not named .nc or .zarr, or that would replace something of another kind."""
    if path.suffix not in (".nc", ".zarr"):
        raise ShardwiseError(f"--output must end in .nc or .zarr, and {path} does not.")
    is_store = (path / ".zgroup").exists() or (path / "zarr.json").exists()
    if path.exists() and not (path.is_file() if path.suffix == ".nc" else is_store):
        kind = "file" if path.suffix == ".nc" else "Zarr store"
        raise ShardwiseError(f"--output {path} exists and is not a {kind}, so it is not replaced.")


def write_forecast(
    path: Path, task: WeatherTask, start: np.datetime64, states: Iterable[np.ndarray], steps: int
) -> None:
    """Write `states`, each (out_channels, lat, lon) in physical units. The output appears whole or not at all."""
    rows = (_row(task, step, state) for step, state in enumerate(states, 1))
    # xarray lays out the first step. To append through it would decode the whole layout again for each of the others.
    first = _as_dataset(task, start, next(rows))
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".nc":
        _write_netcdf(path, first, rows)
    else:
        _write_zarr(path, first, rows, steps)


def _row(task: WeatherTask, step: int, state: np.ndarray) -> Row:
    return {"time": np.array(step * task.step_hours, np.int32)} | {
        name: state[channels] if name in task.atmospheric_variables else state[channels.start]
        for name, channels in task.target_slices.items()
    }


def _as_dataset(task: WeatherTask, start: np.datetime64, row: Row) -> xr.Dataset:
    variables = {
        name: xr.Variable(("time", *list(_AXES)[-row[name].ndim :]), row[name][None], task.attributes[name])
        for name in task.target_variables
    }
    since_start = {"units": f"hours since {start.item():%Y-%m-%d %H:%M:%S}", "calendar": "proleptic_gregorian"}
    axes = {"level": np.array(task.levels, np.int32), "lat": task.lat, "lon": task.lon}
    coordinates = {
        "time": ("time", row["time"][None], {"standard_name": "time", "axis": "T", **since_start}),
        "forecast_reference_time": ((), np.int32(0), {"standard_name": "forecast_reference_time", **since_start}),
        **{name: (name, values, _AXES[name], {"_FillValue": None}) for name, values in axes.items() if len(values)},
    }
    return xr.Dataset(variables, coordinates, {"Conventions": "CF-1.8", "source": "GraphCast forecast by Shardwise"})


def _write_netcdf(path: Path, first: xr.Dataset, later: Iterator[Row]) -> None:
    import netCDF4

    with replacing(path) as draft:
        first.to_netcdf(draft, engine="netcdf4", unlimited_dims=["time"])
        with netCDF4.Dataset(draft, "a") as file:
            for name in first.data_vars:
                file[str(name)].set_var_chunk_cache(size=0)  # or HDF5 keeps many megabytes of each
            for index, row in enumerate(later, 1):
                for name, values in row.items():
                    file[name][index] = values


def _write_zarr(path: Path, first: xr.Dataset, later: Iterator[Row], steps: int) -> None:
    import zarr

    with TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as staging:
        draft = Path(staging, "new")
        chunks = {name: {"chunks": variable.shape} for name, variable in first.data_vars.items()}
        first.to_zarr(draft, zarr_format=2, encoding=chunks, consolidated=False)
        arrays = {str(name): zarr.open_array(draft / str(name), mode="r+") for name in ("time", *first.data_vars)}
        for array in arrays.values():
            array.resize((steps, *array.shape[1:]))
        for index, row in enumerate(later, 1):
            for name, values in row.items():
                arrays[name][index] = values
        zarr.consolidate_metadata(draft)
        for written in draft.rglob("*"):
            flush_to_disk(written)
        if path.exists():
            path.rename(Path(staging, "old"))
        draft.rename(path)
        flush_to_disk(path.parent)
