"""A variable joined from its pieces in several files."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shardwise.data.era5.pieces import Piece, TimeAxis
from shardwise.data.era5.record import Kind
from shardwise.errors import ShardwiseError

PACKING_ERROR = 1e-3  # of a field's range: two copies of it that were packed differently stay closer than this


class Static:
    kind: Kind = "static"

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self.piece = first = pieces[0]
        self.attributes = first.attributes
        field = first.read(0)
        if first.time and not _agree(field, first.read(len(first.time.times) - 1)):
            raise ShardwiseError(
                f"{first.stored_name} in {first.source.label} has no level, so it is read as the static {first.name}, "
                "but it changes with time. If it lies on a pressure level, add a `level` coordinate; "
                "or list the other variables in data.variables."
            )
        for other in pieces[1:]:
            if not _agree(field, other.read(0)):
                raise _conflict(first, other, "values")

    def at(self, time: np.datetime64) -> np.ndarray:
        return self.piece.read(0).copy()


class Span(NamedTuple):
    piece: Piece
    axis: TimeAxis


class Timeline:
    """Pieces with the same levels, one after another in time."""

    def __init__(self, pieces: Iterable[Piece], step: np.timedelta64) -> None:
        spans = [Span(replace(piece, stride=_stride(piece.time, step)), piece.time) for piece in pieces if piece.time]
        self.spans = sorted(spans, key=lambda span: span.axis.times[0])
        self.starts = np.array([span.axis.times[0] for span in self.spans])
        self.ends = np.array([span.axis.times[-1] for span in self.spans])
        for index, span in enumerate(self.spans):
            for earlier in np.flatnonzero(self.ends[:index] >= self.starts[index]):
                _check_overlap(self.spans[earlier], span)

    def times(self) -> np.ndarray:
        if len(self.spans) == 1:
            return self.spans[0].axis.times
        return np.unique(np.concatenate([span.axis.times for span in self.spans]))

    def at(self, time: np.datetime64) -> np.ndarray:
        for index in np.flatnonzero((self.starts <= time) & (time <= self.ends)):
            piece, axis = self.spans[index]
            if (position := axis.find(time)) is not None:
                return piece.read(position)
        raise KeyError(time)


class Series:
    """A variable that changes with time. Its files may divide the times, the levels or both."""

    def __init__(self, pieces: Sequence[Piece], step: np.timedelta64) -> None:
        first = pieces[0]
        self.kind, self.attributes = first.kind, first.attributes
        by_levels = defaultdict(list)
        owners: dict[int, Piece] = {}
        for piece in pieces:
            if _plain_units(piece) != _plain_units(first):
                raise _conflict(first, piece, f"units ({first.attributes['units']}; {piece.attributes['units']})")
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
        if len(self.timelines) > 1 and not len(self.times()):
            raise ShardwiseError(
                f"The files have {first.name} on the levels {' and '.join(str(list(key)) for key in by_levels)}, "
                "but never at the same time. Choose among them with data.levels."
            )

    def times(self) -> np.ndarray:
        return shared_times(timeline.times() for timeline in self.timelines)

    def at(self, time: np.datetime64) -> np.ndarray:
        field = np.concatenate([timeline.at(time) for timeline in self.timelines])
        return field if self.order is None else field[self.order]


def shared_times(axes: Iterable[np.ndarray]) -> np.ndarray:
    return reduce(lambda a, b: a if np.array_equal(a, b) else np.intersect1d(a, b, assume_unique=True), axes)


def join(pieces: Sequence[Piece], step: np.timedelta64) -> Static | Series:
    for one, other in pairwise(pieces):
        if one.kind != other.kind:
            raise _conflict(one, other, f"dimensions ({one.kind}; {other.kind})")
    return Static(pieces) if pieces[0].kind == "static" else Series(pieces, step)


def _stride(axis: TimeAxis, step: np.timedelta64) -> int:
    return max(1, int(step // (axis.times[1] - axis.times[0]))) if len(axis.times) > 1 else 1


def _check_overlap(one: Span, other: Span) -> None:
    """Downloads may overlap, if they agree at the first and the last time that they share."""
    times, ours, theirs = np.intersect1d(one.axis.times, other.axis.times, assume_unique=True, return_indices=True)
    for index in (0, -1) if len(times) else ():
        ours_at, theirs_at = int(one.axis.positions[ours[index]]), int(other.axis.positions[theirs[index]])
        if not _agree(one.piece.read(ours_at), other.piece.read(theirs_at)):
            raise _conflict(one.piece, other.piece, f"values at the duplicate time {times[index]}")


def _agree(one: np.ndarray, other: np.ndarray) -> bool:
    present = one[np.isfinite(one)]
    tolerance = PACKING_ERROR * np.ptp(present) if present.size else 0
    return np.allclose(one, other, rtol=1e-6, atol=tolerance, equal_nan=True)


def _plain_units(piece: Piece) -> str:
    """The same for ECMWF's `m s**-1` and CF's `m s-1`, and for the spellings of a pure number."""
    units = re.sub(r"[*^ ]", "", piece.attributes["units"])
    return "1" if units in ("(0-1)", "~", "dimensionless") else units


def _conflict(one: Piece, other: Piece, what: str) -> ShardwiseError:
    return ShardwiseError(
        f"{one.name} has conflicting {what} in {one.source.label} and {other.source.label}. "
        "Remove one of them, or list the other variables in data.variables."
    )
