"""The `--data.*` options for weather data."""

import math
from dataclasses import dataclass

from shardwise.errors import ShardwiseError
from shardwise.utils.files import expand_home


@dataclass
class WeatherConfig:
    """Global weather data. Without a path, a small atmosphere is simulated and cached."""

    path: str | None = None
    """A NetCDF or GRIB file, a Zarr store or its URL, or a folder of them."""
    variables: list[str] | None = None
    """The variables to use, statics included. Unset: all that the data has."""
    levels: list[int] | None = None
    """Pressure levels in hPa. Unset: all that the data has."""
    member: int | None = None
    """The member to use, when the data is an ensemble."""
    step_hours: int = 6
    """Hours from one state to the next."""
    validation_start: str | int | None = None
    """First time of the validation part, such as 2018 or 2018-06-01. Unset: a tenth of the times before the test."""
    test_start: str | int | None = None
    """First time of the test part. Unset: the last tenth of the times."""
    variable_weights: dict[str, float] | None = None
    """Variables' weights in the weighted loss. Unlisted: 0.1 for surface wind, pressure and precipitation, else 1."""
    workers: int = 0
    """Processes a rank that read samples ahead. With 0, the rank reads them itself."""
    generated_lat_points: int = 37
    """Latitudes of the simulated atmosphere, poles included."""
    generated_steps: int = 400
    """Times in the simulated atmosphere's record."""

    def __post_init__(self) -> None:
        if self.path is not None and "://" not in str(self.path):
            self.path = str(expand_home(self.path, "data.path").resolve())
        for name in ("variables", "levels"):
            if getattr(self, name) == []:
                raise ShardwiseError(f"data.{name} is empty: list at least one, or leave it unset.")
        for name, minimum in {"step_hours": 1, "workers": 0, "generated_lat_points": 5, "generated_steps": 5}.items():
            if (value := getattr(self, name)) < minimum:
                raise ShardwiseError(f"data.{name} must be at least {minimum}, not {value}.")
        for name, weight in (self.variable_weights or {}).items():
            if not 0 <= weight < math.inf:
                raise ShardwiseError(f"data.variable_weights gives {name} {weight}; it must be zero or positive.")
        starts = []
        for name in ("validation_start", "test_start"):
            if (value := getattr(self, name)) is not None:
                from shardwise.utils.times import parse_time

                setattr(self, name, str(value))  # YAML reads a bare year as a number
                starts.append(parse_time(str(value), f"data.{name}"))
        if len(starts) == 2 and starts[0] >= starts[1]:
            raise ShardwiseError(
                f"data.validation_start ({self.validation_start}) must be before data.test_start ({self.test_start})."
            )
