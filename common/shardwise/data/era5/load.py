"""Open a path as a `Record`, choosing its variables, levels and times."""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from shardwise.data.era5 import handles, names, units
from shardwise.data.era5.layout import ensemble_error, scan
from shardwise.data.era5.pieces import Grid, Piece
from shardwise.data.era5.precipitation import DAY, HOUR, Precipitation, by_period, refuse_running_totals, summed_name
from shardwise.data.era5.record import Record
from shardwise.data.era5.series import Series, Static, find_padding, join, require_empty, shared_times
from shardwise.data.era5.sources import as_url, find_sources
from shardwise.data.listing import report_unused
from shardwise.errors import ShardwiseError
from shardwise.utils.fingerprint import fingerprint
from shardwise.utils.times import format_time

logger = logging.getLogger(__name__)

VERSION = 2  # part of the cache key: raise it with any change to the values read
ACCUMULATIONS = (names.HOURLY_PRECIPITATION, names.RADIATION)
MAX_EMPTY_START = np.timedelta64(48, "h")
SHORTEST_MONTH = np.timedelta64(28, "D")

Variables = dict[str, Static | Series | Precipitation]


@dataclass
class Selection:
    """The variables that were asked for, each as its pieces in the files, all on one grid."""

    label: str
    pieces: dict[str, list[Piece]]
    grid: Grid
    step_hours: int
    explicit: bool
    """Whether the variables were asked for by name."""
    generator: str | None


def open_record(
    path: str | Path,
    *,
    step_hours: int = 6,
    variables: Sequence[str] | None = None,
    levels: Sequence[int] | None = None,
    member: int | None = None,
    model_units: Mapping[str, str] | None = None,
) -> Record:
    """Open NetCDF, a zip of it, GRIB, a Zarr store or its URL, or a folder of these, reading only a few fields.

    `model_units` has the units of each variable that a trained model needs; those are converted.
    """
    try:
        selection = select(path, step_hours, variables, member)
        selection.grid.require_global(selection.label)
        return assemble(selection, levels, model_units)
    finally:
        handles.close_all()


def select(
    path: str | Path, step_hours: int = 6, variables: Sequence[str] | None = None, member: int | None = None
) -> Selection:
    """Scan the files under `path`, and return the pieces of the variables asked for, or else of all."""
    if step_hours < 1:
        raise ShardwiseError(f"data.step_hours must be at least 1, not {step_hours}.")
    label = as_url(path) or str(path)

    def public(name: str) -> str:
        return summed_name(step_hours) if name == names.HOURLY_PRECIPITATION else name

    asked = None if variables is None else {public(names.long_name(name)) for name in variables}
    pieces: dict[str, list[Piece]] = defaultdict(list)
    available, generators = set(), set()
    off_grid: list[str] = []
    for source in find_sources(path):
        scanned, found, generator = scan(source, lambda name: asked is None or public(name) in asked, member, off_grid)
        for piece in scanned:
            pieces[piece.name].append(piece)
        available |= set(map(public, found))
        generators.add(generator)
    if not available:
        raise ShardwiseError(f"{label} has no variable on a grid of `latitude` and `longitude` (or `lat` and `lon`).")
    if asked is not None and (not asked or asked - available):
        raise ShardwiseError(
            f"data.variables asks for {', '.join(sorted(asked - available)) or 'nothing'}, "
            f"but {label} has only {', '.join(sorted(available))}."
        )
    for name in list(pieces):
        named = by_period(pieces.pop(name), step_hours)
        pieces[named[0].name] += named
    report_unused(off_grid, "not on the grid of latitudes and longitudes")
    if summed_name(step_hours) in pieces:
        hourly = pieces.pop(names.HOURLY_PRECIPITATION, [])
        report_unused({f"tp in {piece.source.label}" for piece in hourly}, f"the data have {summed_name(step_hours)}")
    chosen = {name: _one_member(pieces[name], member, label) for name in sorted(pieces)}
    grid = _one_grid([piece for group in chosen.values() for piece in group])
    return Selection(
        label, chosen, grid, step_hours, asked is not None, generators.pop() if len(generators) == 1 else None
    )


def assemble(
    selection: Selection, levels: Sequence[int] | None = None, model_units: Mapping[str, str] | None = None
) -> Record:
    """Join a selection's pieces into a `Record` of the times that all its variables have."""
    step = selection.step_hours * HOUR
    variables: Variables = {}
    without_units = set()
    changing = sum(pieces[0].kind != "static" for pieces in selection.pieces.values())
    for name, pieces in selection.pieces.items():
        pieces = [replace(piece, cache_sharers=max(1, changing)) for piece in pieces]
        if levels is not None and pieces[0].kind == "atmospheric":
            pieces = _on_levels(pieces, levels)
        hourly = name == names.HOURLY_PRECIPITATION
        public = summed_name(selection.step_hours) if hourly else name
        variable = join(pieces, HOUR if hourly else step, (model_units or {}).get(public, units.UNKNOWN))
        if hourly and isinstance(variable, Series):
            variables[public] = Precipitation(variable, selection.step_hours)
        else:
            variables[public] = variable
        if not any(piece.states_units for piece in pieces):
            without_units.add(public)
    checks = _leave_out_padding(variables, selection)
    if not selection.explicit:
        variables = _without_masked(variables, model_units)
    pressures = _one_level_set(variables)
    times = _times(variables, selection)
    _report_unused_files(selection, times)
    for rain in _series(variables):
        if rain.name.startswith(names.HOURLY_PRECIPITATION):
            refuse_running_totals(rain, [times[0] - step, times[-1] - DAY])
        if rain.name == names.HOURLY_PRECIPITATION:  # a folder may mix ERA5's files with ERA5-Land's
            checks.append(partial(refuse_running_totals, rain, list(rain.timelines[0].starts[1:])))
    checks += [timeline.check_sizes for series in _series(variables) for timeline in series.timelines]

    grid = selection.grid
    sources = sorted({piece.source for pieces in selection.pieces.values() for piece in pieces})
    members = [piece.member for pieces in selection.pieces.values() for piece in pieces]
    in_units = {name: variable.attributes["units"] for name, variable in variables.items()}
    key = repr((VERSION, sources, members, in_units, pressures, selection.step_hours))
    on_levels = f", {len(pressures)} pressure level{'s' * (len(pressures) > 1)}" if pressures else ""
    description = (
        f"{'a generated atmosphere (simulated, not real weather)' if selection.generator else selection.label}: "
        f"{len(times)} times {selection.step_hours} h apart from {times[0].astype('datetime64[m]')} to "
        f"{times[-1].astype('datetime64[m]')}, grid {len(grid.lat)} x {len(grid.lon)}, "
        f"{len(variables)} variable{'s' * (len(variables) > 1)}{on_levels}"
    )
    if gaps := int(np.count_nonzero(np.diff(times) != step)):
        description += f", {gaps} gap{'s' * (gaps > 1)} in time"
    return Record(
        lat=grid.lat,
        lon=grid.lon,
        levels=pressures,
        times=times,
        variables=variables,
        description=description,
        sources=sources,
        selection_key=fingerprint([key, times.tobytes()]),
        member=next((member for member in members if member is not None), None),
        without_units=without_units,
        checks=checks,
        generator=selection.generator,
    )


def _report_unused_files(selection: Selection, times: np.ndarray) -> None:
    unused: set[str] = set()
    used: set[str] = set()
    for name, pieces in selection.pieces.items():
        for piece in pieces:
            # Hourly precipitation is used at the times in between too.
            axis = None if piece.kind == "static" or name == names.HOURLY_PRECIPITATION else piece.time
            has_one = (
                axis is None or (times[times.searchsorted(axis.times).clip(max=len(times) - 1)] == axis.times).any()
            )
            (used if has_one else unused).add(piece.source.label)
    report_unused(unused - used, "no time that lies on a step and that the other variables have")


def _series(variables: Variables) -> list[Series]:
    stored = (variable.hourly if isinstance(variable, Precipitation) else variable for variable in variables.values())
    return [variable for variable in stored if isinstance(variable, Series)]


def _leave_out_padding(variables: Variables, selection: Selection) -> list[Callable[[], None]]:
    """Drop the all-NaN times at both ends, and return a later check that no data lay among them."""
    if not (changing := _series(variables)):
        return []
    before, after = find_padding(changing, selection.label)
    padding = np.concatenate([before, after])
    if not len(padding):
        return []
    ends = [
        f"the {len(end):,} time(s) from {format_time(end[0])} to {format_time(end[-1])}"
        for end in (before, after)
        if len(end)
    ]
    report_unused(ends, "padding, with only missing values (NaN)")
    whole = [copy(series) for series in changing]
    for series in changing:
        if len(kept := np.setdiff1d(series.times, padding, assume_unique=True)):
            series.times = kept
    hours = np.timedelta64(selection.step_hours, "h")
    on_steps = padding[(padding - changing[0].times[0]) % hours == np.timedelta64(0, "s")]
    return [partial(require_empty, whole, on_steps, selection.label)]


def _one_member(pieces: list[Piece], member: int | None, label: str) -> list[Piece]:
    """Keep the pieces of one ensemble member, when the members come as a file each."""
    numbers = {piece.member for piece in pieces if piece.member is not None}
    if pieces[0].kind == "static" or not numbers or (member is None and len(numbers) == 1):
        return pieces
    if member not in numbers:
        raise ensemble_error(label, numbers, member)
    return [piece for piece in pieces if piece.member in (member, None)]


def _one_grid(pieces: list[Piece]) -> Grid:
    first = pieces[0]
    for piece in pieces:
        if not piece.grid.matches(first.grid):
            raise ShardwiseError(
                f"The grids differ: {first.name} in {first.source.label} has {first.grid}, but {piece.name} in "
                f"{piece.source.label} has {piece.grid}. Regrid or remove one, or choose with data.variables."
            )
    return first.grid


def _on_levels(pieces: list[Piece], levels: Sequence[int]) -> list[Piece]:
    available = {level for piece in pieces for level in piece.levels}
    if not levels or set(levels) - available:
        raise ShardwiseError(
            f"data.levels asks for {list(levels)}, but {pieces[0].name} has only the levels {sorted(available)}."
        )
    kept = [replace(piece, levels={p: at for p, at in piece.levels.items() if p in levels}) for piece in pieces]
    return [piece for piece in kept if piece.levels or piece.kind != "atmospheric"]


def _one_level_set(variables: Variables) -> list[int]:
    sets = {tuple(v.levels): name for name, v in variables.items() if isinstance(v, Series) and v.levels}
    if len(sets) > 1:
        listed = "; ".join(f"{name} has {list(levels)}" for levels, name in sets.items())
        raise ShardwiseError(
            f"The variables have different levels: {listed}. Choose shared ones with data.levels, or data.variables."
        )
    return list(next(iter(sets), ()))


def _stored_times(name: str, series: Series) -> np.ndarray:
    """Return a variable's times, without the empty ones that precede an accumulation's first full window."""
    times = series.times
    if name.startswith(ACCUMULATIONS):
        for index, time in enumerate(times[times <= times[0] + MAX_EMPTY_START]):
            if not np.isnan(series.at(time)).all():
                return times[index:]
    return times


def _without_masked(variables: Variables, model_units: Mapping[str, str] | None) -> Variables:
    """Drop variables with NaN at the first and last time, as sea-surface temperature has over land.

    Any other NaN is a fault, which the pass over all the values refuses.
    """
    kept: Variables = {}
    for name, variable in variables.items():
        stored = variable.hourly if isinstance(variable, Precipitation) else variable
        first = (
            stored.at(_stored_times(name, stored)[0])
            if isinstance(stored, Series)
            else stored.piece.read(stored.position)
        )
        unneeded = model_units is not None and name not in model_units
        if np.isnan(first).any() and (
            unneeded or isinstance(stored, Static) or np.isnan(stored.at(stored.times[-1])).any()
        ):
            logger.warning("Leaving out %s: %.3g%% of its first field is NaN", name, 100 * np.isnan(first).mean())
        else:
            kept[name] = variable
    if not kept:
        raise ShardwiseError(f"Every variable has missing values (NaN): {', '.join(variables)}. Fill them in.")
    return kept


def _times(variables: Variables, selection: Selection) -> np.ndarray:
    """Return the times, whole steps apart, that every variable has."""
    step = selection.step_hours * HOUR
    axes = {name: _stored_times(name, v) for name, v in variables.items() if isinstance(v, Series)}
    summed = {name: v for name, v in variables.items() if isinstance(v, Precipitation)}
    hours = {name: _stored_times(name, v.hourly) for name, v in summed.items()}
    if not axes and not summed:
        raise ShardwiseError(f"Nothing in {selection.label} changes with time: it has only {', '.join(variables)}.")
    for name, axis in axes.items():
        _check_spacing(name, axis, step)
    shared = shared_times((axes or hours).values())
    # Steps count from midnight UTC, unless the data never fall on those.
    phases = (shared - np.datetime64(0, "s")) % step
    times = shared[phases == (phases[:1] if phases.all() else np.timedelta64(0, "s"))]
    for name, precipitation in summed.items():
        times = precipitation.complete(times, hours[name])
    if not len(times):
        spans = "; ".join(f"{name} from {axis[0]} to {axis[-1]}" for name, axis in (axes | hours).items())
        raise ShardwiseError(f"The variables have no time in common: {spans}. Choose among them with data.variables.")
    for name, axis in axes.items():
        if lost := np.count_nonzero((axis - times[0]) % step == np.timedelta64(0, "s")) - len(times):
            logger.info("Using %d times; %s has %d more, which other variables lack", len(times), name, lost)
            break
    return times


def _check_spacing(name: str, times: np.ndarray, step: np.timedelta64) -> None:
    if len(times) < 2:
        return
    spacing = np.diff(times).min()
    if step % spacing and not np.isin(times + step, times).any():
        if spacing >= SHORTEST_MONTH:
            raise ShardwiseError(
                f"The times of {name} are a month or more apart, as in monthly means. Download hourly data."
            )
        raise ShardwiseError(
            f"{name} is given every {spacing / HOUR:g} hours, which makes no steps of {step / HOUR:g}. "
            f"Set data.step_hours to {spacing / HOUR:g} or a multiple, or download the times in between."
        )
