"""A task's scales, weights and channel indices as tensors, made once for each device."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    from shardwise.data.weather.task import WeatherTask

_LIGHTLY_WEIGHTED = (
    *("10m_u_component_of_wind", "10m_v_component_of_wind"),
    *("mean_sea_level_pressure", "total_precipitation"),
)


@dataclass(frozen=True)
class ChannelTables:
    """By target channel, unless it says otherwise."""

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
    """Each latitude's band reaches halfway to its neighbours, and never past a pole."""
    padded = np.pad(lat, 1, mode="reflect", reflect_type="odd")
    bands = np.diff(np.sin(np.deg2rad(np.clip((padded[1:] + padded[:-1]) / 2, -90, 90))))
    return bands / bands.sum()


def _level_weights(task: WeatherTask, name: str) -> np.ndarray:
    pressures = np.array(task.levels if name in task.atmospheric_variables else [1.0])
    published = 0.1 if name.startswith(_LIGHTLY_WEIGHTED) else 1.0
    return pressures / pressures.sum() * task.variable_weights.get(name, published)
