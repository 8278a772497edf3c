"""The refined icosahedron, with its vertices numbered as in DeepMind's GraphCast."""

from dataclasses import dataclass

import numpy as np

# Anticlockwise from outside.
_FACES = (
    *((0, 1, 2), (0, 6, 1), (8, 0, 2), (8, 4, 0), (3, 8, 2), (3, 2, 7), (7, 2, 1), (0, 4, 6), (4, 11, 6), (6, 11, 5)),
    *((1, 5, 7), (4, 10, 11), (4, 8, 10), (10, 8, 3), (10, 3, 9), (11, 10, 9), (11, 9, 5), (5, 9, 7), (9, 3, 7)),
    (1, 6, 5),
)
# A point this close to a boundary is on it. Far above rounding errors, and 6 mm on Earth.
_TIE = 1e-9


@dataclass(frozen=True)
class MultiMesh:
    vertices: np.ndarray
    """(vertices, 3) unit vectors. Each level's come before those that the next one adds."""
    faces: list[np.ndarray]
    """(faces, 3) vertex numbers of each level. Face k splits into 4k to 4k + 2 at its corners and 4k + 3 between."""

    def corners_around(self, points: np.ndarray) -> np.ndarray:
        """The vertices of the finest triangle that each point's radius crosses; on a boundary, the lowest-numbered."""
        closeness = points @ _unit(self.vertices[self.faces[0]].sum(1)).T
        face = (closeness >= closeness.max(1, keepdims=True) - _TIE).argmax(1)
        for faces in self.faces[1:]:
            ab, bc, ca = self.vertices[faces[3::4].T]
            # The planes that cut the three corners off, facing those corners.
            normals = _unit(np.cross(np.stack([ab, bc, ca], 1), np.stack([ca, ab, bc], 1)))
            in_corner = np.einsum("pcx,px->pc", normals[face], points) >= -_TIE
            face = 4 * face + np.where(in_corner.any(1), in_corner.argmax(1), 3)
        return self.faces[-1][face]


def multi_mesh(refinements: int) -> MultiMesh:
    vertices, faces = _icosahedron(), [np.array(_FACES)]
    for _ in range(refinements):
        vertices, finer = _refine(vertices, faces[-1])
        faces.append(finer)
    return MultiMesh(vertices, faces)


def sides(faces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The start and end of each face's sides ab, bc and ca. Every edge comes once in each direction."""
    return faces.ravel(), np.roll(faces, -1, axis=1).ravel()


def _icosahedron() -> np.ndarray:
    """Turned so that the poles are centres of faces."""
    golden = (1 + 5**0.5) / 2
    vertices = [np.roll([a, b, 0], shift) for a in (1, -1) for b in (golden, -golden) for shift in range(3)]
    x, y, z = _unit(np.array(vertices)).T
    cos = golden / 3**0.5
    sin = (1 - cos**2) ** 0.5
    return np.stack([x * cos - z * sin, y, x * sin + z * cos], axis=1)


def _refine(vertices: np.ndarray, faces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    start, end = sides(faces)
    edge_keys = np.minimum(start, end) * len(vertices) + np.maximum(start, end)
    _, first_use, edge_of_side = np.unique(edge_keys, return_index=True, return_inverse=True)
    new = np.sort(first_use)
    midpoints = _unit(vertices[start[new]] + vertices[end[new]])
    a, b, c = faces.T
    ab, bc, ca = (len(vertices) + np.searchsorted(new, first_use)[edge_of_side]).reshape(-1, 3).T
    finer = np.stack([a, ab, ca, ab, b, bc, ca, bc, c, ab, bc, ca], axis=1).reshape(-1, 3)
    return np.concatenate([vertices, midpoints]), finer


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
