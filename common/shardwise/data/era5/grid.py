"""Latitude-longitude grids in one orientation."""

from dataclasses import dataclass

import numpy as np

from shardwise.errors import ShardwiseError

TOLERANCE = 1e-3  # degrees; coordinates are often stored as float32


@dataclass(frozen=True, eq=False)
class Grid:
    """Ascending latitudes and longitudes in 0..360, and the rows and columns of the file at which they lie."""

    lat: np.ndarray
    lon: np.ndarray
    rows: np.ndarray
    columns: np.ndarray

    @classmethod
    def of(cls, lat: np.ndarray, lon: np.ndarray) -> "Grid":
        lat, rows = np.unique(lat.astype(np.float64).round(8), return_index=True)
        lon = lon.astype(np.float64) % 360
        # A column that closes the circle repeats the first, and is dropped.
        lon, columns = np.unique(np.where(lon > 360 - TOLERANCE, 0, lon).round(8), return_index=True)
        distinct = np.diff(lon, prepend=-1) > TOLERANCE
        return cls(lat, lon[distinct], rows, columns[distinct])

    def matches(self, other: "Grid") -> bool:
        return all(
            ours.shape == theirs.shape and np.allclose(ours, theirs, rtol=0, atol=TOLERANCE)
            for ours, theirs in ((self.lat, other.lat), (self.lon, other.lon))
        )

    def require_global(self, label: str) -> None:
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
