"""Sum ERA5's hourly precipitation over each step, and refuse running totals."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise

import numpy as np

from shardwise.data.era5 import names, units
from shardwise.data.era5.pieces import Piece
from shardwise.data.era5.record import Kind
from shardwise.data.era5.series import Series
from shardwise.errors import ShardwiseError

HOUR = np.timedelta64(1, "h")
SHORTEST_GAP = np.timedelta64(24, "h")  # a longer break is a gap in the record, a shorter one a faulty download
DAY = 24 * HOUR
ROUNDING = 2e-3  # of a field's largest value: packing lets a running total fall by less than this
REMEDY = "Take the differences between its times, or leave it out by listing the other variables in data.variables."


def summed_name(step_hours: int) -> str:
    """Return the name of precipitation that is summed over a step, such as total_precipitation_6hr."""
    return f"{names.HOURLY_PRECIPITATION}_{step_hours}hr"


def by_period(pieces: list[Piece], step_hours: int) -> list[Piece]:
    """Check the accumulation periods that the files state, and rename tp if it is already summed over a step."""
    periods = sorted({hours for piece in pieces for hours in piece.periods})
    longest = max(pieces, key=lambda piece: max(piece.periods, default=0))
    place = f"{longest.name} in {longest.source.label}"
    if len(periods) > 1:
        raise ShardwiseError(
            f"{place} is accumulated over periods that vary from {periods[0]:g} to {periods[-1]:g} hours, "
            f"as since a forecast's start. {REMEDY}"
        )
    if longest.name != names.HOURLY_PRECIPITATION:
        return pieces
    if units.conversion(stated := longest.attributes["units"], "m s-1", longest.name):
        raise ShardwiseError(f"{place} is a rate, in {stated!r}. Give each hour's amount, in m or mm.")
    if periods in ([], [1]):
        return pieces
    if periods != [step_hours] or not all(piece.periods for piece in pieces):
        raise ShardwiseError(
            f"{place} is accumulated over {periods[0]:g} hours, but tp must cover one hour throughout, or one step of "
            f"{step_hours}. Sum it over each step as {summed_name(step_hours)}, or change data.step_hours."
        )
    return [replace(piece, name=summed_name(step_hours)) for piece in pieces]


def refuse_running_totals(rain: Series, starts: Iterable[np.datetime64]) -> None:
    """Refuse precipitation whose values behave like a running total in the day after any of `starts`.

    From one time to the next, real rain eases somewhere on the globe, but a total falls only when it is reset.
    """
    for start in starts:
        first = rain.times.searchsorted(start)
        times = rain.times[first : max(rain.times.searchsorted(start + DAY, "right"), first + 5)]
        rises = falls = 0
        for before, after in pairwise(map(rain.at, times)):
            change = after - before
            if change.min() < -ROUNDING * before.max():
                falls += 1
            elif change.mean() > 0:
                rises += 1
        if rises >= max(3, 2 * falls):
            hourly = rain.name == names.HOURLY_PRECIPITATION
            label, period = (f"{rain.name} (tp)", "hour") if hourly else (rain.name, "step")
            raise ShardwiseError(
                f"{label} falls nowhere in {rises} of the {len(times) - 1} {period}s from {times[0]}, so it is "
                f"accumulated since midnight or a forecast's start, not over each {period}. {REMEDY}"
            )


class Precipitation:
    """Hourly precipitation summed over a step. A value covers the hour before it, so 06:00 sums 01:00 to 06:00."""

    kind: Kind = "surface"

    def __init__(self, hourly: Series, step_hours: int) -> None:
        self.hourly, self.step_hours = hourly, step_hours
        self.attributes = hourly.attributes | {"long_name": f"Total precipitation over {step_hours} hours"}

    def at(self, time: np.datetime64) -> np.ndarray:
        """Return the sum over the step that ends at `time`."""
        hours = [self.hourly.at(time - back * HOUR) for back in range(self.step_hours)]
        return np.asarray(np.sum(hours, axis=0, dtype=np.float64), dtype=np.float32)

    def complete(self, times: np.ndarray, hours: np.ndarray) -> np.ndarray:
        """Return the `times` whose step has all its `hours`. Refuse hours missing except at an end or a gap."""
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
