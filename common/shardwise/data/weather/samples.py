"""Build normalised samples from a weather record, and divide its times into splits."""

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from shardwise.data.era5 import units
from shardwise.data.era5.record import Record
from shardwise.data.weather.forcings import RADIATION, compute_forcing
from shardwise.data.weather.task import WeatherTask
from shardwise.errors import ShardwiseError
from shardwise.options.data import WeatherConfig
from shardwise.utils.times import format_time, parse_time


class Encoder:
    """Builds a task's float32 (nodes, channels) tensors from a record. `latest` indexes the later input time."""

    def __init__(self, task: WeatherTask, record: Record, with_targets: bool) -> None:
        _require_fields(task, record, with_targets)
        self._task, self._record = task, record
        self._step = np.timedelta64(task.step_hours, "h")
        self._reads_radiation = task.radiation_from_data and RADIATION in record.surface
        self._mean, self._stddev, self._diffs_stddev = (
            {name: np.array(values, np.float32)[:, None, None] for name, values in statistic.items()}
            for statistic in (task.mean, task.stddev, task.diffs_stddev)
        )

    def require_same_units(self, indices: list[int]) -> None:
        """Refuse a variable whose magnitude at all these times rules out the model's units."""
        task, record = self._task, self._record
        for name in sorted({*task.data_variables} & {*record.variables}):
            variable, statistics = record.variables[name], (task.mean[name], task.stddev[name])
            if all(units.differ_in_size(name, variable.at(time), *statistics) for time in record.times[indices]):
                time = record.times[indices[0]]
                raise ShardwiseError(
                    f"{name} is not in the model's units ({task.data_units[name]}): read in those, its values at "
                    f"{format_time(time)} are of size {np.sqrt(np.mean(variable.at(time) ** 2)):.4g}, and the "
                    f"model's of {units.size(*statistics):.4g}. Give it a true `units` attribute, or convert it."
                )

    def sample(
        self, latest: int, steps: int, with_inputs: bool = True, with_targets: bool = True
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return (inputs, later_forcings, targets) for `steps` steps. A part that is not asked for is empty."""
        nodes = len(self._task.lat) * len(self._task.lon)
        later_forcings = torch.empty(steps - 1, nodes, len(self._task.forcing_variables))
        for step in range(2, steps + 1):
            later_forcings[step - 2] = self.forcings(latest, step)
        inputs = self.inputs(latest) if with_inputs else torch.empty(0)
        targets = [self.targets(latest, step) if with_targets else torch.empty(0) for step in range(1, steps + 1)]
        return inputs, later_forcings, torch.stack(targets)

    def inputs(self, latest: int) -> Tensor:
        """Return the model's input for the step after `latest`."""
        fields = self._empty(self._task.in_channels)
        for (name, step), channels in self._task.input_slices.items():
            self._standardise(name, latest, step, fields[channels])
        return _by_node(fields)

    def forcings(self, latest: int, step: int) -> Tensor:
        """Return the forcings `step` steps after `latest`, which may lie beyond the record."""
        fields = self._empty(len(self._task.forcing_variables))
        for channel, name in enumerate(self._task.forcing_variables):
            self._standardise(name, latest, step, fields[channel : channel + 1])
        return _by_node(fields)

    def targets(self, latest: int, step: int) -> Tensor:
        """Return the targets `step` steps after `latest`, in target units (see `WeatherTask`)."""
        fields = self._empty(self._task.out_channels)
        for name, channels in self._task.target_slices.items():
            if name in self._task.input_variables:
                truth, now = self._record.read(name, latest + step), self._record.read(name, latest)
                np.subtract(truth, now, out=fields[channels])
                fields[channels] /= self._diffs_stddev[name]
            else:
                self._standardise(name, latest, step, fields[channels])
        return _by_node(fields)

    def _standardise(self, name: str, latest: int, step: int, out: np.ndarray) -> None:
        if name in self._task.forcing_variables:
            values = self._forcing(name, self._record.times[latest] + step * self._step)
        else:
            values = self._record.read(name, latest + step)
        np.subtract(values, self._mean[name], out=out)
        out /= self._stddev[name]

    def _forcing(self, name: str, time: np.datetime64) -> np.ndarray:
        if name == RADIATION and self._reads_radiation and time in self._record.times:
            stored = self._record.variables[name].at(time)
            if np.isfinite(stored).all():  # a file may hold empty placeholders for the times to predict
                return stored
        return compute_forcing(name, time, self._task.lat, self._task.lon)

    def _empty(self, channels: int) -> np.ndarray:
        return np.empty((channels, len(self._task.lat), len(self._task.lon)), np.float32)


def _by_node(fields: np.ndarray) -> Tensor:
    # Filling whole fields and transposing once is far quicker than writing each field with a stride.
    return torch.from_numpy(np.ascontiguousarray(fields.reshape(len(fields), fields.shape[1] * fields.shape[2]).T))


def _require_fields(task: WeatherTask, record: Record, with_targets: bool) -> None:
    kinds = {"on pressure levels": record.atmospheric, "at the surface": record.surface, "static": record.static}
    needed = {*task.input_variables, *(task.target_variables if with_targets else ())} - {*task.forcing_variables}
    missing = []
    for name in sorted(needed):
        atmospheric, static = name in task.atmospheric_variables, name in task.static_variables
        kind = "on pressure levels" if atmospheric else "static" if static else "at the surface"
        if name not in kinds[kind]:
            missing.append(f"{name} ({kind})")
    if missing:
        present = ", ".join(name for names in kinds.values() for name in names)
        raise ShardwiseError(f"The model needs {', '.join(missing)}, which the data lack. They have: {present}.")
    if task.levels and task.levels != record.levels:
        raise ShardwiseError(f"The model has the levels {task.levels}, not {record.levels}. Leave data.levels unset.")


class Samples(Dataset[tuple[Tensor, Tensor, Tensor]]):
    """A data set of (inputs, later_forcings, targets), read when they are asked for.

    They are shaped (nodes, in_channels), (steps - 1, nodes, forcings) and (steps, nodes, out_channels).
    """

    def __init__(self, encoder: Encoder, latest_inputs: np.ndarray, steps: int, **parts: bool) -> None:
        self._encoder, self._latest_inputs, self._steps, self._parts = encoder, latest_inputs, steps, parts

    def for_stage(self, first: bool, last: bool) -> "Samples":
        """Return the samples for a pipeline stage: only the first reads inputs, and only the last targets."""
        return Samples(self._encoder, self._latest_inputs, self._steps, with_inputs=first, with_targets=last)

    def __len__(self) -> int:
        return len(self._latest_inputs)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor, Tensor]:
        return self._encoder.sample(int(self._latest_inputs[index]), self._steps, **self._parts)


def split_times(times: np.ndarray, config: WeatherConfig) -> dict[str, range]:
    """Return the time indices of "train", "validation" and "test"."""

    def start(option: str, default: int) -> int:
        if (date := getattr(config, option)) is None:
            return max(default, 0)
        return int(np.searchsorted(times, parse_time(date, f"data.{option}")))

    tenth = max(round(len(times) / 10), 1)
    test = start("test_start", len(times) - tenth)
    validation = min(start("validation_start", test - tenth), test)
    return {"train": range(validation), "validation": range(validation, test), "test": range(test, len(times))}


def latest_inputs(times: np.ndarray, parts: dict[str, range], split: str, steps: int, step_hours: int) -> np.ndarray:
    """Return the later input's index for every sample that spans no gap and has all its targets in the split."""
    part = parts[split]
    latest = np.arange(max(part.start - 1, 1), part.stop - steps)
    latest = latest[times[latest + steps] - times[latest - 1] == np.timedelta64((steps + 1) * step_hours, "h")]
    if not len(latest):
        counts = ", ".join(f"{len(indices)} {name}" for name, indices in parts.items())
        raise ShardwiseError(
            f"The {split} split has no sample: one takes {steps + 2} times in a row, {step_hours} hours apart, with "
            f"the last {steps} in the split. The data have {len(times)} times from {format_time(times[0])} to "
            f"{format_time(times[-1])} ({counts}). Give more data, or move data.validation_start or data.test_start."
        )
    return latest
