"""Generated noise with the published 13-level task's variables, 186 -> 83 channels, for timing GraphCast."""

from pathlib import Path

import numpy as np
import xarray as xr
import yaml

from measuring import ROOT
from shardwise.utils.cache import cached

_DATA = yaml.safe_load((ROOT / "recipes/configs/graphcast/1deg.yaml").read_text())["data"]
_SURFACE, _ATMOSPHERIC, _STATIC = _DATA["variables"][:5], _DATA["variables"][5:11], _DATA["variables"][11:]

MEDIUM_MODEL = {"latent_size": 128, "gnn_msg_steps": 8, "mesh_size": 3}


def noise_file(lat_points: int, times: int) -> Path:
    def write(path: Path) -> None:
        axes = {
            "time": xr.date_range("2000-01-01", periods=times, freq="6h"),
            "level": _DATA["levels"],
            "lat": np.linspace(-90, 90, lat_points),
            "lon": np.linspace(0, 360, 2 * (lat_points - 1), endpoint=False),
        }
        layouts = {
            ("time", "lat", "lon"): _SURFACE,
            ("time", "level", "lat", "lon"): _ATMOSPHERIC,
            ("lat", "lon"): _STATIC,
        }
        random = np.random.default_rng(0)
        fields = {
            name: (dims, random.standard_normal([len(axes[dim]) for dim in dims], np.float32))
            for dims, names in layouts.items()
            for name in names
        }
        xr.Dataset(fields, axes).to_netcdf(path)

    return cached(f"benchmarks/noise-{lat_points}-{times}.nc", write)


def medium_recipe(batch: int, steps: int, **model: int) -> list:
    return [
        *("recipes/graphcast.py", f"--data.path={noise_file(37, 123)}"),
        *(f"--model.{name}={value}" for name, value in (MEDIUM_MODEL | model).items()),
        *(f"--batch_size={batch}", "--micro_batch_size=1", f"--trial_steps={steps}"),
    ]
