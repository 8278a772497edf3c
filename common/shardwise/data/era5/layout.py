"""Recognising the dimensions of a file's variables, under the names that ERA5's many deliveries give them."""

import logging
from collections.abc import Callable, Hashable, Iterable, Iterator

import numpy as np
import xarray as xr

from shardwise.data.era5 import handles, names
from shardwise.data.era5.grid import Grid
from shardwise.data.era5.pieces import Piece, TimeAxis
from shardwise.data.era5.record import Kind
from shardwise.data.era5.sources import Source
from shardwise.errors import ShardwiseError

logger = logging.getLogger(__name__)

LATITUDES = ("latitude", "lat")
LONGITUDES = ("longitude", "lon")
TIMES = ("valid_time", "datetime", "time")  # beside one of the first two, `time` is a forecast's start or lead
LEVELS = ("level", "pressure_level", "isobaricInhPa", "plev")
MEMBERS = ("number", "member", "realization", "ensemble_member")
GENERATED = "shardwise_generated"  # the attribute of a simulated file that says how it was made


class Layout:
    """The axes of one dataset."""

    def __init__(self, source: Source, index: int, dataset: xr.Dataset, lat: xr.Variable, lon: xr.Variable) -> None:
        self.source, self.index, self.dataset = source, index, dataset
        if lat.ndim != 1 or lon.ndim != 1 or lat.dims == lon.dims:
            raise ShardwiseError(
                f"{source.label} is not on a global latitude-longitude grid: it is regional, reduced Gaussian or "
                "projected. Download the whole area on a regular grid, or regrid it."
            )
        self.grid = Grid.of(lat.values, lon.values)
        self.grid_dims = (lat.dims[0], lon.dims[0])
        self.level = _first(dataset, LEVELS)
        self.member = _first(dataset, MEMBERS)
        self.time = self._time_axis()

    def variables(self) -> Iterator[tuple[str, Hashable]]:
        """The long and the stored name of each field on the grid."""
        for stored_name, variable in self.dataset.data_vars.items():
            name = names.long_name(str(stored_name))
            if set(self.grid_dims) <= set(variable.dims) and not name.startswith(names.CLOCK_PREFIXES):
                at_surface = name == "geopotential" and not self._has_levels(name, variable.variable)
                yield "geopotential_at_surface" if at_surface else name, stored_name

    def piece(self, name: str, stored_name: Hashable, member: int | None) -> Piece:
        variable = self.dataset.variables[stored_name]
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
        )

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
        pressures = self.level.values.ravel() / (100 if self.level.attrs.get("units") == "Pa" else 1)
        levels = {round(pressures[position]): int(position) for position in pressures.argsort()}
        of_model = any(word in str(self.level.attrs.get("long_name")).lower() for word in ("model", "hybrid"))
        if of_model or len(levels) != len(pressures) or not np.allclose(list(levels), np.sort(pressures)):
            raise ShardwiseError(
                f"The levels of {name} in {self.source.label} are not distinct pressures in whole hPa. "
                "Download it on pressure levels, or list the other variables in data.variables."
            )
        return levels

    def _pick_member(self, variable: xr.Variable, member: int | None) -> tuple[dict[Hashable, int], int | None]:
        """The position to read along the ensemble's dimension, and that member's number."""
        dim = next((dim for dim in MEMBERS if dim in variable.dims), None)
        if dim is None:
            return {}, int(self.member.values) if self.member is not None and not self.member.ndim else None
        numbers = self.dataset[dim].values.tolist()
        if len(numbers) == 1:
            return {dim: 0}, numbers[0]
        if member not in numbers:
            raise members_error(self.source.label, numbers, member)
        return {dim: numbers.index(member)}, member


def members_error(label: str, numbers: Iterable[int], member: int | None) -> ShardwiseError:
    unmet = "" if member is None else f", not {member}"
    listed = ", ".join(map(str, sorted(numbers)))
    return ShardwiseError(f"{label} holds the ensemble members {listed}{unmet}. Choose one with data.member.")


def scan(source: Source, wanted: Callable[[str], bool], member: int | None) -> tuple[list[Piece], set[str], str | None]:
    """The wanted pieces of a source, the names of all its variables, and its recipe if it was generated."""
    pieces, found, recipe = [], set(), None
    with handles.reading(source) as datasets:
        for index, dataset in enumerate(datasets):
            lat, lon = _first(dataset, LATITUDES), _first(dataset, LONGITUDES)
            if lat is None or lon is None:
                logger.warning("Passing over %s, which has no latitude and longitude", source.label)
                continue
            layout = Layout(source, index, dataset, lat, lon)
            recipe = dataset.attrs.get(GENERATED)
            for name, stored_name in layout.variables():
                found.add(name)
                if wanted(name):
                    pieces.append(layout.piece(name, stored_name, member))
    return pieces, found, recipe


def _first(dataset: xr.Dataset, candidates: Iterable[str]) -> xr.Variable | None:
    return next((dataset.variables[name] for name in candidates if name in dataset.variables), None)


def _dim(coordinate: xr.Variable | None) -> Hashable | None:
    return coordinate.dims[-1] if coordinate is not None and coordinate.ndim else None


def _chunks(variable: xr.Variable) -> dict[Hashable, int]:
    return {dim: int(size) for dim, size in variable.encoding.get("preferred_chunks", {}).items()}
