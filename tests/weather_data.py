"""Small weather records, and a run made from one, for the tests of the readers and of forecasts."""

import json
import threading
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr
from safetensors.torch import save_file
from torch.utils.data import default_collate

from shardwise.data.era5 import handles
from shardwise.data.weather import WeatherConfig, WeatherTask, load_weather
from shardwise.models.graphcast import GraphCastConfig, graphcast_layers
from shardwise.models.layers import LayerStack

HOUR = np.timedelta64(1, "h")
START = np.datetime64("2020-01-01T00", "s")
GRID = ("lat", "lon")
LAT, LON = np.linspace(-90, 90, 7), np.arange(0.0, 360, 30)
PRESSURE, TEMPERATURE, RAIN = "mean_sea_level_pressure", "temperature", "total_precipitation_6hr"


def era5_dataset(hours=range(0, 48, 6)):
    random = np.random.default_rng(0)

    def noise(*shape):
        return random.standard_normal((*shape, 5, 8), dtype=np.float32)

    return xr.Dataset(
        {
            "2m_temperature": (("time", *GRID), 280 + noise(len(hours))),
            "geopotential": (("time", "level", *GRID), noise(len(hours), 3)),
            "land_sea_mask": (GRID, noise()),
        },
        {
            "time": START + np.array(hours) * HOUR,
            "level": [250, 500, 850],
            "lat": np.linspace(-90, 90, 5),
            "lon": np.arange(0.0, 360, 45),
        },
    )


def weather(times=40):
    noise = np.random.default_rng(0).standard_normal
    surface, grid = ("time", "lat", "lon"), (len(LAT), len(LON))
    return xr.Dataset(
        {
            PRESSURE: (surface, 1e5 + 500 * noise((times, *grid)), {"units": "Pa"}),
            RAIN: (surface, 1e-3 * noise((times, *grid)) ** 2, {"units": "m"}),
            TEMPERATURE: (("time", "level", "lat", "lon"), 260 + 5 * noise((times, 2, *grid)), {"units": "K"}),
            "land_sea_mask": (("lat", "lon"), noise(grid) > 0),
        },
        {"time": pd.date_range("2020-01-01", periods=times, freq="6h"), "level": [500, 850], "lat": LAT, "lon": LON},
    ).astype(np.float32)


def batch_of(samples, count=2):
    return default_collate([samples[index] for index in range(count)])


def save(folder, *datasets, **options):
    folder.mkdir(exist_ok=True)
    for index, dataset in enumerate(datasets):
        dataset.to_netcdf(folder / f"{index}.nc", **options)
    return folder


@contextmanager
def serving(folder):
    """Serve a folder on a free local port. Yield its URL, and a list of the paths that are asked for."""
    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requests.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{httpd.server_port}", requests
        finally:
            httpd.shutdown()


def load(path, task=None, **options):
    try:
        return load_weather(WeatherConfig(path=str(path), **options), task)
    finally:
        handles.close_all()


def save_run(folder, weights, **description):
    folder.mkdir()
    save_file(weights, folder / "model.safetensors", {"shardwise": json.dumps({"format": 1, **description})})
    return folder


@dataclass
class Trained:
    run: Path
    source: Path
    task: WeatherTask
    model: LayerStack
    batch: list
    """The first two test samples, of three steps. Their latest inputs are times 35 and 36."""


def make_run(folder):
    """Save a tiny GraphCast run on `weather()`, as the recipe leaves one."""
    weather().to_netcdf(folder / "weather.nc")
    data = load_weather(WeatherConfig(path=str(folder / "weather.nc")))
    task, config = data.task, GraphCastConfig(latent_size=8, gnn_msg_steps=1, mesh_size=1)
    model = LayerStack(graphcast_layers(config, task.lat, task.lon, task.in_channels, task.out_channels), seed=3)
    description = {"recipe": "my_copy", "config": {"model": asdict(config)}, "task": task.to_dict()}
    run = save_run(folder / "run", model.state_dict(), **description)
    return Trained(run, folder / "weather.nc", task, model, batch_of(data.samples("test", 3)))
