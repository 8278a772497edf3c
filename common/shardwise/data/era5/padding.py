"""The empty times with which an archive such as ARCO-ERA5 pads both ends of its time axis."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import reduce

import numpy as np

from shardwise.data.era5.series import Series, probes
from shardwise.errors import ShardwiseError
from shardwise.utils.times import format_time


def find_padding(variables: Sequence[Series], label: str) -> tuple[np.ndarray, np.ndarray]:
    """The times before and after the data at which every variable is all NaN. Bisected, since there may be decades."""
    times = reduce(np.union1d, (series.times for series in variables))

    def filled(index: int) -> bool:
        return not _is_empty(variables, times[index])

    last = len(times) - 1
    inside = next(filter(filled, probes(len(times))), None)
    if inside is None:
        raise ShardwiseError(
            f"{label} has only missing values (NaN) at each of {len(probes(len(times)))} times across it."
        )
    start = bisect_left(range(inside), True, key=filled)
    stop = last + 1 if filled(last) else bisect_left(range(last), True, lo=inside, key=lambda index: not filled(index))
    return times[:start], times[stop:]


def require_empty(variables: Sequence[Series], padding: Iterable[np.datetime64], label: str) -> None:
    """Bisection takes a hole in the data for their end, if it meets one."""
    for time in padding:
        if not _is_empty(variables, time):
            raise ShardwiseError(
                f"{label} has values at {format_time(time)}, which times with only missing values (NaN) part from the "
                "rest. Fill those times in, or drop them with xarray's dropna."
            )


def _is_empty(variables: Sequence[Series], time: np.datetime64) -> bool:
    return all(np.isnan(series.at(time)).all() for series in variables if series.has(time))
