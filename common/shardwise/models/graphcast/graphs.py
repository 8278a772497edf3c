"""GraphCast's three graphs for a latitude-longitude grid, with mesh vertices numbered as in DeepMind's code."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash
from safetensors import SafetensorError
from safetensors.numpy import load_file, save
from scipy.spatial import KDTree

from shardwise.errors import ShardwiseError
from shardwise.options.models import GraphCastConfig
from shardwise.utils.cache import cached

NODE_FEATURES, EDGE_FEATURES = 3, 4
_CACHE_VERSION = 1
_EDGE_SETS = ("grid2mesh", "mesh", "mesh2grid")
# The icosahedron's, anticlockwise from outside.
_FACES = (
    *((0, 1, 2), (0, 6, 1), (8, 0, 2), (8, 4, 0), (3, 8, 2), (3, 2, 7), (7, 2, 1), (0, 4, 6), (4, 11, 6), (6, 11, 5)),
    *((1, 5, 7), (4, 10, 11), (4, 8, 10), (10, 8, 3), (10, 3, 9), (11, 10, 9), (11, 9, 5), (5, 9, 7), (9, 3, 7)),
    (1, 6, 5),
)
# A point this close to a boundary is on it. Far above rounding errors, and 6 mm on Earth.
_TIE = 1e-9


@dataclass(frozen=True)
class Edges:
    """A graph's edges, sorted by receiver and then by sender."""

    senders: np.ndarray
    receivers: np.ndarray
    features: np.ndarray
    """Length, then sender minus receiver along the receiver's up, east and north."""

    def __len__(self) -> int:
        return len(self.senders)


@dataclass(frozen=True)
class Graphs:
    """The nodes and edges of the encoder, the processor and the decoder."""

    grid_features: np.ndarray
    """sin lat, cos lon and sin lon of each grid node, latitude-major."""
    mesh_features: np.ndarray
    grid2mesh: Edges
    mesh: Edges
    mesh2grid: Edges
    """Exactly three to each grid node."""


def cached_graphs(config: GraphCastConfig, lat: np.ndarray, lon: np.ndarray) -> Graphs:
    """Return `build_graphs` from the cache, so that it runs once for all ranks and runs."""
    lat, lon = _checked_grid(lat, lon)
    settings = config.radius_query_fraction_edge_length, config.mesh2grid_edge_normalization_factor
    digest = xxhash.xxh3_64_hexdigest(repr((_CACHE_VERSION, settings, lat.tolist(), lon.tolist())).encode())
    name = f"graphcast/{len(lat)}x{len(lon)}-mesh{config.mesh_size}-{digest}.safetensors"
    return _load(cached(name, lambda path: _save(build_graphs(config, lat, lon), path)))


def build_graphs(
    config: GraphCastConfig, lat: np.ndarray, lon: np.ndarray, ties: Mapping[int, Sequence[int]] | None = None
) -> Graphs:
    """Build the graphs for coordinates in degrees.

    A grid node on the boundary between triangles receives from the lowest-numbered of them, whereas in DeepMind's code
    rounding decides. To reproduce one of its runs, `ties` maps such nodes to their three senders.
    """
    lat, lon = _checked_grid(lat, lon)
    grid = _Nodes(np.deg2rad(lat).repeat(len(lon)), np.tile(np.deg2rad(lon), len(lat)))
    icosahedron = multi_mesh(config.mesh_size)
    x, y, z = icosahedron.vertices.T
    mesh = _Nodes(np.arcsin(z), np.arctan2(y, x))

    start, end = _sides(icosahedron.faces[-1])
    radius = config.radius_query_fraction_edge_length * np.linalg.norm(mesh.up[start] - mesh.up[end], axis=1).max()
    near = KDTree(grid.up).sparse_distance_matrix(KDTree(mesh.up), radius, output_type="ndarray")
    if not len(near):
        raise ShardwiseError(
            "No grid node is near enough to a mesh node to send to it. Raise model.radius_query_fraction_edge_length."
        )
    corners = icosahedron.corners_around(grid.up)
    for node, senders in (ties or {}).items():
        corners[node] = senders
    return Graphs(
        grid_features=grid.features,
        mesh_features=mesh.features,
        grid2mesh=_edges(grid, mesh, near["i"], near["j"]),
        mesh=_edges(mesh, mesh, *_sides(np.concatenate(icosahedron.faces))),
        mesh2grid=_edges(
            mesh, grid, corners.ravel(), np.arange(len(corners)).repeat(3), config.mesh2grid_edge_normalization_factor
        ),
    )


class _Nodes:
    """Points on the unit sphere, each with its local axes. `up` is also its position."""

    def __init__(self, lat: np.ndarray, lon: np.ndarray) -> None:
        self.up = np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)], axis=1)
        self.east = np.stack([-np.sin(lon), np.cos(lon), np.zeros_like(lon)], axis=1)
        self.north = np.cross(self.up, self.east)
        self.features = np.stack([np.sin(lat), np.cos(lon), np.sin(lon)], axis=1).astype(np.float32)


def _edges(
    source: _Nodes, target: _Nodes, senders: np.ndarray, receivers: np.ndarray, scale: float | None = None
) -> Edges:
    order = np.lexsort((senders, receivers))
    senders, receivers = senders[order].astype(np.int64), receivers[order].astype(np.int64)
    offsets = source.up[senders] - target.up[receivers]
    lengths = np.linalg.norm(offsets, axis=1)
    local = [np.einsum("ex,ex->e", offsets, axis[receivers]) for axis in (target.up, target.east, target.north)]
    features = np.stack([lengths, *local], axis=1) / (scale or lengths.max())
    return Edges(senders, receivers, features.astype(np.float32))


def _checked_grid(lat: np.ndarray, lon: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    lat, lon = np.asarray(lat, dtype=np.float64), np.asarray(lon, dtype=np.float64)
    for name, degrees in {"latitudes": lat, "longitudes": lon}.items():
        if degrees.ndim != 1 or not degrees.size or not np.isfinite(degrees).all():
            raise ShardwiseError(f"The grid's {name} must be a 1-D array of finite degrees, with at least one.")
    if np.abs(lat).max() > 90:
        raise ShardwiseError(f"Latitudes must be from -90 to 90 degrees, not from {lat.min():g} to {lat.max():g}.")
    return lat, lon


def _save(graphs: Graphs, path: Path) -> None:
    edges = {f"{name}.{part}": array for name in _EDGE_SETS for part, array in vars(getattr(graphs, name)).items()}
    nodes = {"grid_features": graphs.grid_features, "mesh_features": graphs.mesh_features}
    path.write_bytes(save(nodes | edges))  # save_file would let no other user of the cache read it


def _load(path: Path) -> Graphs:
    try:
        arrays = load_file(path)
    except SafetensorError as error:
        raise ShardwiseError(f"The cached graphs {path} are damaged. Delete that file to rebuild them.") from error
    edges = [Edges(*(arrays[f"{name}.{part}"] for part in ("senders", "receivers", "features"))) for name in _EDGE_SETS]
    return Graphs(arrays["grid_features"], arrays["mesh_features"], *edges)


@dataclass(frozen=True)
class MultiMesh:
    """An icosahedron on the unit sphere, at each level of refinement."""

    vertices: np.ndarray
    """(vertices, 3) unit vectors. Each level's come before those that the next one adds."""
    faces: list[np.ndarray]
    """(faces, 3) vertex numbers of each level. Face k splits into 4k to 4k + 2 at its corners and 4k + 3 between."""

    def corners_around(self, points: np.ndarray) -> np.ndarray:
        """Return the vertices of the finest triangle under each point; on a boundary, of the lowest-numbered one."""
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
    """Split each face of the icosahedron into four, this many times."""
    vertices, faces = _icosahedron(), [np.array(_FACES)]
    for _ in range(refinements):
        vertices, finer = _refine(vertices, faces[-1])
        faces.append(finer)
    return MultiMesh(vertices, faces)


def _sides(faces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and end of each face's sides ab, bc and ca. Every edge comes once in each direction."""
    return faces.ravel(), np.roll(faces, -1, axis=1).ravel()


def _icosahedron() -> np.ndarray:
    """Return its vertices, turned so that the poles are centres of faces."""
    golden = (1 + 5**0.5) / 2
    vertices = [np.roll([a, b, 0], shift) for a in (1, -1) for b in (golden, -golden) for shift in range(3)]
    x, y, z = _unit(np.array(vertices)).T
    cos = golden / 3**0.5
    sin = (1 - cos**2) ** 0.5
    return np.stack([x * cos - z * sin, y, x * sin + z * cos], axis=1)


def _refine(vertices: np.ndarray, faces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    start, end = _sides(faces)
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
