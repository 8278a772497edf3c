"""What a GRIB file's messages say and cfgrib drops: the periods of accumulations, and fields that are given twice."""

from collections import defaultdict
from typing import Any, TypedDict

import numpy as np

from shardwise.data.era5.sources import Source
from shardwise.utils.fingerprint import remembered

_FIELD_KEYS = ("cfVarName", "paramId", "typeOfLevel", "level", "number", "validityDate", "validityTime")


class Inventory(TypedDict):
    """By cfgrib's name for a variable."""

    periods: dict[str, list[float]]
    """The hours that an accumulation's messages cover, each length once."""
    conflicts: dict[str, str]
    """Where two messages first give one field different values."""


def inventory(source: Source) -> Inventory:
    return remembered(("grib-1", source), lambda: _read(source.location))


def _read(location: str) -> Inventory:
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
