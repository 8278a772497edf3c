"""ERA5's hourly precipitation, summed over each step."""

import numpy as np

from shardwise.data.era5 import names
from shardwise.data.era5.record import Kind
from shardwise.data.era5.series import Series
from shardwise.errors import ShardwiseError

HOUR = np.timedelta64(1, "h")
SHORTEST_GAP = np.timedelta64(24, "h")  # a longer break is a gap in the record, a shorter one a faulty download


def summed_name(step_hours: int) -> str:
    return f"{names.HOURLY_PRECIPITATION}_{step_hours}hr"


class Precipitation:
    """A stored value is what fell in the hour up to its time, so the sum at 06:00 takes 01:00 to 06:00."""

    kind: Kind = "surface"

    def __init__(self, hourly: Series, step_hours: int) -> None:
        self.hourly, self.step_hours = hourly, step_hours
        self.attributes = hourly.attributes | {"long_name": f"Total precipitation over {step_hours} hours"}

    def at(self, time: np.datetime64) -> np.ndarray:
        hours = [self.hourly.at(time - back * HOUR) for back in range(self.step_hours)]
        return np.asarray(np.sum(hours, axis=0, dtype=np.float64), dtype=np.float32)

    def complete(self, times: np.ndarray, hours: np.ndarray) -> np.ndarray:
        """Those of `times` whose window lies in `hours`. Only the record's ends, or a gap, excuse the others."""
        windows = times[:, None] - np.arange(self.step_hours)[::-1] * HOUR
        following = hours.searchsorted(windows).clip(max=len(hours) - 1)
        absent = hours[following] != windows
        in_short_break = (windows > hours[0]) & (windows < hours[-1])
        in_short_break &= hours[following] - hours[following - 1] <= SHORTEST_GAP
        continues = np.diff(times, prepend=times[:1]) == self.step_hours * HOUR
        faulty = windows[absent & in_short_break & continues[:, None]]
        complete = times[~absent.any(axis=1)]
        if len(faulty) or (len(times) and not len(complete)):
            missing = faulty if len(faulty) else windows[absent]
            raise ShardwiseError(
                f"{summed_name(self.step_hours)} is the sum of {self.step_hours} hourly values of tp, which has "
                f"missing hours: {len(missing)}, from {missing[0]}. Each value covers only the hour before it, so "
                "download tp for every hour, or leave it out by listing the other variables in data.variables."
            )
        return complete
