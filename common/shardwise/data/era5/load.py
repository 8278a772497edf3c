"""From a path to a Record: choosing variables, levels and times."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import xxhash

from shardwise.data.era5 import handles, names
from shardwise.data.era5.grid import Grid
from shardwise.data.era5.layout import members_error, scan
from shardwise.data.era5.pieces import Piece
from shardwise.data.era5.precipitation import HOUR, Precipitation, summed_name
from shardwise.data.era5.record import Record
from shardwise.data.era5.series import Series, Static, join, shared_times
from shardwise.data.era5.sources import as_url, find_sources
from shardwise.errors import ShardwiseError

logger = logging.getLogger(__name__)

VERSION = 1  # part of the cache key: raise it with any change to the values read
ACCUMULATIONS = (names.HOURLY_PRECIPITATION, "toa_incident_solar_radiation")
MAX_EMPTY_START = np.timedelta64(48, "h")
SHORTEST_MONTH = np.timedelta64(28, "D")

Variables = dict[str, Static | Series | Precipitation]


@dataclass
class Selection:
    """The pieces that were asked for, on one grid."""

    label: str
    pieces: dict[str, list[Piece]]
    grid: Grid
    step_hours: int
    explicit: bool
    """Whether the variables were asked for by name."""
    recipe: str | None


def open_record(
    path: str | Path,
    *,
    step_hours: int = 6,
    variables: Sequence[str] | None = None,
    levels: Sequence[int] | None = None,
    member: int | None = None,
) -> Record:
    """Open NetCDF, a zip of it, GRIB, a Zarr store or its URL, or a folder of these, reading only a few fields."""
    try:
        selection = select(path, step_hours, variables, member)
        selection.grid.require_global(selection.label)
        return assemble(selection, levels)
    finally:
        handles.close_all()


def select(
    path: str | Path, step_hours: int = 6, variables: Sequence[str] | None = None, member: int | None = None
) -> Selection:
    if step_hours < 1:
        raise ShardwiseError(f"data.step_hours must be at least 1, not {step_hours}.")
    label = as_url(path) or str(path)

    def public(name: str) -> str:
        return summed_name(step_hours) if name == names.HOURLY_PRECIPITATION else name

    asked = None if variables is None else {public(names.long_name(name)) for name in variables}
    pieces: dict[str, list[Piece]] = defaultdict(list)
    available, recipes = set(), set()
    for source in find_sources(path):
        scanned, found, recipe = scan(source, lambda name: asked is None or public(name) in asked, member)
        for piece in scanned:
            pieces[piece.name].append(piece)
        available |= set(map(public, found))
        recipes.add(recipe)
    if not available:
        raise ShardwiseError(f"{label} has no variable on a grid of `latitude` and `longitude` (or `lat` and `lon`).")
    if asked is not None and (not asked or asked - available):
        raise ShardwiseError(
            f"data.variables asks for {', '.join(sorted(asked - available)) or 'nothing'}, "
            f"but {label} has only {', '.join(sorted(available))}."
        )
    if summed_name(step_hours) in pieces:
        pieces.pop(names.HOURLY_PRECIPITATION, None)
    chosen = {name: _one_member(pieces[name], member, label) for name in sorted(pieces)}
    grid = _one_grid([piece for group in chosen.values() for piece in group])
    return Selection(label, chosen, grid, step_hours, asked is not None, recipes.pop() if len(recipes) == 1 else None)


def assemble(selection: Selection, levels: Sequence[int] | None = None) -> Record:
    step = selection.step_hours * HOUR
    variables: Variables = {}
    changing = sum(pieces[0].kind != "static" for pieces in selection.pieces.values())
    for name, pieces in selection.pieces.items():
        pieces = [replace(piece, sharers=max(1, changing)) for piece in pieces]
        if levels is not None and pieces[0].kind == "atmospheric":
            pieces = _on_levels(pieces, levels)
        hourly = name == names.HOURLY_PRECIPITATION
        variable = join(pieces, HOUR if hourly else step)
        if hourly and isinstance(variable, Series):
            variables[summed_name(selection.step_hours)] = Precipitation(variable, selection.step_hours)
        else:
            variables[name] = variable
    if not selection.explicit:
        variables = _without_masked(variables)
    pressures = _one_level_set(variables)
    times = _times(variables, selection)

    grid = selection.grid
    sources = sorted({piece.source for pieces in selection.pieces.values() for piece in pieces})
    members = [piece.member for pieces in selection.pieces.values() for piece in pieces]
    key = repr((VERSION, sources, members, sorted(variables), pressures, selection.step_hours)).encode()
    on_levels = f", {len(pressures)} pressure level{'s' * (len(pressures) > 1)}" if pressures else ""
    description = (
        f"{'a generated atmosphere (simulated, not real weather)' if selection.recipe else selection.label}: "
        f"{len(times)} times {selection.step_hours} h apart from {times[0].astype('datetime64[m]')} to "
        f"{times[-1].astype('datetime64[m]')}, grid {len(grid.lat)} x {len(grid.lon)}, "
        f"{len(variables)} variable{'s' * (len(variables) > 1)}{on_levels}"
    )
    if gaps := int(np.count_nonzero(np.diff(times) != step)):
        description += f", {gaps} gap{'s' * (gaps > 1)} in time"
    cache_key = xxhash.xxh3_64_hexdigest(key + times.tobytes())
    return Record(grid.lat, grid.lon, pressures, times, variables, description, cache_key, selection.recipe)


def _one_member(pieces: list[Piece], member: int | None, label: str) -> list[Piece]:
    """An ensemble may come as a file for each member."""
    numbers = {piece.member for piece in pieces if piece.member is not None}
    if pieces[0].kind == "static" or not numbers or (member is None and len(numbers) == 1):
        return pieces
    if member not in numbers:
        raise members_error(label, numbers, member)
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
    """An archive pads an accumulation with empty fields until its first window is full; those times do not count."""
    times = series.times()
    if name.startswith(ACCUMULATIONS):
        for index, time in enumerate(times[times <= times[0] + MAX_EMPTY_START]):
            if not np.isnan(series.at(time)).all():
                return times[index:]
    return times


def _without_masked(variables: Variables) -> Variables:
    kept: Variables = {}
    for name, variable in variables.items():
        stored = variable.hourly if isinstance(variable, Precipitation) else variable
        first = stored.at(_stored_times(name, stored)[0]) if isinstance(stored, Series) else stored.piece.read(0)
        if np.isnan(first).any():
            logger.warning("Leaving out %s: %.3g%% of its first field is NaN", name, 100 * np.isnan(first).mean())
        else:
            kept[name] = variable
    if not kept:
        raise ShardwiseError(f"Every variable has missing values (NaN): {', '.join(variables)}. Fill them in.")
    return kept


def _times(variables: Variables, selection: Selection) -> np.ndarray:
    """The times, whole steps apart, that every variable has."""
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
