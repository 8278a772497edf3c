"""`WeatherTask`: what a weather model reads and predicts, with its rollout, loss and scores."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

from shardwise.data.era5 import names, units
from shardwise.data.era5.layout import MAX_HPA
from shardwise.data.weather.forcings import RADIATION
from shardwise.errors import ShardwiseError

FORMAT = 2
Statistic = dict[str, list[float]]
"""By variable: a value for each of the task's levels, or a single one."""

_LIGHTLY_WEIGHTED = (
    *("10m_u_component_of_wind", "10m_v_component_of_wind"),
    *("mean_sea_level_pressure", "total_precipitation"),
)


@dataclass(frozen=True, eq=False)
class WeatherTask:
    """A weather model's variables, grid and statistics. Variables are sorted, which is their channels' order.

    Batches are (batch, nodes, channels), with nodes latitude-major. Predictions and targets are in target units:
    (value - latest input) / diffs_stddev, or (value - mean) / stddev for a variable that is no input.
    """

    input_variables: list[str]
    """Given at two times, except the statics: those that are neither targets nor forcings."""
    target_variables: list[str]
    forcing_variables: list[str]
    """Given at the time to predict."""
    atmospheric_variables: list[str]
    """Those of the above that have levels."""
    levels: list[int]
    step_hours: int
    mean: Statistic
    stddev: Statistic
    diffs_stddev: Statistic
    attributes: dict[str, dict[str, str]]
    """The CF attributes, such as `units`, of all that is read from data: inputs, statics and targets."""
    radiation_from_data: bool = False
    """Prefer the data's solar radiation to the computed one, as DeepMind's models do."""
    variable_weights: dict[str, float] = field(default_factory=dict)
    """Weights in the loss, in place of DeepMind's."""
    lat: np.ndarray = field(default_factory=lambda: np.empty(0))
    """Empty, as is `lon`, in a task that takes the grid of its data."""
    lon: np.ndarray = field(default_factory=lambda: np.empty(0))

    def to_dict(self) -> dict[str, Any]:
        """Return the task as JSON values."""
        return {"format": FORMAT, **asdict(self), "lat": self.lat.tolist(), "lon": self.lon.tolist()}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        """Rebuild a task from the result of `to_dict`, in this format or an earlier one."""
        values: dict[str, Any] = stored | {"lat": np.array(stored["lat"]), "lon": np.array(stored["lon"])}
        if (found := values.pop("format")) not in (1, FORMAT):
            raise ShardwiseError(f"The run's weather task has format {found}, not {FORMAT}. Upgrade Shardwise.")
        return cls(**values) if found == FORMAT else cls(**values)._from_format_1()

    def _from_format_1(self) -> Self:
        """Upgrade format 1, which kept only targets' units, assumed ERA5's, and could hold levels in Pa."""
        attributes = {name: names.describe(name, {}) for name in self.data_variables}
        assumed = [
            name for name, usual in attributes.items() if self.attributes.get(name, usual)["units"] == usual["units"]
        ]
        for name in {*self.static_variables} - {"geopotential_at_surface"}:  # the others' labels vary between files
            attributes[name]["units"] = units.UNKNOWN
        levels = [level // 100 for level in self.levels] if max(self.levels, default=0) > MAX_HPA else self.levels
        return replace(self, attributes=attributes | self.attributes, levels=levels).with_checked_units(assumed)

    def with_checked_units(self, assumed: Iterable[str]) -> Self:
        """Return the task with `assumed` variables' units set to unknown where statistics rule them out."""
        attributes = dict(self.attributes)
        for name in {*assumed} & {*attributes}:
            if not units.can_be_in(attributes[name]["units"], name, units.size(self.mean[name], self.stddev[name])):
                attributes[name] = attributes[name] | {"units": units.UNKNOWN}
        return replace(self, attributes=attributes)

    @property
    def data_variables(self) -> list[str]:
        """The variables that are read from data rather than computed. The data may lack radiation."""
        read = {*self.input_variables, *self.target_variables} - {*self.forcing_variables}
        return sorted(read | ({RADIATION} & {*self.forcing_variables} if self.radiation_from_data else set()))

    @property
    def data_units(self) -> dict[str, str]:
        """The units in which the model takes each of `data_variables`."""
        return {name: self.attributes[name]["units"] for name in self.data_variables}

    def on_grid(self, lat: np.ndarray, lon: np.ndarray) -> Self:
        """Return the same task on another grid."""
        return replace(self, lat=np.asarray(lat, np.float64), lon=np.asarray(lon, np.float64))

    # Channels

    @cached_property
    def static_variables(self) -> list[str]:
        """The inputs that do not change with time."""
        return sorted(set(self.input_variables) - {*self.target_variables, *self.forcing_variables})

    @cached_property
    def input_slices(self) -> dict[tuple[str, int], slice]:
        """The input channels by variable and step: -1 and 0 are the input times, 1 the time to predict."""
        statics = self.static_variables
        keys = [(name, step) for name in self.input_variables for step in ((0,) if name in statics else (-1, 0))]
        keys += [(name, 1) for name in self.forcing_variables]
        return dict(zip(keys, self._slices([name for name, _ in keys]), strict=True))

    @cached_property
    def target_slices(self) -> dict[str, slice]:
        """The output channels of each target variable."""
        return dict(zip(self.target_variables, self._slices(self.target_variables), strict=True))

    @property
    def in_channels(self) -> int:
        """The number of the model's input channels."""
        return max(channels.stop for channels in self.input_slices.values())

    @property
    def out_channels(self) -> int:
        """The number of the model's output channels."""
        return max(channels.stop for channels in self.target_slices.values())

    def _slices(self, variables: list[str]) -> Iterator[slice]:
        stop = 0
        for name in variables:
            start, stop = stop, stop + (len(self.levels) if name in self.atmospheric_variables else 1)
            yield slice(start, stop)

    # Batches

    def rollout(self, model: Callable[[Tensor], Tensor], inputs: Tensor, later_forcings: Tensor) -> Iterator[Tensor]:
        """Yield each step's prediction, autoregressively. `later_forcings` is (batch, steps - 1, nodes, forcings)."""
        prediction = output = model(inputs).to(inputs.dtype)
        yield prediction
        for forcings in later_forcings.unbind(1):
            inputs = self.advance(inputs, output, forcings)
            output = model(inputs).to(inputs.dtype)
            prediction = torch.addcmul(output, prediction, self._tables(inputs).is_residual)
            yield prediction

    def advance(self, inputs: Tensor, output: Tensor, forcings: Tensor) -> Tensor:
        """Return the next step's inputs, from this step's inputs and output and the next step's forcings."""
        tables = self._tables(inputs)
        state = torch.addcmul(inputs.index_select(-1, tables.latest), output, tables.output_to_input)
        return torch.cat([inputs, state, forcings], -1).index_select(-1, tables.next_inputs)

    def loss(self, prediction: Tensor, target: Tensor, kind: Literal["weighted", "mse"] = "weighted") -> Tensor:
        """Return one step's loss, as the mean over the batch. "weighted" is by area, level and variable."""
        errors = self._zonal_squared_errors(prediction, target)
        return errors.mean() if kind == "mse" else (errors * self._tables(target).loss_weights).sum()

    def squared_errors(self, prediction: Tensor, target: Tensor) -> Tensor:
        """Return each target's area-weighted mean squared error in physical units, over batch and levels."""
        tables = self._tables(target)
        errors = (self._zonal_squared_errors(prediction, target) * tables.area).sum(0) * tables.scale.square()
        return torch.stack([errors[channels].mean() for channels in self.target_slices.values()])

    def persistence(self, inputs: Tensor) -> Tensor:
        """Return the forecast that nothing changes, which is the mean for a target that is no input."""
        return inputs.new_zeros(()).expand(*inputs.shape[:-1], self.out_channels)

    def physical(self, prediction: Tensor, inputs: Tensor) -> Tensor:
        """Return a prediction or a target in physical units. `inputs` are those that it is relative to."""
        tables = self._tables(inputs)
        latest = inputs.index_select(-1, tables.latest) * tables.is_residual
        return latest * tables.stddev + prediction * tables.scale + tables.mean

    def _zonal_squared_errors(self, prediction: Tensor, target: Tensor) -> Tensor:
        """Return the squared errors averaged over batch and longitude, shaped (lat, channels)."""
        return (prediction - target).square().unflatten(1, (len(self.lat), len(self.lon))).mean((0, 2))

    def _tables(self, like: Tensor) -> "ChannelTables":
        return channel_tables(self, like.device)


@dataclass(frozen=True)
class ChannelTables:
    """A task's scales, weights and channel indices as tensors. Each is by target channel, unless it says not."""

    mean: Tensor
    stddev: Tensor
    scale: Tensor
    """One target unit in physical units."""
    output_to_input: Tensor
    """One target unit in standardised units."""
    is_residual: Tensor
    """1 for a target that is also an input, else 0."""
    latest: Tensor
    """The input channel with the latest value; any channel, for a target that is no input."""
    next_inputs: Tensor
    """By input channel: where its next value lies among inputs, predicted state and next forcings, joined."""
    area: Tensor
    """(lat, 1), summing to one."""
    loss_weights: Tensor
    """(lat, target channels)."""


@lru_cache(maxsize=8)
@torch.inference_mode(False)  # tables first made for a forecast must still serve a backward pass
def channel_tables(task: WeatherTask, device: torch.device) -> ChannelTables:
    """Return a task's tables on a device, made once for each."""

    def floats(values: np.ndarray) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=device)

    names, inputs = task.target_variables, task.input_variables
    mean, stddev = (np.concatenate([statistic[name] for name in names]) for statistic in (task.mean, task.stddev))
    scale = np.concatenate([(task.diffs_stddev if name in inputs else task.stddev)[name] for name in names])
    is_residual, latest = np.zeros(task.out_channels), np.zeros(task.out_channels, np.int64)
    for name, channels in task.target_slices.items():
        if name in inputs:
            is_residual[channels], latest[channels] = 1, np.r_[task.input_slices[name, 0]]
    area = _area_shares(task.lat)[:, None]
    return ChannelTables(
        mean=floats(mean),
        stddev=floats(stddev),
        scale=floats(scale),
        output_to_input=floats(scale / stddev),
        is_residual=floats(is_residual),
        latest=torch.tensor(latest, device=device),
        next_inputs=torch.tensor(_next_inputs(task), device=device),
        area=floats(area),
        loss_weights=floats(area * np.concatenate([_level_weights(task, name) for name in names])),
    )


def _next_inputs(task: WeatherTask) -> np.ndarray:
    sources = []
    for (name, step), channels in task.input_slices.items():
        if name in task.static_variables:
            sources.append(np.r_[channels])
        elif (name, step + 1) in task.input_slices:
            sources.append(np.r_[task.input_slices[name, step + 1]])
        elif name in task.target_slices:
            sources.append(task.in_channels + np.r_[task.target_slices[name]])
        else:
            sources.append(np.array([task.in_channels + task.out_channels + task.forcing_variables.index(name)]))
    return np.concatenate(sources)


def _area_shares(lat: np.ndarray) -> np.ndarray:
    """Return each latitude's share of the globe. Its band reaches halfway to its neighbours, or to the pole."""
    padded = np.pad(lat, 1, mode="reflect", reflect_type="odd")
    bands = np.diff(np.sin(np.deg2rad(np.clip((padded[1:] + padded[:-1]) / 2, -90, 90))))
    return bands / bands.sum()


def _level_weights(task: WeatherTask, name: str) -> np.ndarray:
    pressures = np.array(task.levels if name in task.atmospheric_variables else [1.0])
    published = 0.1 if name.startswith(_LIGHTLY_WEIGHTED) else 1.0
    return pressures / pressures.sum() * task.variable_weights.get(name, published)
