"""A forecast as CF NetCDF or Zarr, written a step at a time."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import xarray as xr

from shardwise.data.weather import WeatherTask
from shardwise.errors import ShardwiseError
from shardwise.files import flush_to_disk, replacing

_AXES = {
    "level": {"standard_name": "air_pressure", "units": "hPa", "positive": "down", "axis": "Z"},
    "lat": {"standard_name": "latitude", "units": "degrees_north", "axis": "Y"},
    "lon": {"standard_name": "longitude", "units": "degrees_east", "axis": "X"},
}


def check_output(path: Path) -> None:
    if path.suffix not in (".nc", ".zarr"):
        raise ShardwiseError(f"--output must end in .nc or .zarr, and {path} does not.")
    is_store = (path / ".zgroup").exists() or (path / "zarr.json").exists()
    if path.exists() and not (path.is_file() if path.suffix == ".nc" else is_store):
        kind = "file" if path.suffix == ".nc" else "Zarr store"
        raise ShardwiseError(f"--output {path} exists and is not a {kind}, so it is not replaced.")


def write_forecast(path: Path, task: WeatherTask, start: np.datetime64, states: Iterable[np.ndarray]) -> None:
    """`states` are (out_channels, lat, lon) in physical units. The output appears whole or not at all."""
    steps = (_as_dataset(task, start, step, state) for step, state in enumerate(states, 1))
    path.parent.mkdir(parents=True, exist_ok=True)
    (_write_netcdf if path.suffix == ".nc" else _write_zarr)(path, steps)


def _as_dataset(task: WeatherTask, start: np.datetime64, step: int, state: np.ndarray) -> xr.Dataset:
    variables = {}
    for name, channels in task.target_slices.items():
        if name in task.atmospheric_variables:
            variables[name] = xr.Variable(("time", *_AXES), state[None, channels], task.attributes[name])
        else:
            variables[name] = xr.Variable(("time", "lat", "lon"), state[channels], task.attributes[name])
    since_start = {"units": f"hours since {start.item():%Y-%m-%d %H:%M:%S}", "calendar": "proleptic_gregorian"}
    hours = np.array([step * task.step_hours], np.int32)
    axes = {"level": np.array(task.levels, np.int32), "lat": task.lat, "lon": task.lon}
    coordinates = {
        "time": ("time", hours, {"standard_name": "time", "axis": "T", **since_start}),
        "forecast_reference_time": ((), np.int32(0), {"standard_name": "forecast_reference_time", **since_start}),
        **{name: (name, values, _AXES[name], {"_FillValue": None}) for name, values in axes.items() if len(values)},
    }
    return xr.Dataset(variables, coordinates, {"Conventions": "CF-1.8", "source": "GraphCast forecast by Shardwise"})


def _write_netcdf(path: Path, steps: Iterator[xr.Dataset]) -> None:
    import netCDF4

    with replacing(path) as draft:
        next(steps).to_netcdf(draft, engine="netcdf4", unlimited_dims=["time"])
        for index, step in enumerate(steps, 1):
            with netCDF4.Dataset(draft, "a") as file:  # closing it drops the library's cache of written chunks
                for name in ("time", *step.data_vars):
                    file[str(name)][index] = step[name].values[0]


def _write_zarr(path: Path, steps: Iterator[xr.Dataset]) -> None:
    with TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as staging:
        draft = Path(staging, "new")
        first = next(steps)
        chunks = {name: {"chunks": variable.shape} for name, variable in first.data_vars.items()}
        first.to_zarr(draft, zarr_format=2, encoding=chunks)
        for step in steps:
            xr.decode_cf(step).to_zarr(draft, zarr_format=2, append_dim="time")
        for written in draft.rglob("*"):
            flush_to_disk(written)
        if path.exists():
            path.rename(Path(staging, "old"))
        draft.rename(path)
        flush_to_disk(path.parent)
