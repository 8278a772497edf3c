"""`Record`: a weather data set in one layout, whichever files hold it."""

import logging
from collections.abc import Buffer, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Protocol

import numpy as np
import xxhash

from shardwise.data.era5.names import RADIATION
from shardwise.data.era5.sources import Source
from shardwise.errors import ShardwiseError
from shardwise.utils.cache import cache_folder
from shardwise.utils.fingerprint import fingerprint, remembered

logger = logging.getLogger(__name__)

Kind = Literal["surface", "atmospheric", "static"]
Observer = Callable[[str, int, np.ndarray], None]
"""A callback for each field of the pass over all values: the variable's name, the time's index and the field."""


class Variable(Protocol):
    """One variable of a record, read one time at a time."""

    @property
    def kind(self) -> Kind: ...

    @property
    def attributes(self) -> Mapping[str, str]: ...

    def at(self, time: np.datetime64) -> np.ndarray:
        """Return a new float32 array (levels or 1, lat, lon), with NaN where the files have no value."""


@dataclass(eq=False)
class Record:
    """A weather data set with WeatherBench2's variable names, read on demand. It may be forked or pickled."""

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
    sources: list[Source]
    selection_key: str
    """Changes when the files or the selection from them do."""
    member: int | None
    """The ensemble member that is read, if the files number them."""
    without_units: set[str]
    """The variables whose files state no units, so that ERA5's are assumed."""
    checks: list[Callable[[], None]]
    """Checks that read too much to be made on opening. They run with the pass over all the values."""
    generator: str | None = None
    """For generated data, the generator's version and settings."""

    @property
    def surface(self) -> list[str]:
        """The sorted names of the variables that change with time and have no levels."""
        return self._names("surface")

    @property
    def atmospheric(self) -> list[str]:
        """The sorted names of the variables on pressure levels."""
        return self._names("atmospheric")

    @property
    def static(self) -> list[str]:
        """The sorted names of the variables that do not change with time."""
        return self._names("static")

    def attributes(self, name: str) -> dict[str, str]:
        """Return a variable's `long_name`, `units` and, where CF has one, `standard_name`."""
        return dict(self.variables[name].attributes)

    def read(self, name: str, time_index: int) -> np.ndarray:
        """Return a new float32 array (levels or 1, lat, lon), or refuse its NaN. Statics ignore `time_index`."""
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
    def cache_key(self) -> str:
        """A key that changes with the files. A server does not report changed chunks, so a few fields are hashed."""
        remote = any("://" in source.location for source in self.sources)
        return self.selection_key + (self.sampled_hash if remote else "")

    @property
    def is_simulated(self) -> bool:
        """Whether this is the cache's own generated file. A copy keeps the attribute, but may have been edited."""
        own = (cache_folder() / f"era5/{self.generator}.nc").resolve()
        return [source.location for source in self.sources] == [str(own)]

    @property
    def fingerprint(self) -> str:
        """The `fingerprint_of` all the variables."""
        return self.fingerprint_of(sorted(self.variables))

    def fingerprint_of(self, names: Sequence[str], observe: Observer | None = None) -> str:
        """Return a hash of some variables' values, equal under any path, in any layout and on any machine.

        It takes a pass over all the values, which refuses any NaN and is remembered while the files are untouched.
        With `observe`, the pass is made in any case.
        """
        measured = fingerprint(self._contents(names, observe)) if observe else None
        if self.is_simulated:  # its values depend on the machine's rounding
            return self.sampled_hash
        key = ("weather", self.cache_key, list(names))
        return remembered(key, lambda: measured or fingerprint(self._contents(names, None)))

    def _contents(self, names: Sequence[str], observe: Observer | None) -> Iterator[Buffer | str]:
        logger.info("Reading all %d times once, to check and measure them. Later runs remember.", len(self.times))
        yield repr((list(names), self.levels, len(self.lat), len(self.lon), len(self.times)))
        for axis in (np.rint(self.lat * 1000), np.rint(self.lon * 1000), self.times):
            yield axis.astype("<i8").tobytes()
        for check in self.checks:
            check()
        changing = [name for name in names if self.variables[name].kind != "static"]
        for index, time in enumerate(self.times):  # outermost, so that a file of several variables is opened once
            for name in changing if index else names:
                # Radiation is computed where it is missing.
                field = self.variables[name].at(time) if name == RADIATION else self.read(name, index)
                if observe:
                    observe(name, index, field)
                yield np.ascontiguousarray(field, "<f4").data

    @cached_property
    def sampled_hash(self) -> str:
        """A hash of the names, the coordinates, and the first and last fields. It was format 1's fingerprint."""
        digest = xxhash.xxh3_64(
            repr((self.generator, self.surface, self.atmospheric, self.static, self.levels)).encode()
        )
        for axis in (self.lat * 1000, self.lon * 1000):
            digest.update(np.rint(axis).astype("<i8").tobytes())
        digest.update(self.times.astype("<i8").tobytes())
        if self.generator is None:  # generated values depend on the machine's rounding
            for name in sorted(self.variables):
                for time in self.times[[0, -1]]:
                    digest.update(self.variables[name].at(time).astype("<f4").tobytes())
        return digest.hexdigest()

    def _names(self, kind: Kind) -> list[str]:
        return sorted(name for name, variable in self.variables.items() if variable.kind == kind)
