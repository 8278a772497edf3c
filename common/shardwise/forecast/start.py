"""Which two of the input's times a forecast starts from."""

import numpy as np

from shardwise.data.era5 import Record, handles
from shardwise.errors import ShardwiseError
from shardwise.utils.times import format_time


def default_start(record: Record) -> np.datetime64:
    """The last time, except in DeepMind's layout, where `time` is a lead beside a `datetime` and targets come last.

    There the inputs end at lead zero, or, as its published examples count from their first time, at the second time.
    """
    with handles.reading(record.sources[0]) as datasets:
        lead, date = (datasets[0].variables.get(name) for name in ("time", "datetime"))
        if lead is None or date is None or lead.dtype.kind == "M":
            return record.times[-1]
        not_after_zero = date.values.ravel()[lead.values.ravel() <= 0]
    return max([record.times[:2][-1], *not_after_zero])


def start_index(record: Record, start: np.datetime64, step_hours: int) -> int:
    times = record.times
    for time in (start, start - np.timedelta64(step_hours, "h")):
        if time not in times:
            raise ShardwiseError(
                f"A forecast from {format_time(start)} needs the input at that time and {step_hours} hours before, "
                f"but {format_time(time)} is missing. The input has {len(times)} time(s) from "
                f"{format_time(times[0])} to {format_time(times[-1])}; --start picks the later of the two."
            )
    return int(np.searchsorted(times, start))
