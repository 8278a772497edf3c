"""Generate a small atmosphere, for training without any data at hand.

It is a barotropic spectral model: one layer of air on the rotating sphere, which carries its temperature along. Jets
and a warm equator are restored slowly, and red noise stirs up eddies, which travel as Rossby waves. The damping
outweighs the flow's instability, so rounding errors fade and every machine finds the same weather.
"""

import logging
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from shardwise.data.era5 import names
from shardwise.data.era5.layout import GENERATED
from shardwise.errors import ShardwiseError
from shardwise.utils.cache import cache_folder, cached

logger = logging.getLogger(__name__)

HOUR, DAY = 3600.0, 86400.0
RADIUS = 6.371e6
ROTATION = 7.292e-5
TRUNCATION = 21
TIME_STEP = 2 * HOUR
STEPS_PER_OUTPUT = 3
SPIN_UP_OUTPUTS = 80
DRAG_TIME = 4 * DAY
COOLING_TIME = 5 * DAY
DIFFUSION_TIME = 12 * HOUR  # of the smallest waves
STIRRING_TIME = 2 * DAY
STIRRING = 4e-11  # s^-2, in each stirred harmonic
STIRRED_DEGREES = (6, 11)
STIRRING_DRIFT = np.radians(14) / DAY  # eastward, at about the pace of free waves of those degrees

ORDER = np.arange(TRUNCATION + 1)[:, None]
DEGREE = np.arange(TRUNCATION + 1)[None, :]
LAPLACIAN = -DEGREE * (DEGREE + 1) / RADIUS**2
INVERSE_LAPLACIAN = np.divide(1, LAPLACIAN, out=np.zeros_like(LAPLACIAN), where=DEGREE > 0)
VERSION = 1  # part of the cache's name and the fingerprint: raise it with any change to the values
LAT_POINTS = (5, 721)
STEPS = (3, 60_000)
MAX_BYTES = 8 << 30
LEVELS = (500, 850)
SURFACE = ("2m_temperature", "mean_sea_level_pressure", "10m_u_component_of_wind")
ATMOSPHERIC = ("geopotential", "temperature", "u_component_of_wind", "v_component_of_wind")


class Harmonics:
    """The transform from spherical harmonics (field, order, degree) to values (field, lat, lon), in radians."""

    def __init__(self, lat: np.ndarray, lon: np.ndarray) -> None:
        from scipy.special import sph_legendre_p_all  # only a cache miss needs SciPy

        colatitude = (np.pi / 2 - lat).clip(1e-6, np.pi - 1e-6)  # at a pole, east is the limit along each meridian
        tables = sph_legendre_p_all(TRUNCATION, TRUNCATION, colatitude, diff_n=1)[:, :, : TRUNCATION + 1]
        self.legendre, slope = np.ascontiguousarray(tables.swapaxes(1, 2), dtype=complex)
        self._east = 1j * ORDER[..., None] * self.legendre / (RADIUS * np.sin(colatitude))
        self._north = -slope / RADIUS
        self.waves = np.exp(1j * ORDER * lon)
        self._both_signs = np.where(ORDER > 0, 2, 1) * self.waves

    def values(self, coefficients: np.ndarray) -> np.ndarray:
        """Return the fields on the grid."""
        return self._sum(coefficients, self.legendre)

    def gradient(self, coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the eastward and northward derivatives, per metre."""
        return self._sum(coefficients, self._east), self._sum(coefficients, self._north)

    def _sum(self, coefficients: np.ndarray, table: np.ndarray) -> np.ndarray:
        return ((coefficients.swapaxes(0, 1) @ table).transpose(1, 2, 0) @ self._both_signs).real


class Flow:
    """The barotropic model. Its state is the harmonics of vorticity (1/s) and of temperature about its mean (K)."""

    def __init__(self) -> None:
        sin_lat, weights = np.polynomial.legendre.leggauss(32)  # with 64 longitudes, products do not alias
        lon = np.arange(64) * 2 * np.pi / 64
        self.harmonics = Harmonics(np.arcsin(sin_lat), lon)
        self._quadrature = (self.harmonics.legendre * weights * 2 * np.pi / len(lon)).swapaxes(1, 2)
        s = np.broadcast_to(sin_lat[:, None], (len(sin_lat), len(lon)))
        # The vorticity of the zonal wind cos(lat) (20 + 36 sin^2(lat)) m/s, which peaks near 45 degrees.
        jets = (2 * s * (20 + 36 * s**2) - 72 * s * (1 - s**2)) / RADIUS
        self.climate = self._analyse(np.stack([jets, 40 * (1 / 3 - s**2)]))
        self._planetary = self._analyse(2 * ROTATION * s[None])[0]
        diffusion = (LAPLACIAN / LAPLACIAN.min()) ** 2 / DIFFUSION_TIME
        self._damping = np.stack([diffusion + 1 / DRAG_TIME, diffusion + 1 / COOLING_TIME])

    def run(self, start: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the state every six hours, without end."""
        random = np.random.RandomState(0)  # NumPy keeps this stream the same in every release
        low, high = STIRRED_DEGREES
        stirred = (low <= DEGREE) & (high >= DEGREE) & (ORDER > 0) & (ORDER <= DEGREE)
        memory = np.exp(-TIME_STEP / STIRRING_TIME)
        state, stirring = start, np.zeros_like(start)
        while True:
            for _ in range(STEPS_PER_OUTPUT):
                noise = random.standard_normal((2, stirred.sum()))
                stirring *= memory * np.exp(-1j * ORDER * STIRRING_DRIFT * TIME_STEP)
                stirring[0, stirred] += STIRRING * np.sqrt((1 - memory**2) / 2) * (noise[0] + 1j * noise[1])
                state = self._runge_kutta(state, stirring)
            yield state

    def _runge_kutta(self, state: np.ndarray, stirring: np.ndarray) -> np.ndarray:
        k1 = self._tendency(state) + stirring
        k2 = self._tendency(state + TIME_STEP / 2 * k1) + stirring
        k3 = self._tendency(state + TIME_STEP / 2 * k2) + stirring
        k4 = self._tendency(state + TIME_STEP * k3) + stirring
        return state + TIME_STEP / 6 * (k1 + 2 * k2 + 2 * k3 + k4)

    def _tendency(self, state: np.ndarray) -> np.ndarray:
        vorticity, temperature = state
        fields = np.stack([INVERSE_LAPLACIAN * vorticity, vorticity + self._planetary, temperature])
        east, north = self.harmonics.gradient(fields)
        u, v = -north[0], east[0]
        return -self._analyse(u * east[1:] + v * north[1:]) - self._damping * (state - self.climate)

    def _analyse(self, values: np.ndarray) -> np.ndarray:
        return ((values @ self.harmonics.waves.conj().T).transpose(2, 0, 1) @ self._quadrature).swapaxes(0, 1)


def simulate_atmosphere(lat_points: int, steps: int) -> Path:
    """Return a cached NetCDF file of `steps` six-hourly times, on a grid of `lat_points` rows with poles."""
    for what, value, (low, high) in (("latitudes", lat_points, LAT_POINTS), ("steps", steps, STEPS)):
        if not low <= value <= high:
            raise ShardwiseError(
                f"The generated atmosphere has from {low} to {high:,} {what}, not {value}. "
                "Stay within that, or give your own files as --data.path."
            )
    lat, lon = np.linspace(-90, 90, lat_points), np.linspace(0, 360, 2 * (lat_points - 1), endpoint=False)
    size = 4 * steps * len(lat) * len(lon) * (len(SURFACE) + len(ATMOSPHERIC) * len(LEVELS))
    if size > MAX_BYTES:
        raise ShardwiseError(
            f"A generated atmosphere of {steps} steps on {len(lat)} x {len(lon)} points takes {size / 2**30:.1f} GiB, "
            f"over the limit of {MAX_BYTES >> 30}. Ask for fewer of either, or give your own files as --data.path."
        )
    generator = f"generated-v{VERSION}-{len(lat)}x{len(lon)}-{steps}steps"
    return cached(f"era5/{generator}.nc", lambda path: _write(path, lat, lon, steps, generator))


def _write(path: Path, lat: np.ndarray, lon: np.ndarray, steps: int, generator: str) -> None:
    import netCDF4

    logger.info("Simulating %d steps of weather on %d x %d, once into %s", steps, len(lat), len(lon), cache_folder())
    axes = {
        "time": (6 * np.arange(steps), "hours since 2000-01-01"),
        "level": (np.array(LEVELS), "hPa"),
        "lat": (lat, "degrees_north"),
        "lon": (lon, "degrees_east"),
    }
    dimensions = {
        "land_sea_mask": ("lat", "lon"),
        **dict.fromkeys(SURFACE, ("time", "lat", "lon")),
        **dict.fromkeys(ATMOSPHERIC, ("time", "level", "lat", "lon")),
    }
    with netCDF4.Dataset(path, "w") as file:
        file.setncatts({"title": "Generated by a barotropic model: not real weather", GENERATED: generator})
        for name, (values, units) in axes.items():
            file.createDimension(name, len(values))
            file.createVariable(name, values.dtype, name)[:] = values
            file[name].units = units
        for name, dims in dimensions.items():
            attributes = names.describe(name, {"long_name": f"generated {name.replace('_', ' ')}"})
            file.createVariable(name, "f4", dims).setncatts(attributes)
        lat, lon = np.radians(lat), np.radians(lon)
        file["land_sea_mask"][:] = _land(lat[:, None], lon)
        for step, fields in enumerate(islice(_weather(lat, lon), steps)):
            for name, field in fields.items():
                file[name][step] = field


def _land(lat: np.ndarray, lon: np.ndarray) -> np.ndarray:
    """Return the fraction of land of a few smooth continents."""
    x, y, z = np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)
    relief = np.sin(4 * x + 1) * np.cos(3 * y) + 0.7 * np.sin(3 * z + 2 * y) - 0.3
    return (1 + np.tanh(5 * relief)) / 2


def _weather(lat: np.ndarray, lon: np.ndarray) -> Iterator[dict[str, np.ndarray]]:
    """Yield fields of plausible size, every six hours from midnight, derived from the flow and its temperature."""
    flow, harmonics = Flow(), Harmonics(lat, lon)
    lat = lat[:, None]
    land, coriolis = _land(lat, lon), 2 * ROTATION * np.sin(lat)
    zonal_temperature = harmonics.values(flow.climate)[1]
    for step, state in enumerate(islice(flow.run(flow.climate), SPIN_UP_OUTPUTS, None)):
        vorticity, temperature = state
        eddy_vorticity = vorticity - flow.climate[0]
        eddies, warmth = harmonics.values(np.stack([INVERSE_LAPLACIAN * eddy_vorticity, temperature]))
        (v,), (minus_u,) = harmonics.gradient((INVERSE_LAPLACIAN * vorticity)[None])
        u = -minus_u
        height = coriolis * eddies  # geostrophic balance
        anomaly = warmth - zonal_temperature
        afternoon = np.cos(2 * np.pi * (step / 4 - 14 / 24) + lon) * np.cos(lat)  # warmest at 14:00 local time
        yield {
            "2m_temperature": 287 + zonal_temperature + (0.4 + 0.6 * land) * anomaly + (0.5 + 6 * land) * afternoon,
            "mean_sea_level_pressure": 101_200 + 0.8 * height - 60 * anomaly,
            "10m_u_component_of_wind": (0.4 - 0.2 * land) * (u - 0.4 * np.sin(lat) * v),  # friction turns the wind
            "geopotential": np.stack([55_400 + 170 * zonal_temperature + height, 14_300 + 40 * warmth + 0.6 * height]),
            "temperature": np.stack([258 + 0.7 * warmth, 281 + warmth + land * afternoon]),
            "u_component_of_wind": np.stack([u, (0.6 - 0.1 * land) * u]),
            "v_component_of_wind": np.stack([v, (0.6 - 0.1 * land) * v]),
        }
