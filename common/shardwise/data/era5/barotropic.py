"""A spectral model of one layer of air on the rotating sphere, which carries its temperature along.

Jets and a warm equator are restored slowly, and red noise stirs up eddies, which travel as Rossby waves.
The damping outweighs the flow's instability, so rounding errors fade and every machine finds the same weather.
"""

from collections.abc import Iterator

import numpy as np
from scipy.special import sph_legendre_p_all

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


class Harmonics:
    """From spherical harmonic coefficients (field, order, degree) to values (field, lat, lon); angles in radians."""

    def __init__(self, lat: np.ndarray, lon: np.ndarray) -> None:
        colatitude = (np.pi / 2 - lat).clip(1e-6, np.pi - 1e-6)  # at a pole, east is the limit along each meridian
        tables = sph_legendre_p_all(TRUNCATION, TRUNCATION, colatitude, diff_n=1)[:, :, : TRUNCATION + 1]
        self.legendre, slope = np.ascontiguousarray(tables.swapaxes(1, 2), dtype=complex)
        self._east = 1j * ORDER[..., None] * self.legendre / (RADIUS * np.sin(colatitude))
        self._north = -slope / RADIUS
        self.waves = np.exp(1j * ORDER * lon)
        self._both_signs = np.where(ORDER > 0, 2, 1) * self.waves

    def values(self, coefficients: np.ndarray) -> np.ndarray:
        return self._sum(coefficients, self.legendre)

    def gradient(self, coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The eastward and northward derivatives, per metre."""
        return self._sum(coefficients, self._east), self._sum(coefficients, self._north)

    def _sum(self, coefficients: np.ndarray, table: np.ndarray) -> np.ndarray:
        return ((coefficients.swapaxes(0, 1) @ table).transpose(1, 2, 0) @ self._both_signs).real


class Flow:
    """The state is the coefficients of relative vorticity (1/s) and of temperature about its global mean (K)."""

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
        """The state every six hours, without end."""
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
