"""Recognise a file's variables and their dimensions, under the names that ERA5's many distributions give them."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypedDict

import numpy as np
import xarray as xr

from shardwise.data.era5 import handles, names, units
from shardwise.data.era5.pieces import Grid, Piece, TimeAxis
from shardwise.data.era5.record import Kind
from shardwise.data.era5.sources import Source
from shardwise.data.listing import report_unused
from shardwise.errors import ShardwiseError
from shardwise.utils.fingerprint import remembered

LATITUDES = ("latitude", "lat")
LONGITUDES = ("longitude", "lon")
TIMES = ("valid_time", "datetime", "time")  # beside one of the first two, `time` is a forecast's start or lead
LEVELS = ("level", "pressure_level", "isobaricInhPa", "plev")
MEMBERS = ("number", "member", "realization", "ensemble_member")
MAX_HPA = 1100
GENERATED = "shardwise_generated"  # the attribute of a simulated file that says how it was made
_FIELD_KEYS = ("cfVarName", "paramId", "typeOfLevel", "level", "number", "validityDate", "validityTime")


class Layout:
    """The grid, time, level and ensemble axes of one xarray dataset."""

    def __init__(self, source: Source, index: int, dataset: xr.Dataset, lat: xr.Variable, lon: xr.Variable) -> None:
        self.source, self.index, self.dataset = source, index, dataset
        if lat.ndim != 1 or lon.ndim != 1 or lat.dims == lon.dims:
            raise ShardwiseError(
                f"{source.label} is not on a global latitude-longitude grid: it is regional, reduced Gaussian or "
                "projected. Download the whole area on a regular grid, or regrid it."
            )
        self.grid = Grid.of(self._degrees(lat, "latitudes"), self._degrees(lon, "longitudes"))
        self.grid_dims = (lat.dims[0], lon.dims[0])
        self.level = _first(dataset, LEVELS)
        self.member = _first(dataset, MEMBERS)
        self.time = self._time_axis()
        self.messages = _grib_inventory(source) if source.format == "grib" else None

    def variables(self) -> Iterator[tuple[str, Hashable]]:
        """Yield the long name and the stored name of each variable on the grid."""
        for stored_name, variable in self.dataset.data_vars.items():
            name = names.long_name(str(stored_name))
            if set(self.grid_dims) <= set(variable.dims) and not name.startswith(names.CLOCK_PREFIXES):
                at_surface = name == "geopotential" and not self._has_levels(name, variable.variable)
                yield "geopotential_at_surface" if at_surface else name, stored_name

    def off_grid(self) -> list[str]:
        """Name the variables that are not on the grid, except scalars and those that describe an axis."""
        stored = self.dataset.variables
        of_axes = {*TIMES, *LEVELS, *MEMBERS, *LATITUDES, *LONGITUDES, "expver"}
        of_axes |= {str(variable.attrs.get("bounds")) for variable in stored.values()}
        return [
            f"{name} in {self.source.label}"
            for name in map(str, self.dataset.data_vars)
            if stored[name].ndim and not set(self.grid_dims) <= set(stored[name].dims)
            if name not in of_axes and not name.startswith(names.CLOCK_PREFIXES)
        ]

    def piece(self, name: str, stored_name: Hashable, member: int | None) -> Piece:
        """Check a variable's dimensions, and return the `Piece` that reads it."""
        variable = self.dataset.variables[stored_name]
        if self.messages and (place := self.messages["conflicts"].get(str(stored_name))):
            raise ShardwiseError(
                f"{name} has conflicting values within {self.source.label}: {place}. Keep one of them, "
                "with grib_copy for example, or list the other variables in data.variables."
            )
        time = self.time if self.time and self.time.dim in (None, *variable.dims) else None
        levels = self._levels(name) if self._has_levels(name, variable) else {}
        level_dim = _dim(self.level) if levels else None
        fixed, number = self._pick_member(variable, member)
        for dim, size in variable.sizes.items():
            if dim in (*self.grid_dims, time and time.dim, level_dim, "expver", *fixed):
                continue
            if dim in TIMES and time is None:
                raise ShardwiseError(
                    f"The {dim} of {self.source.label} holds no dates of the standard calendar. "
                    "Give it units such as 'hours since 1900-01-01', or add a `datetime` coordinate."
                )
            if size != 1:
                raise ShardwiseError(
                    f"{name} in {self.source.label} has a dimension {dim} of size {size}, which is not time, pressure "
                    "or the grid. Select one entry of it, or list the other variables in data.variables."
                )
            fixed[dim] = 0
        if levels and time is None:
            raise ShardwiseError(
                f"{name} in {self.source.label} has pressure levels but no time. "
                "Add a time coordinate, or list the other variables in data.variables."
            )
        kind: Kind = "atmospheric" if levels else "static" if time is None or name in names.STATIC else "surface"
        versions = np.argsort(self.dataset["expver"].values).tolist() if "expver" in variable.dims else []
        return Piece(
            name=name,
            kind=kind,
            attributes=names.describe(name, variable.attrs),
            source=self.source,
            dataset=self.index,
            stored_name=stored_name,
            grid=self.grid,
            grid_dims=self.grid_dims,
            time=time,
            level_dim=level_dim,
            levels=levels,
            versions=versions,
            member=number,
            fixed=fixed,
            # cfgrib's preferred chunks are whole variables, though it decodes field by field.
            chunks={} if self.source.format == "grib" or kind == "static" else _chunks(variable),
            states_units=bool(names.stated_units(variable.attrs)),
            resolution=abs(float(variable.encoding.get("scale_factor", 0))),
            periods=self._periods(name, stored_name),
        )

    def _degrees(self, axis: xr.Variable, what: str) -> np.ndarray:
        stated = names.stated_units(axis.attrs) or "degrees"
        if (conversion := units.conversion(stated, "degrees")) is None:
            raise ShardwiseError(f"The {what} of {self.source.label} are in {stated!r}. Give them in degrees.")
        return axis.values if conversion[0] == 1 else (axis.values.astype(np.float64) * conversion[0]).round(5)

    def _periods(self, name: str, stored_name: Hashable) -> list[float]:
        """Return the hours that an accumulation's values cover, from GRIB's step ranges or CF's time bounds."""
        if self.messages:
            return self.messages["periods"].get(str(stored_name), [])
        stored = self.dataset.variables
        summed = name == names.HOURLY_PRECIPITATION or "time: sum" in str(stored[stored_name].attrs.get("cell_methods"))
        time = _first(self.dataset, TIMES)
        bounds = stored.get(time.attrs.get("bounds", "")) if summed and time is not None else None
        if bounds is None or bounds.dtype.kind != "M":
            return []
        hours = np.unique((np.ptp(bounds.values, axis=-1) / np.timedelta64(1, "h")).round(3))
        return hours[hours > 0].tolist()  # bounds without a length describe the instantaneous variables

    def _time_axis(self) -> TimeAxis | None:
        for name in TIMES:
            stored = self.dataset.variables.get(name)
            if stored is None or stored.dtype.kind != "M":
                continue
            long_dims = [dim for dim, size in stored.sizes.items() if size != 1]
            if len(long_dims) > 1:
                raise ShardwiseError(
                    f"The {name} of {self.source.label} varies along {' and '.join(map(str, long_dims))}, "
                    "as in a set of forecasts or examples. Select one of them."
                )
            # Times stored as fractions of a day may fall just short of the hour.
            stamps = (stored.values.ravel() + np.timedelta64(500, "ms")).astype("datetime64[s]")
            if not stamps.size or np.isnat(stamps).any():
                raise ShardwiseError(f"The {name} of {self.source.label} is empty or has missing values.")
            times, positions, counts = np.unique(stamps, return_index=True, return_counts=True)
            if counts.max() > 1:
                raise ShardwiseError(
                    f"{self.source.label} has duplicate times, such as {times[counts.argmax()]}. "
                    "Remove them, with xarray's drop_duplicates for example."
                )
            return TimeAxis(long_dims[0] if long_dims else _dim(stored), times, positions)
        return None

    def _has_levels(self, name: str, variable: xr.Variable) -> bool:
        if self.level is None:
            return False
        if self.level.ndim:
            return _dim(self.level) in variable.dims
        # xarray attaches a scalar level to every variable of a file.
        timeless = self.time is None or self.time.dim not in (None, *variable.dims)
        return not (timeless or name in names.SURFACE or name in names.STATIC)

    def _levels(self, name: str) -> dict[int, int]:
        assert self.level is not None
        stored = self.level.values.ravel()
        stated = names.stated_units(self.level.attrs) or ("Pa" if stored.max() > MAX_HPA else "hPa")
        conversion = units.conversion(stated, "hPa")
        pressures = stored * (conversion[0] if conversion else 1)
        levels = {round(pressures[position]): int(position) for position in pressures.argsort()}
        of_model = any(word in str(self.level.attrs.get("long_name")).lower() for word in ("model", "hybrid"))
        whole = len(levels) == len(pressures) and np.allclose(list(levels), np.sort(pressures))
        if of_model or not conversion or not whole or not 0 < min(levels) <= max(levels) <= MAX_HPA:
            raise ShardwiseError(
                f"The levels of {name} in {self.source.label} are not distinct pressures in whole hPa: they run from "
                f"{stored.min():g} to {stored.max():g} {stated}. "
                "Download it on pressure levels, or list the other variables in data.variables."
            )
        return levels

    def _pick_member(self, variable: xr.Variable, member: int | None) -> tuple[dict[Hashable, int], int | None]:
        """Return the position to read along the ensemble's dimension, and that member's number."""
        dim = next((dim for dim in MEMBERS if dim in variable.dims), None)
        if dim is None:
            return {}, int(self.member.values) if self.member is not None and not self.member.ndim else None
        numbers = self.dataset[dim].values.tolist()
        if len(numbers) == 1:
            return {dim: 0}, numbers[0]
        if member not in numbers:
            raise ensemble_error(self.source.label, numbers, member)
        return {dim: numbers.index(member)}, member


def ensemble_error(label: str, numbers: Iterable[int], member: int | None) -> ShardwiseError:
    """Return the error for an ensemble of which no member, or an absent one, was chosen."""
    unmet = "" if member is None else f", not {member}"
    listed = ", ".join(map(str, sorted(numbers)))
    return ShardwiseError(f"{label} holds the ensemble members {listed}{unmet}. Choose one with data.member.")


def scan(
    source: Source, wanted: Callable[[str], bool], member: int | None, unused: list[str]
) -> tuple[list[Piece], set[str], str | None]:
    """Return a source's wanted pieces, the names of all its variables, and its generator's settings, if any.

    Variables that are not on the grid are added to `unused`.
    """
    pieces, found, generator = [], set(), None
    with handles.reading(source) as datasets:
        for index, dataset in enumerate(datasets):
            lat, lon = _first(dataset, LATITUDES), _first(dataset, LONGITUDES)
            if lat is None or lon is None:
                report_unused([source.label], "no latitude and longitude")
                continue
            layout = Layout(source, index, dataset, lat, lon)
            unused += [name for name in layout.off_grid() if wanted(name)]
            generator = dataset.attrs.get(GENERATED)
            for name, stored_name in layout.variables():
                found.add(name)
                if wanted(name):
                    pieces.append(layout.piece(name, stored_name, member))
    return pieces, found, generator


def _first(dataset: xr.Dataset, candidates: Iterable[str]) -> xr.Variable | None:
    return next((dataset.variables[name] for name in candidates if name in dataset.variables), None)


def _dim(coordinate: xr.Variable | None) -> Hashable | None:
    return coordinate.dims[-1] if coordinate is not None and coordinate.ndim else None


def _chunks(variable: xr.Variable) -> dict[Hashable, int]:
    return {dim: int(size) for dim, size in variable.encoding.get("preferred_chunks", {}).items()}


class GribInventory(TypedDict):
    """What a GRIB file's messages say and cfgrib drops, by cfgrib's name for each variable."""

    periods: dict[str, list[float]]
    """The hours that an accumulation's messages cover, each length once."""
    conflicts: dict[str, str]
    """Where two messages first give one field different values."""


def _grib_inventory(source: Source) -> GribInventory:
    return remembered(("grib-1", source), lambda: _read_messages(source.location))


def _read_messages(location: str) -> GribInventory:
    import eccodes

    periods: dict[Any, set[float]] = defaultdict(set)
    conflicts: dict[Any, str] = {}
    seen: dict[tuple[Any, ...], tuple[int, int, int]] = {}
    with open(location, "rb") as file, open(location, "rb") as again:  # noqa: PTH123
        count = 0
        while (message := eccodes.codes_grib_new_from_file(file)) is not None:
            count += 1
            try:
                key = tuple(
                    eccodes.codes_get(message, k) if eccodes.codes_is_defined(message, k) else 0 for k in _FIELD_KEYS
                )
                name, _, level_type, level, _, date, time = key
                offset = eccodes.codes_get(message, "offset", int)
                first, first_offset, length = seen.setdefault(
                    key, (count, offset, eccodes.codes_get_message_size(message))
                )
                if first_offset != offset and name not in conflicts:
                    again.seek(first_offset)
                    earlier = eccodes.codes_new_from_message(again.read(length))
                    ours, theirs = eccodes.codes_get_values(earlier), eccodes.codes_get_values(message)
                    eccodes.codes_release(earlier)
                    if ours.shape != theirs.shape or not np.allclose(ours, theirs, 1e-6, 1e-4 * np.ptp(ours)):
                        when = (
                            f"{date // 10000}-{date // 100 % 100:02}-{date % 100:02}T{time // 100:02}:{time % 100:02}"
                        )
                        conflicts[name] = f"messages {first} and {count}, both for {when} at {level_type} {level}"
                if eccodes.codes_get(message, "stepType") == "accum":
                    eccodes.codes_set(message, "stepUnits", "m")
                    start, end = (eccodes.codes_get(message, k, int) for k in ("startStep", "endStep"))
                    periods[name].add((end - start) / 60)
            finally:
                eccodes.codes_release(message)
    return {"periods": {name: sorted(hours) for name, hours in periods.items()}, "conflicts": conflicts}
