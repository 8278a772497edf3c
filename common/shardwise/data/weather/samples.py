"""A record's split by time, and the samples in each part."""

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset

from shardwise.data.weather.encoder import Encoder
from shardwise.errors import ShardwiseError
from shardwise.options.weather import WeatherConfig
from shardwise.utils.times import format_time, parse_time


class Samples(Dataset[tuple[Tensor, Tensor, Tensor]]):
    """(inputs, later_forcings, targets), read when asked for.

    They are shaped (nodes, in_channels), (steps - 1, nodes, forcings) and (steps, nodes, out_channels).
    """

    def __init__(self, encoder: Encoder, latest_inputs: np.ndarray, steps: int, **parts: bool) -> None:
        self._encoder, self._latest_inputs, self._steps, self._parts = encoder, latest_inputs, steps, parts

    def for_stage(self, first: bool, last: bool) -> "Samples":
        """What a pipeline stage trains on: the first needs no targets, and the last no inputs."""
        return Samples(self._encoder, self._latest_inputs, self._steps, with_inputs=first, with_targets=last)

    def __len__(self) -> int:
        return len(self._latest_inputs)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor, Tensor]:
        return self._encoder.sample(int(self._latest_inputs[index]), self._steps, **self._parts)


def split_times(times: np.ndarray, config: WeatherConfig) -> dict[str, range]:
    """The time indices of "train", "validation" and "test"."""

    def start(option: str, default: int) -> int:
        if (date := getattr(config, option)) is None:
            return max(default, 0)
        return int(np.searchsorted(times, parse_time(date, f"data.{option}")))

    tenth = max(round(len(times) / 10), 1)
    test = start("test_start", len(times) - tenth)
    validation = min(start("validation_start", test - tenth), test)
    return {"train": range(validation), "validation": range(validation, test), "test": range(test, len(times))}


def latest_inputs(times: np.ndarray, parts: dict[str, range], split: str, steps: int, step_hours: int) -> np.ndarray:
    """The later input's index for every sample that spans no gap and has all its targets in the split."""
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
