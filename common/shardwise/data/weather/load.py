"""Load the weather data that the options describe, split them by time, and measure the training statistics."""

import json
from contextlib import suppress
from dataclasses import replace
from math import sqrt
from typing import Literal

import numpy as np
from xxhash import xxh3_64_hexdigest

from shardwise.data.era5.load import open_record
from shardwise.data.era5.record import Record
from shardwise.data.era5.simulate import simulate_atmosphere
from shardwise.data.listing import report_unused
from shardwise.data.weather.forcings import FORCINGS, PROGRESS, RADIATION, compute_forcing
from shardwise.data.weather.samples import Encoder, Samples, latest_inputs, split_times
from shardwise.data.weather.task import Statistic, WeatherTask
from shardwise.errors import ShardwiseError
from shardwise.options.data import WeatherConfig
from shardwise.utils.fingerprint import Fingerprint, remembered
from shardwise.utils.times import format_time


class WeatherData:
    """A weather record, split by time into training, validation and test data.

    Attributes:
        task: On the record's grid.
        description: One line for the log.
        fingerprint: Equal for the same values, split and task, on any machine and under any path.
    """

    def __init__(self, record: Record, task: WeatherTask, parts: dict[str, range], inherited: bool) -> None:
        self.task, self._times, self._parts = task, record.times, parts
        self._encoder = Encoder(task, record, with_targets=True)
        if inherited:
            self._encoder.require_same_units(list(parts["train"][:: 1 + len(parts["train"]) // 16]))
        spans = (f"{len(part)} {name} from {format_time(record.times[part.start])}" for name, part in parts.items())
        self.description = f"{record.description}; times: {', '.join(spans)}"
        contents = record.fingerprint_of([name for name in task.data_variables if name in record.variables])
        use = f"{parts['validation'].start}-{parts['test'].start}-{_digest(task)}"
        self.fingerprint = Fingerprint(f"{contents}-{use}", in_format_1=lambda: f"{record.sampled_hash}-{use}")

    def samples(self, split: Literal["train", "validation", "test"], steps: int = 1) -> Samples:
        """Return a split's samples in order of time. Targets lie inside it; inputs may reach back before it."""
        return Samples(
            self._encoder, latest_inputs(self._times, self._parts, split, steps, self.task.step_hours), steps
        )

    def longest_forecast(self, split: Literal["train", "validation", "test"], at_most: int) -> int:
        """Return the most steps, up to `at_most`, that the split has a sample for."""
        for steps in range(min(at_most, len(self._parts[split])), 1, -1):
            with suppress(ShardwiseError):
                self.samples(split, steps)
                return steps
        return 1


def load_weather(config: WeatherConfig, task: WeatherTask | None = None) -> WeatherData:
    """Read or generate weather data. Every rank calls this.

    A given `task` keeps its variables, units and statistics, and takes the data's grid. Otherwise one is fitted.
    """
    if task and task.step_hours != config.step_hours:
        raise ShardwiseError(
            f"data.step_hours is {config.step_hours}, but the model to start from takes steps of {task.step_hours}."
        )
    record = open_record(
        config.path or simulate_atmosphere(config.generated_lat_points, config.generated_steps),
        step_hours=config.step_hours,
        variables=config.variables,
        levels=config.levels or (task.levels if task else None) or None,
        member=config.member,
        model_units=task.data_units if task else None,
    )
    parts = split_times(record.times, config)
    for split in parts:  # an empty one is refused before the long pass for the statistics
        latest_inputs(record.times, parts, split, 1, config.step_hours)
    inherited = task is not None
    task = task or _fit_task(record, len(parts["train"]), config.step_hours)
    if unknown := sorted({*(config.variable_weights or ())} - {*task.target_variables}):
        raise ShardwiseError(
            f"data.variable_weights names {', '.join(unknown)}, but the targets are {', '.join(task.target_variables)}."
        )
    task = replace(task, variable_weights=config.variable_weights or {})
    _report_unused(config, record, task)
    return WeatherData(record, task.on_grid(record.lat, record.lon), parts, inherited)


def _report_unused(config: WeatherConfig, record: Record, task: WeatherTask) -> None:
    unused = {*record.variables} - {*task.data_variables}
    report_unused(unused & {*FORCINGS}, "it is computed from the time")
    report_unused(unused - {*FORCINGS}, "the model to start from has no such variable")
    if config.levels and not record.levels:
        report_unused(["data.levels"], "no variable in use has pressure levels")
    if config.member is not None and record.member is None:
        report_unused(["data.member"], "the data are not an ensemble")
    if config.path:
        sizes = ("generated_lat_points", "generated_steps")
        changed = [f"data.{name}" for name in sizes if getattr(config, name) != getattr(WeatherConfig, name)]
        report_unused(changed, "data.path gives the data")


def _fit_task(record: Record, training_times: int, step_hours: int) -> WeatherTask:
    targets = sorted({*record.surface, *record.atmospheric} - {*FORCINGS})
    if not targets:
        raise ShardwiseError("The data have no variable to predict, only statics and forcings. Check data.variables.")
    statistics = training_statistics(record, [*targets, *record.static], training_times, step_hours)
    return WeatherTask(
        input_variables=sorted({*targets, *record.static, *FORCINGS}),
        target_variables=targets,
        forcing_variables=list(FORCINGS),
        atmospheric_variables=record.atmospheric,
        levels=record.levels,
        step_hours=step_hours,
        mean=statistics["mean"],
        stddev=statistics["stddev"],
        diffs_stddev=statistics["diffs_stddev"],
        attributes={name: record.attributes(name) for name in [*targets, *record.static]},
    ).with_checked_units(record.without_units)


def _digest(task: WeatherTask) -> str:
    # Rounded, since the last digits of a long sum differ between processors.
    scales = [f"{value:.5g}" for name in task.input_variables for value in task.stddev[name]]
    return xxh3_64_hexdigest(json.dumps([task.input_variables, task.target_variables, task.levels, scales]).encode())


def training_statistics(record: Record, names: list[str], times: int, step_hours: int) -> dict[str, Statistic]:
    """Return `mean`, `stddev` and `diffs_stddev` of `names` and the forcings over the first `times` times.

    They are measured in the pass that fingerprints the record, and cached.
    """
    key = ("weather statistics 1", record.cache_key, names, times, step_hours)
    return remembered(key, lambda: _measure(record, names, times, step_hours))


def _measure(record: Record, names: list[str], times: int, step_hours: int) -> dict[str, Statistic]:
    # Those of a whole cycle: by a short record's own, every other season would be an outlier.
    mean, stddev = {name: [0.0] for name in PROGRESS}, {name: [sqrt(0.5)] for name in PROGRESS}
    diffs_stddev = {}
    follows_previous = np.diff(record.times[:times], prepend=record.times[0]) == np.timedelta64(step_hours, "h")
    values, changes = ({name: _Moments() for name in [*names, RADIATION]} for _ in range(2))
    previous: dict[str, np.ndarray] = {}

    def observe(name: str, index: int, field: np.ndarray) -> None:
        if index < times:
            values[name].add(field)
            if follows_previous[index]:
                changes[name].add(np.subtract(field, previous[name], dtype=np.float64))
            previous[name] = field

    record.fingerprint_of(sorted(names), observe)
    for index in range(times):
        values[RADIATION].add(compute_forcing(RADIATION, record.times[index], record.lat, record.lon))
    for name, moments in values.items():
        # A constant field has no spread to divide by.
        spread = np.where(moments.stddev > 0, moments.stddev, 1.0)
        mean[name], stddev[name] = moments.mean.tolist(), spread.tolist()
        if changes[name].count:
            diffs_stddev[name] = np.where(changes[name].stddev > 0, changes[name].stddev, spread).tolist()
    return {"mean": mean, "stddev": stddev, "diffs_stddev": diffs_stddev}


class _Moments:
    """Running mean and stddev by level. Sums are taken about the first value, so a constant's stddev is exactly 0."""

    def __init__(self) -> None:
        self.count = 0

    def add(self, field: np.ndarray) -> None:
        rows = field.reshape(len(field), -1)
        if not self.count:
            self._origin = rows[:, 0].astype(np.float64)
            self._sum, self._squares = np.zeros((2, len(rows)))
        deviations = rows - self._origin[:, None]
        self.count += rows.shape[1]
        self._sum += deviations.sum(1)
        self._squares += np.einsum("ln,ln->l", deviations, deviations)

    @property
    def mean(self) -> np.ndarray:
        return self._origin + self._sum / self.count

    @property
    def stddev(self) -> np.ndarray:
        return np.sqrt(np.maximum(self._squares / self.count - (self._sum / self.count) ** 2, 0))
