"""Draw random coefficients a, and solve -div(a grad u) = f on the unit cube, with u = 0 on its boundary.

The coefficients are those of Li et al. 2021, "Fourier Neural Operator for Parametric Partial Differential Equations".
"""

from functools import reduce

import numpy as np
from scipy import fft, sparse
from scipy.sparse.linalg import LinearOperator, cg

LOW, HIGH = 3.0, 12.0
TOLERANCE = 1e-6


def draw_amplitudes(random: np.random.RandomState, modes: int, dimensions: int) -> np.ndarray:
    """Draw a cosine series from N(0, (-Laplacian + 9)^-2), in the scaling of the type-1 DCT.

    It belongs to no grid, so one draw is the same field at every resolution.
    """
    wavenumbers = np.arange(modes)
    eigenvalues = reduce(np.add.outer, [(np.pi * wavenumbers) ** 2] * dimensions)
    basis_scale = reduce(np.multiply.outer, [np.where(wavenumbers > 0, 0.5**0.5, 1.0)] * dimensions)
    amplitudes = random.standard_normal(eigenvalues.shape) * basis_scale / (eigenvalues + 9)
    amplitudes.flat[0] = 0  # with zero mean, both phases are always present
    return amplitudes


def threshold(amplitudes: np.ndarray, cells: int) -> np.ndarray:
    """Return the two-valued coefficient at the nodes i / cells, boundary included. `cells` is at least the modes."""
    field = fft.dctn(amplitudes, type=1, s=(cells + 1,) * amplitudes.ndim)
    return np.where(field >= 0, HIGH, LOW)


def solve(coefficient: np.ndarray, forcing: np.ndarray | float = 1.0) -> np.ndarray:
    """Return u by second-order finite differences, at the coefficient's nodes: cells + 1 a side, boundary included."""
    cells = len(coefficient) - 1
    interior = (slice(1, -1),) * coefficient.ndim
    right_side = np.broadcast_to(forcing, coefficient.shape)[interior] / cells**2
    # With this preconditioner the number of steps depends on the contrast of a, not on the grid.
    values, unconverged = cg(
        _stiffness(coefficient), right_side.ravel(), rtol=TOLERANCE, M=_inverse_laplacian(right_side.shape)
    )
    if unconverged:
        raise ArithmeticError(f"Conjugate gradients did not converge in {unconverged} steps.")
    solution = np.zeros(coefficient.shape)
    solution[interior] = values.reshape(right_side.shape)
    return solution


def _stiffness(coefficient: np.ndarray) -> sparse.dia_array:
    """Return the finite-difference matrix over the interior nodes, times the squared spacing."""
    dimensions, side = coefficient.ndim, len(coefficient) - 2
    interior = (slice(1, -1),) * dimensions
    resistance = 1 / coefficient
    diagonals, offsets = [np.zeros(side**dimensions)], [0]
    for axis in range(dimensions):
        for direction, neighbours, edge in [(1, slice(None, -2), 0), (-1, slice(2, None), -1)]:
            # The harmonic mean keeps the flux continuous across a jump in a.
            face = 2 / (resistance[interior] + resistance[(*interior[:axis], neighbours, *interior[axis + 1 :])])
            diagonals[0] += face.ravel()
            face.swapaxes(0, axis)[edge] = 0  # that neighbour is on the boundary
            diagonals.append(-face.ravel())
            offsets.append(direction * side ** (dimensions - 1 - axis))
    return sparse.dia_array((np.array(diagonals), offsets), shape=(side**dimensions,) * 2)


def _inverse_laplacian(shape: tuple[int, ...]) -> LinearOperator:
    """Return the inverse of the matrix for a = 1, which the sine transform makes diagonal."""
    along_axis = [4 * np.sin(np.pi / 2 * np.arange(1, side + 1) / (side + 1)) ** 2 for side in shape]
    eigenvalues = reduce(np.add.outer, along_axis)

    def apply(residual: np.ndarray) -> np.ndarray:
        spectrum = fft.dstn(residual.reshape(shape), type=1) / eigenvalues
        return fft.idstn(spectrum, type=1, overwrite_x=True).ravel()

    return LinearOperator((eigenvalues.size,) * 2, apply, dtype=np.float64)
