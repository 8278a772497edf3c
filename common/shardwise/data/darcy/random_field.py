"""The coefficients of Li et al. 2021, "Fourier Neural Operator for Parametric Partial Differential Equations"."""

from functools import reduce

import numpy as np
from scipy import fft

LOW, HIGH = 3.0, 12.0


def draw_amplitudes(random: np.random.RandomState, modes: int, dimensions: int) -> np.ndarray:
    """A cosine series drawn from N(0, (-Laplacian + 9)^-2), in the scaling of the type-1 DCT.

    It belongs to no grid, so one draw is the same field at every resolution.
    """
    wavenumbers = np.arange(modes)
    eigenvalues = reduce(np.add.outer, [(np.pi * wavenumbers) ** 2] * dimensions)
    basis_scale = reduce(np.multiply.outer, [np.where(wavenumbers > 0, 0.5**0.5, 1.0)] * dimensions)
    amplitudes = random.standard_normal(eigenvalues.shape) * basis_scale / (eigenvalues + 9)
    amplitudes.flat[0] = 0  # with zero mean, both phases are always present
    return amplitudes


def threshold(amplitudes: np.ndarray, cells: int) -> np.ndarray:
    """The coefficient at the nodes i / cells, boundary included. There must be at least as many cells as modes."""
    field = fft.dctn(amplitudes, type=1, s=(cells + 1,) * amplitudes.ndim)
    return np.where(field >= 0, HIGH, LOW)
