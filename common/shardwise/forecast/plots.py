"""Pictures of a weather model's skill."""

from collections.abc import Mapping, Sequence
from itertools import count, takewhile
from math import ceil
from pathlib import Path

import numpy as np
from torch import Tensor

from shardwise.data.weather import WeatherTask
from shardwise.forecast.scores import metric_name
from shardwise.utils.files import replacing

_MAPPED_FIRST = ("mean_sea_level_pressure", "2m_temperature", "geopotential", "u_component_of_wind")
_MAP_ROWS, _MAP_LEVEL = 4, 500


def plot_rmse(path: Path, task: WeatherTask, metrics: Mapping[str, float]) -> None:
    """Draw each variable's RMSE by lead time, from what `rmse_metrics` returns."""
    from matplotlib.figure import Figure

    names = task.target_variables
    steps = list(takewhile(lambda step: metric_name(task, "rmse", step, names[0]) in metrics, count(1)))
    hours = [step * task.step_hours for step in steps]
    rows = ceil(len(names) / 4)
    columns = ceil(len(names) / rows)
    figure = Figure(figsize=(max(3.8 * columns, 5), 2.8 * rows + 0.4), layout="constrained")
    figure.suptitle("Area-weighted RMSE by lead time")
    for panel, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, columns, panel)
        for score, label, style in (("rmse", "forecast", "o-"), ("persistence_rmse", "persistence", "s--")):
            errors = [metrics[metric_name(task, score, step, name)] for step in steps]
            axes.plot(hours, errors, style, label=label, markersize=4)
        several_levels = name in task.atmospheric_variables and len(task.levels) > 1
        axes.set_title(f"{name}, all levels" if several_levels else _label(task, name, 0), fontsize=10)
        axes.set(xlabel="lead time (hours)", ylabel=_units(task, name), xticks=hours[:: ceil(len(hours) / 8)])
        axes.set_ylim(0, 1.1 * axes.dataLim.ymax or 1)
        axes.grid(alpha=0.3)
    figure.axes[0].legend()
    with replacing(path) as draft:
        figure.savefig(draft, format="png", dpi=100)


def plot_maps(path: Path, task: WeatherTask, batch: Sequence[Tensor], prediction: Tensor, step: int = 1) -> None:
    """Map the first sample's truth, forecast and error. `prediction` is what the rollout yields at `step`."""
    from matplotlib.figure import Figure

    inputs, targets = batch[0][:1].cpu(), batch[2][:1, step - 1].cpu()
    truth, forecast = (
        task.physical(values, inputs).reshape(len(task.lat), len(task.lon), -1).numpy()
        for values in (targets, prediction[:1].detach().cpu())
    )
    names = sorted(task.target_variables, key=lambda name: name not in _MAPPED_FIRST)[:_MAP_ROWS]
    figure = Figure(figsize=(14, 2.3 * len(names) + 0.5), layout="constrained")
    figure.suptitle(f"Forecast for {step * task.step_hours} hours ahead")
    for name, row in zip(names, figure.subplots(len(names), 3, squeeze=False, sharex=True, sharey=True), strict=True):
        level = int(np.abs(np.subtract(task.levels, _MAP_LEVEL)).argmin()) if name in task.atmospheric_variables else 0
        true, predicted = (fields[..., task.target_slices[name].start + level] for fields in (truth, forecast))
        error = predicted - true
        # Percentiles, or a few storms would take up the whole colour scale.
        (low, high), limit = np.percentile(true, [0.2, 99.8]), np.percentile(np.abs(error), 99.6)
        shared = {"cmap": "viridis", "vmin": low, "vmax": high}
        panels = {
            f"{_label(task, name, level)}: truth": (true, shared),
            "forecast": (predicted, shared),
            "error (forecast - truth)": (error, {"cmap": "RdBu_r", "vmin": -limit, "vmax": limit}),
        }
        for axes, (title, (values, colours)) in zip(row, panels.items(), strict=True):
            image = axes.pcolorfast(_edges(task.lon), _edges(task.lat), values, **colours)
            axes.set_title(title, fontsize=10)
            axes.set(xticks=range(0, 360, 90), yticks=range(-60, 90, 60), ylim=(-90, 90))
            if axes is not row[0]:
                figure.colorbar(image, ax=axes, label=_units(task, name), extend="both")
    with replacing(path) as draft:
        figure.savefig(draft, format="png", dpi=100)


def _edges(centres: np.ndarray) -> np.ndarray:
    padded = np.pad(centres, 1, mode="reflect", reflect_type="odd")
    return (padded[1:] + padded[:-1]) / 2


def _label(task: WeatherTask, name: str, level: int) -> str:
    return f"{name}, {task.levels[level]:g} hPa" if name in task.atmospheric_variables else name


def _units(task: WeatherTask, name: str) -> str:
    return task.attributes[name].get("units", "")
