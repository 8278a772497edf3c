"""`shardwise predict` for a GraphCast run."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from shardwise.checkpoints.model_file import load_model
from shardwise.data.era5 import Record, open_record
from shardwise.data.weather import WeatherTask
from shardwise.data.weather.encoder import Encoder
from shardwise.errors import ShardwiseError
from shardwise.forecast.start import default_start, start_index
from shardwise.forecast.writer import check_output, write_forecast
from shardwise.models.graphcast import GraphCastConfig, graphcast_layers
from shardwise.models.layers import LayerStack
from shardwise.tasks.predict import start_device
from shardwise.utils.times import format_time, parse_time


def predict(run: Path, source: str, output: Path, steps: int = 1, start: str | None = None) -> str:
    """Write a forecast, and return a line that describes it."""
    if steps < 1:
        raise ShardwiseError(f"--steps must be at least 1, not {steps}.")
    _require_apart(source, output)
    check_output(output)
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
    latest = start_index(record, default_start(record) if start_time is None else start_time, task.step_hours)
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


def _require_apart(source: str, output: Path) -> None:
    given, written = Path(source).expanduser().resolve(), output.resolve()
    if written.is_relative_to(given) or given.is_relative_to(written):
        raise ShardwiseError(f"--output {output} would replace or join the input {source}. Write it somewhere else.")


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
