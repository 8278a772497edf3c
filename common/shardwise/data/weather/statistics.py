"""Means and spreads of the training times, taken in the pass that fingerprints the record, and cached."""

from math import sqrt

import numpy as np

from shardwise.data.era5 import Record
from shardwise.data.weather.forcings import PROGRESS, RADIATION, compute_forcing
from shardwise.data.weather.task import Statistic
from shardwise.utils.fingerprint import remembered


def training_statistics(record: Record, names: list[str], times: int, step_hours: int) -> dict[str, Statistic]:
    """`mean`, `stddev` and `diffs_stddev` of `names` and the forcings, over the record's first `times` times."""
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
    """By level, in float64. Sums are taken about the first value, so that a constant's spread is exactly zero."""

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
