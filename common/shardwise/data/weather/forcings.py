"""Compute the inputs that follow from time and place alone: sunlight, and the progress of the year and the day."""

from math import cos, pi, sin, sqrt, tau

import numpy as np

from shardwise.data.era5.names import RADIATION

PROGRESS = ("day_progress_cos", "day_progress_sin", "year_progress_cos", "year_progress_sin")
FORCINGS = tuple(sorted((RADIATION, *PROGRESS)))

_J2000 = 10957.5  # in days since 1970


def compute_forcing(name: str, time: np.datetime64, lat: np.ndarray, lon: np.ndarray) -> np.ndarray:
    """Return one of `FORCINGS` at a time, as float32 values that broadcast to (1, lat, lon)."""
    if name == RADIATION:
        return solar_radiation(time, lat, lon)[None]
    days = _days_since_1970(time)
    turns = days % 1 + lon.astype(np.float64) / 360 if name.startswith("day") else np.array(days / 365.24219)
    wave = np.sin if name.endswith("sin") else np.cos
    return wave(tau * turns).astype(np.float32).reshape(1, 1, -1)


def solar_radiation(time: np.datetime64, lat: np.ndarray, lon: np.ndarray) -> np.ndarray:
    """Return the J/m² at the top of the atmosphere in the hour before `time`, shaped (lat, lon).

    With the orbit held at mid-hour the flux is max(0, a + b cos h) in the hour angle h, whose integral is known.
    """
    day = _days_since_1970(time) - _J2000
    sin_declination, distance = _orbit(day - 1 / 48)
    latitude = np.deg2rad(lat, dtype=np.float64)[:, None]
    a, b = np.sin(latitude) * sin_declination, np.cos(latitude) * sqrt(1 - sin_declination**2)
    sunset = np.arccos(np.clip(-a / b, -1, 1))
    a, b, sunset = (values.astype(np.float32) for values in (a, b, sunset))

    def since_noon(angle: np.ndarray) -> np.ndarray:
        lit = np.clip(angle.astype(np.float32), -sunset, sunset)
        return a * lit + b * np.sin(lit)

    first, last = _greenwich_hour_angle(day - 1 / 24), _greenwich_hour_angle(day)
    start, end = ((angle + np.deg2rad(lon, dtype=np.float64) + pi) % tau - pi for angle in (first, last))
    integral = since_noon(end) - since_noon(start)
    integral[:, end < start] += 2 * since_noon(sunset)  # the hour spans local midnight
    return np.maximum(integral, 0) * np.float32(_irradiance(day) / distance**2 * 3600 / (last - first))


def _days_since_1970(time: np.datetime64) -> float:
    return float((time - np.datetime64(0, "s")) / np.timedelta64(1, "D"))


def _orbit(day: float) -> tuple[float, float]:
    """Return the sine of the Sun's declination, and its distance in astronomical units, `day` days after J2000."""
    years = day / 365.25
    e = 1.7535 + 6.283076 * years
    correction = -0.0075 * sin(e) - 0.0326 * cos(e) - 0.0003 * sin(2 * e) + 0.0002 * cos(2 * e)
    return sin(0.409093) * sin(4.8952 + 6.283320 * years + correction), 1.0001 - 0.0163 * sin(e) + 0.0037 * cos(e)


def _greenwich_hour_angle(day: float) -> float:
    years = day / 365.25
    anomaly, longitude = 6.240041 + 6.283020 * years, 4.8951 + 6.283076 * years
    equation_of_time = (
        591.8 * sin(2 * longitude)
        - 459.4 * sin(anomaly)
        + 39.5 * sin(anomaly) * cos(2 * longitude)
        - 12.7 * sin(4 * longitude)
        - 4.8 * sin(2 * anomaly)
    )
    return tau * (day + equation_of_time / 86400)


def _irradiance(day: float) -> float:
    """Return the W/m² at one astronomical unit. ERA5 follows the solar cycles until 2001's, then repeats that."""
    years_since_peak = day / 365.25 - 1.5
    return 1361.32 + 0.5 * cos(tau * years_since_peak / (13 if years_since_peak > 0 else 10.7))
