"""A weather record in one layout, whatever the files that hold it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Protocol

import numpy as np
import xxhash

from shardwise.errors import ShardwiseError

Kind = Literal["surface", "atmospheric", "static"]


class Variable(Protocol):
    @property
    def kind(self) -> Kind: ...

    @property
    def attributes(self) -> Mapping[str, str]: ...

    def at(self, time: np.datetime64) -> np.ndarray:
        """A new float32 array (levels or 1, lat, lon), with NaN where the files have no value."""


@dataclass(eq=False)
class Record:
    """Variables under WeatherBench2's long names, read on demand. It may be forked or pickled."""

    lat: np.ndarray
    """Degrees north, ascending, float64."""
    lon: np.ndarray
    """Degrees east, ascending in 0..360, float64."""
    levels: list[int]
    """Pressures of the atmospheric variables in hPa, ascending."""
    times: np.ndarray
    """The times that every variable has: datetime64[s], ascending, whole steps apart, with gaps where the files are."""
    variables: Mapping[str, Variable]
    description: str
    cache_key: str
    """Changes when the files or the selection from them do."""
    recipe: str | None = None
    """For generated data, what they were generated from."""

    @property
    def surface(self) -> list[str]:
        return self._names("surface")

    @property
    def atmospheric(self) -> list[str]:
        return self._names("atmospheric")

    @property
    def static(self) -> list[str]:
        return self._names("static")

    def attributes(self, name: str) -> dict[str, str]:
        """`long_name`, `units` and, where CF has one, `standard_name`."""
        return dict(self.variables[name].attributes)

    def read(self, name: str, time_index: int) -> np.ndarray:
        """A new, finite float32 array (levels or 1, lat, lon) in physical units. Statics ignore `time_index`."""
        variable = self.variables[name]
        time = self.times[0 if variable.kind == "static" else time_index]
        field = variable.at(time)
        if not np.isfinite(field).all():
            when = "" if variable.kind == "static" else f" at {time}"
            raise ShardwiseError(
                f"{name} has {np.count_nonzero(~np.isfinite(field))} missing values (NaN) of {field.size}{when}. "
                "Fill them in, or leave the variable out by listing the others in data.variables."
            )
        return field

    @cached_property
    def fingerprint(self) -> str:
        """The same for the same data, under any path, in any layout and on any machine."""
        # Names, coordinates and a few fields only: hashing all values would read the whole record.
        digest = xxhash.xxh3_64(repr((self.recipe, self.surface, self.atmospheric, self.static, self.levels)).encode())
        for axis in (self.lat * 1000, self.lon * 1000):
            digest.update(np.rint(axis).astype("<i8").tobytes())
        digest.update(self.times.astype("<i8").tobytes())
        if self.recipe is None:  # generated values depend on the machine's rounding
            for name in sorted(self.variables):
                for time in self.times[[0, -1]]:
                    digest.update(self.variables[name].at(time).astype("<f4").tobytes())
        return digest.hexdigest()

    def _names(self, kind: Kind) -> list[str]:
        return sorted(name for name, variable in self.variables.items() if variable.kind == kind)
