"""Join a variable's pieces from several files along time and levels, and find the empty times that pad it."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property, reduce
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shardwise.data.era5 import names, units
from shardwise.data.era5.pieces import Piece, TimeAxis
from shardwise.data.era5.record import Kind
from shardwise.errors import ShardwiseError
from shardwise.utils.times import format_time

PACKING_ERROR = 1e-4  # of a level's range: copies that went through GRIB's 16 bits stay closer than this


def probes(count: int) -> list[int]:
    """Return the indices at which to look for values on a time axis that may be padded: a coarse grid, then a fine."""
    grids = (np.linspace(0, count - 1, min(size, count), dtype=int) for size in (65, 4097))
    return list(dict.fromkeys(index for grid in grids for index in grid.tolist()))


class Static:
    """A variable that does not change with time. All the copies that the files hold must agree."""

    kind: Kind = "static"

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self.piece = first = pieces[0]
        self.attributes = first.attributes
        self.position = _filled_position(first)
        field = first.read(self.position)
        if not _agree(field, first.read(_filled_position(first, last=True)), first):
            raise ShardwiseError(
                f"{first.stored_name} in {first.source.label} has no level, so it is read as the static {first.name}, "
                "but it changes with time. If it lies on a pressure level, add a `level` coordinate; "
                "or list the other variables in data.variables."
            )
        for other in pieces[1:]:
            if not _agree(field, other.read(_filled_position(other)), first, other):
                raise _conflict(first, other, "values")

    def at(self, time: np.datetime64) -> np.ndarray:
        """Return a copy of the field, whatever the time."""
        return self.piece.read(self.position).copy()


class Span(NamedTuple):
    """A piece with its time axis."""

    piece: Piece
    axis: TimeAxis


class Timeline:
    """A variable's pieces that have the same levels, in order of time."""

    def __init__(self, pieces: Iterable[Piece], step: np.timedelta64) -> None:
        spans = [Span(replace(piece, stride=_stride(piece.time, step)), piece.time) for piece in pieces if piece.time]
        self.spans = sorted(spans, key=lambda span: span.axis.times[0])
        self.starts = np.array([span.axis.times[0] for span in self.spans])
        self.ends = np.array([span.axis.times[-1] for span in self.spans])
        for start in self.starts[1:][self.starts[1:] <= np.maximum.accumulate(self.ends)[:-1]]:
            self.at(start)  # overlapping files that have nothing in common are refused at once

    def times(self) -> np.ndarray:
        """Return the times that any piece has, ascending."""
        if len(self.spans) == 1:
            return self.spans[0].axis.times
        return np.unique(np.concatenate([span.axis.times for span in self.spans]))

    def at(self, time: np.datetime64) -> np.ndarray:
        """Return the field at `time`. Refuse files that overlap there and disagree."""
        (first, field), *others = (
            (piece, piece.read(position))
            for piece, axis in (self.spans[i] for i in np.flatnonzero((self.starts <= time) & (time <= self.ends)))
            if (position := axis.find(time)) is not None
        )
        for other, copy in others:
            if not _agree(field, copy, first, other):
                raise _conflict(first, other, f"values at the duplicate time {time}")
        return field

    def check_sizes(self) -> None:
        """Refuse a file without stated units whose values differ in magnitude from its neighbour's."""
        if len(self.spans) == 1 or all(piece.states_units for piece, _ in self.spans):
            return
        middles = ((piece, piece.read(int(axis.positions[len(axis.positions) // 2]))) for piece, axis in self.spans)
        for (one, field), (other, later) in pairwise(middles):
            if units.differ_in_size(one.name, later, field.mean((1, 2)), field.std((1, 2))):
                raise ShardwiseError(
                    f"{one.name} averages {field.mean():.4g} in {one.source.label} and {later.mean():.4g} in "
                    f"{other.source.label}, as if in other units. Give each file a true `units` attribute."
                )


class Series:
    """A variable that changes with time. Its files may divide the times, the levels or both."""

    def __init__(self, pieces: Sequence[Piece], step: np.timedelta64) -> None:
        first = pieces[0]
        self.name, self.kind, self.attributes = first.name, first.kind, first.attributes
        by_levels = defaultdict(list)
        owners: dict[int, Piece] = {}
        for piece in pieces:
            for level in piece.levels:
                owner = owners.setdefault(level, piece)
                if owner.levels.keys() != piece.levels.keys():
                    raise ShardwiseError(
                        f"{piece.name} has the levels {list(owner.levels)} in {owner.source.label}, but "
                        f"{list(piece.levels)} in {piece.source.label}. Choose shared ones with data.levels."
                    )
            by_levels[tuple(piece.levels)].append(piece)
        self.levels = sorted(owners)
        self.timelines = [Timeline(group, step) for group in by_levels.values()]
        stacked = [level for levels in by_levels for level in levels]
        self.order = None if stacked == self.levels else np.argsort(stacked)
        if len(self.timelines) > 1 and not len(self.times):
            raise ShardwiseError(
                f"The files have {first.name} on the levels {' and '.join(str(list(key)) for key in by_levels)}, "
                "but never at the same time. Choose among them with data.levels."
            )

    @cached_property
    def times(self) -> np.ndarray:
        """The times at which every level has a field, ascending."""
        return shared_times(timeline.times() for timeline in self.timelines)

    def has(self, time: np.datetime64) -> bool:
        """Return whether `time` is among `times`."""
        return bool((self.times[self.times.searchsorted(time) :][:1] == time).any())

    def at(self, time: np.datetime64) -> np.ndarray:
        """Return a new array (levels or 1, lat, lon), by ascending pressure."""
        field = np.concatenate([timeline.at(time) for timeline in self.timelines])
        return field if self.order is None else field[self.order]


def shared_times(axes: Iterable[np.ndarray]) -> np.ndarray:
    """Return the times that all the axes have."""
    return reduce(lambda a, b: a if np.array_equal(a, b) else np.intersect1d(a, b, assume_unique=True), axes)


def join(pieces: Sequence[Piece], step: np.timedelta64, model_units: str = units.UNKNOWN) -> Static | Series:
    """Join a variable's pieces, converted to `model_units` if given, or to ERA5's if the files' units differ."""
    for one, other in pairwise(pieces):
        if one.kind != other.kind:
            raise _conflict(one, other, f"dimensions ({one.kind}; {other.kind})")
    pieces = _in_same_units(pieces, model_units)
    return Static(pieces) if pieces[0].kind == "static" else Series(pieces, step)


def _filled_position(piece: Piece, last: bool = False) -> int:
    count = len(piece.time.times) if piece.time else 1
    positions = (count - 1 - index if last else index for index in probes(count))
    return next((position for position in positions if not np.isnan(piece.read(position)).all()), 0)


def _stride(axis: TimeAxis, step: np.timedelta64) -> int:
    return max(1, int(step // (axis.times[1] - axis.times[0]))) if len(axis.times) > 1 else 1


def _in_same_units(pieces: Sequence[Piece], model_units: str) -> list[Piece]:
    first = next((piece for piece in pieces if piece.attributes["units"] != units.UNKNOWN), pieces[0])
    name, wanted = first.name, first.attributes["units"]
    given = {piece.attributes["units"] for piece in pieces} - {units.UNKNOWN}
    usual = names.describe(name, {})["units"]
    if model_units != units.UNKNOWN:
        wanted = model_units
    elif any(units.conversion(one, wanted, name) != (1, 0) for one in given) and units.conversion(wanted, usual, name):
        wanted = usual
    converted = []
    for piece in pieces:
        stated = piece.attributes["units"]
        conversion = units.conversion(wanted if stated == units.UNKNOWN else stated, wanted, name)
        if conversion is None and model_units == units.UNKNOWN:
            raise _conflict(first, piece, f"units ({first.attributes['units']}; {stated})")
        if conversion is None:
            raise ShardwiseError(
                f"{name} in {piece.source.label} is in {stated!r}, which cannot be converted to the model's "
                f"{wanted!r}. Convert it, or correct its `units` attribute."
            )
        attributes, resolution = piece.attributes | {"units": wanted}, piece.resolution * conversion[0]
        converted.append(replace(piece, attributes=attributes, conversion=conversion, resolution=resolution))
    return converted


def _agree(one: np.ndarray, other: np.ndarray, *pieces: Piece) -> bool:
    ranges = np.nan_to_num(np.fmax.reduce(one, (1, 2), keepdims=True) - np.fmin.reduce(one, (1, 2), keepdims=True))
    tolerance = PACKING_ERROR * ranges + sum(piece.resolution for piece in pieces)
    return np.allclose(one, other, rtol=1e-6, atol=tolerance, equal_nan=True)


def _conflict(one: Piece, other: Piece, what: str) -> ShardwiseError:
    place = f"in {one.source.label} and {other.source.label}"
    if one.source == other.source:
        stored = (
            "two kinds of message"
            if one.stored_name == other.stored_name
            else f"{one.stored_name} and {other.stored_name}"
        )
        place = f"within {one.source.label}, which has it as {stored}"
    return ShardwiseError(
        f"{one.name} has conflicting {what} {place}. Remove one of them, or list the other variables in data.variables."
    )


def find_padding(variables: Sequence[Series], label: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the times before and after the data at which every variable is all NaN.

    Archives such as ARCO-ERA5 have decades of them, so the ends are found by bisection.
    """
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
    """Refuse values among the times taken for padding: bisection can mistake a hole for the end of the data."""
    for time in padding:
        if not _is_empty(variables, time):
            raise ShardwiseError(
                f"{label} has values at {format_time(time)}, which times with only missing values (NaN) part from the "
                "rest. Fill those times in, or drop them with xarray's dropna."
            )


def _is_empty(variables: Sequence[Series], time: np.datetime64) -> bool:
    return all(np.isnan(series.at(time)).all() for series in variables if series.has(time))
