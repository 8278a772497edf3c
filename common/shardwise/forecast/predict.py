"""`shardwise predict` for a GraphCast run."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from shardwise.checkpoints.model_file import load_model
from shardwise.data.era5 import handles
from shardwise.data.era5.load import open_record
from shardwise.data.era5.record import Record
from shardwise.data.weather import WeatherTask
from shardwise.data.weather.samples import Encoder
from shardwise.errors import ShardwiseError
from shardwise.forecast.writer import check_format, write_forecast
from shardwise.models.graphcast import GraphCastConfig, graphcast_layers
from shardwise.models.layers import LayerStack
from shardwise.tasks.predict import check_location, start_device
from shardwise.utils.files import expand_home
from shardwise.utils.times import format_time, parse_time


def predict(run: Path, source: str, output: Path, steps: int = 1, start: str | None = None) -> str:
    """Write a forecast, and return a line that describes it."""
    if steps < 1:
        raise ShardwiseError(f"--steps must be at least 1, not {steps}.")
    check_location(output, expand_home(source, "The input"), run)
    check_format(output)
    start_time = None if start is None else parse_time(start, "--start")
    device = start_device()
    weights, description = load_model(run)
    config, task = description["config"], WeatherTask.from_dict(description["task"])
    record = open_record(
        source,
        step_hours=task.step_hours,
        # Naming the radiation would make it a must.
        variables=None if task.radiation_from_data else sorted({*task.input_variables} - {*task.forcing_variables}),
        levels=task.levels or None,
        member=config.get("data", {}).get("member"),
        model_units=task.data_units,
    )
    task = _on_input_grid(task, record)
    encoder = Encoder(task, record, with_targets=False)
    latest = _start_index(record, _default_start(record) if start_time is None else start_time, task.step_hours)
    for index in (latest - 1, latest):
        encoder.require_same_units([index])

    plans = graphcast_layers(
        GraphCastConfig(**config["model"]), task.lat, task.lon, task.in_channels, task.out_channels
    )
    model = LayerStack(plans, seed=0)
    model.load_state_dict(weights)
    model.to(device).eval()
    states = tqdm(_states(task, model, encoder, latest, steps), total=steps, unit="step", leave=False, disable=None)
    write_forecast(output, task, record.times[latest], states, steps)
    return f"Wrote {output}: {steps} step(s) of {task.step_hours} hours from {format_time(record.times[latest])}."


@torch.no_grad()
def _states(task: WeatherTask, model: LayerStack, encoder: Encoder, latest: int, steps: int) -> Iterator[np.ndarray]:
    device = next(model.parameters()).device
    inputs = encoder.inputs(latest)[None].to(device)
    for step in range(1, steps + 1):
        output = model(inputs)
        yield task.physical(output, inputs)[0].T.reshape(-1, len(task.lat), len(task.lon)).cpu().numpy()
        if step < steps:
            inputs = task.advance(inputs, output, encoder.forcings(latest, step + 1)[None].to(device))


def _on_input_grid(task: WeatherTask, record: Record) -> WeatherTask:
    axes = (task.lat, record.lat), (task.lon, record.lon)
    if task.lat.size and not all(a.shape == b.shape and np.allclose(a, b, rtol=0, atol=1e-3) for a, b in axes):
        raise ShardwiseError(
            f"The model was trained on a grid of {_describe_grid(task)}, but the input has "
            f"{_describe_grid(record)}. Regrid the input."
        )
    # The trained grid to the last digit, since rounding can move a point into another triangle of the mesh.
    return task if task.lat.size else task.on_grid(record.lat, record.lon)


def _describe_grid(grid: WeatherTask | Record) -> str:
    lat, lon = grid.lat, grid.lon
    return f"{len(lat)} x {len(lon)} (latitudes {lat[0]:g} to {lat[-1]:g}, longitudes {lon[0]:g} to {lon[-1]:g})"


def _default_start(record: Record) -> np.datetime64:
    """Return the last time, except in DeepMind's layout, where `time` is a lead and the targets come last.

    There the inputs end at lead zero, or, as its published examples count from their first time, at the second time.
    """
    with handles.reading(record.sources[0]) as datasets:
        lead, date = (datasets[0].variables.get(name) for name in ("time", "datetime"))
        if lead is None or date is None or lead.dtype.kind == "M":
            return record.times[-1]
        not_after_zero = date.values.ravel()[lead.values.ravel() <= 0]
    return max([record.times[:2][-1], *not_after_zero])


def _start_index(record: Record, start: np.datetime64, step_hours: int) -> int:
    times = record.times
    for time in (start, start - np.timedelta64(step_hours, "h")):
        if time not in times:
            raise ShardwiseError(
                f"A forecast from {format_time(start)} needs the input at that time and {step_hours} hours before, "
                f"but {format_time(time)} is missing. The input has {len(times)} time(s) from "
                f"{format_time(times[0])} to {format_time(times[-1])}; --start picks the later of the two."
            )
    return int(np.searchsorted(times, start))
