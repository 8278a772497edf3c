"""Read one variable of one file, on a grid of fixed orientation, through a cache of decoded blocks."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
from cachetools import LRUCache

from shardwise.data.era5 import handles
from shardwise.data.era5.record import Kind
from shardwise.data.era5.sources import Source
from shardwise.errors import ShardwiseError

TOLERANCE = 1e-3  # degrees; coordinates are often stored as float32
CACHE_BYTES = 384 << 20  # in each process
MAX_BLOCK_BYTES = 64 << 20
AHEAD_FIELDS, AHEAD_BYTES = 32, 1 << 20
IN_ORDER = 3  # times in a row that mark a pass in order; a training sample reads no more than this
UNWRITTEN = 1e30  # NetCDF and GRIB mark absent values with larger numbers than this, not always saying so
_blocks: LRUCache[Hashable, np.ndarray] = LRUCache(CACHE_BYTES, getsizeof=lambda block: block.nbytes + 512)


@dataclass(frozen=True, eq=False)
class Grid:
    """Ascending latitudes and longitudes in 0..360, with the file's row or column for each."""

    lat: np.ndarray
    lon: np.ndarray
    rows: np.ndarray
    columns: np.ndarray

    @classmethod
    def of(cls, lat: np.ndarray, lon: np.ndarray) -> "Grid":
        """Return the grid of a file's coordinates, which may be in any order and range."""
        lat, rows = np.unique(lat.astype(np.float64).round(8), return_index=True)
        lon = lon.astype(np.float64) % 360
        # A column that closes the circle repeats the first, and is dropped.
        lon, columns = np.unique(np.where(lon > 360 - TOLERANCE, 0, lon).round(8), return_index=True)
        distinct = np.diff(lon, prepend=-1) > TOLERANCE
        return cls(lat, lon[distinct], rows, columns[distinct])

    def matches(self, other: "Grid") -> bool:
        """Return whether two grids have the same points."""
        return all(
            ours.shape == theirs.shape and np.allclose(ours, theirs, rtol=0, atol=TOLERANCE)
            for ours, theirs in ((self.lat, other.lat), (self.lon, other.lon))
        )

    def require_global(self, label: str) -> None:
        """Refuse a regional grid. `label` names the data in the message."""
        if not self._is_global():
            raise ShardwiseError(
                f"{label} has a regional grid ({self}), but GraphCast's mesh covers the globe. "
                "Download the whole area, at a coarser resolution if need be."
            )

    def __str__(self) -> str:
        after_widest_gap = (self._lon_gaps().argmax() + 1) % len(self.lon) if not self._circles() else 0
        return (
            f"{len(self.lat)} x {len(self.lon)} points, latitudes {self.lat[0]:g} to {self.lat[-1]:g}, "
            f"longitudes {self.lon[after_widest_gap]:g} to {self.lon[after_widest_gap - 1]:g}"
        )

    def _lon_gaps(self) -> np.ndarray:
        return np.diff(self.lon, append=self.lon[0] + 360)

    def _circles(self) -> bool:
        gaps = np.sort(self._lon_gaps())
        return len(gaps) > 1 and bool(gaps[-1] < 1.5 * np.median(gaps[:-1]))

    def _is_global(self) -> bool:
        if len(self.lat) < 2 or not self._circles():
            return False
        gaps = np.diff(self.lat)
        to_poles = max(self.lat[0] + 90, 90 - self.lat[-1])  # cell centres and Gaussian grids stop short of them
        return bool(gaps.max() < 1.5 * np.median(gaps) and to_poles <= gaps.max() + TOLERANCE)


@dataclass(frozen=True, eq=False)
class TimeAxis:
    """A file's times, which its variables share."""

    dim: Hashable | None
    times: np.ndarray
    """Ascending."""
    positions: np.ndarray
    """Where the file has each of them."""

    def find(self, time: np.datetime64) -> int | None:
        """Return the position of `time` in the file, or None."""
        index = self.times.searchsorted(time)
        return int(self.positions[index]) if index < len(self.times) and self.times[index] == time else None


@dataclass(frozen=True, eq=False)
class Piece:
    """One variable of one file: where its values lie, and how to read them as float32 (levels, lat, lon)."""

    name: str
    kind: Kind
    attributes: dict[str, str]
    source: Source
    dataset: int
    stored_name: Hashable
    grid: Grid
    grid_dims: tuple[Hashable, Hashable]
    time: TimeAxis | None
    level_dim: Hashable | None
    levels: dict[int, int]
    """The position in the file of each pressure that is read, by ascending pressure."""
    versions: list[int]
    """Positions along `expver`, the final data before the preliminary."""
    member: int | None
    fixed: dict[Hashable, int]
    """The position along every other dimension."""
    chunks: dict[Hashable, int]
    states_units: bool
    """Whether the file states units. Otherwise `attributes` has ERA5's."""
    resolution: float
    """The step between packed values, or zero."""
    periods: list[float]
    """The lengths in hours of the periods that an accumulation's values cover, if the file says."""
    conversion: tuple[float, float] = (1.0, 0.0)
    """The scale and offset from the file's units to those in `attributes`."""
    stride: int = 1
    """The number of stored times in a step. Of a decoded block, only the times one step apart are kept."""
    cache_sharers: int = 1
    """How many variables are read in turn. A sample may need two blocks of each, which must all fit in the cache."""

    def read(self, position: int) -> np.ndarray:
        """Return the field (levels or 1, lat, lon) at a position in time. It is cached, so do not change it."""
        length = self._block_length()
        chunk = self.chunks.get(self.time.dim, 1) if self.time else 1
        start = position - position % chunk % length
        stop = min(start + length, position - position % chunk + chunk)
        index, offset = divmod(position - start, self.stride)
        first = start + offset
        with handles.lock:
            block = _blocks.get((self, first))
            if block is None and chunk == 1 and (count := self._fields_ahead(first)) > 1:
                fields = self._decode(slice(first, first + count * self.stride, self.stride), stride=1)
                for number, field in enumerate(fields):
                    self._keep(first + number * self.stride, field[None].copy())
                block = fields
            elif block is None:
                block = self._decode(slice(first, stop), self.stride)
                self._keep(first, block)
        return block[index]

    def _keep(self, first: int, block: np.ndarray) -> None:
        if _blocks.getsizeof(block) <= _blocks.maxsize:
            _blocks[self, first] = block

    def _fields_ahead(self, position: int) -> int:
        """Return how many fields to decode: several when reading in order, as a call costs more than a field."""
        before = range(position - self.stride, -1, -self.stride)[:IN_ORDER]
        if self.kind == "static" or not all((self, earlier) in _blocks for earlier in before):
            return 1
        return min(AHEAD_FIELDS, AHEAD_BYTES // self._field_bytes(), self._block_length())

    def _level_span(self) -> range | list[int]:
        """Return the level positions to read: one range if they share chunks, to decompress each only once."""
        positions = sorted(self.levels.values()) or [0]
        return range(positions[0], positions[-1] + 1) if self.chunks.get(self.level_dim, 1) > 1 else positions

    def _field_bytes(self) -> int:
        return 4 * len(self._level_span()) * len(self.grid.lat) * len(self.grid.lon) * max(1, len(self.versions))

    def _block_length(self) -> int:
        return max(1, min(MAX_BLOCK_BYTES, CACHE_BYTES // (2 * self.cache_sharers + 1)) // self._field_bytes())

    def _decode(self, times: slice, stride: int) -> np.ndarray:
        span = self._level_span()
        time_dim = self.time.dim if self.time else None
        axes = {
            "expver": slice(None),
            time_dim or "no time": times,
            self.level_dim or "no level": slice(span.start, span.stop) if isinstance(span, range) else span,
        }
        with handles.reading(self.source) as datasets:
            stored = datasets[self.dataset].variables[self.stored_name]
            try:
                part = stored.isel({**axes, **self.fixed}, missing_dims="ignore").compute()
            except Exception as error:
                if type(error).__name__ != "ChunkNotFoundError":  # by name, to spare other formats Zarr's import
                    raise
                when = (
                    f" at or soon after {self.time.times[self.time.positions == times.start][0]}" if self.time else ""
                )
                raise ShardwiseError(
                    f"{self.name} in {self.source.label} lacks a chunk{when}, which its fill value would turn into a "
                    "constant field. Copy the store again. If it omits constant chunks on purpose, rewrite it with "
                    "to_zarr(..., write_empty_chunks=True)."
                ) from error
        values = part.set_dims([*axes, *self.grid_dims]).values[:, ::stride]
        if self.levels:
            values = values[:, :, [span.index(position) for position in self.levels.values()]]
        values = values.take(self.grid.rows, axis=3).take(self.grid.columns, axis=4).astype(np.float32, copy=False)
        values[np.abs(values) > UNWRITTEN] = np.nan
        if self.conversion != (1, 0):
            values = (values * np.float64(self.conversion[0]) + self.conversion[1]).astype(np.float32)
        first, *others = self.versions or [0]
        block = values[first]
        for version in others:
            block = np.where(np.isnan(block), values[version], block)
        return block
