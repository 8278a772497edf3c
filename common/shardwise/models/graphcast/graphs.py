"""GraphCast's three graphs and their features, for a latitude-longitude grid."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash
from safetensors import SafetensorError
from safetensors.numpy import load_file, save
from scipy.spatial import KDTree

from shardwise.errors import ShardwiseError
from shardwise.models.graphcast.icosahedron import multi_mesh, sides
from shardwise.options.graphcast import GraphCastConfig
from shardwise.utils.cache import cached

NODE_FEATURES, EDGE_FEATURES = 3, 4
_CACHE_VERSION = 1
_EDGE_SETS = ("grid2mesh", "mesh", "mesh2grid")


@dataclass(frozen=True)
class Edges:
    """Sorted by receiver, then by sender."""

    senders: np.ndarray
    receivers: np.ndarray
    features: np.ndarray
    """Length, then sender minus receiver along the receiver's up, east and north."""

    def __len__(self) -> int:
        return len(self.senders)


@dataclass(frozen=True)
class Graphs:
    grid_features: np.ndarray
    """sin lat, cos lon and sin lon of each grid node, latitude-major."""
    mesh_features: np.ndarray
    grid2mesh: Edges
    mesh: Edges
    mesh2grid: Edges
    """Exactly three to each grid node."""


def cached_graphs(config: GraphCastConfig, lat: np.ndarray, lon: np.ndarray) -> Graphs:
    """`build_graphs`, done once for all ranks and runs."""
    lat, lon = _checked_grid(lat, lon)
    settings = config.radius_query_fraction_edge_length, config.mesh2grid_edge_normalization_factor
    digest = xxhash.xxh3_64_hexdigest(repr((_CACHE_VERSION, settings, lat.tolist(), lon.tolist())).encode())
    name = f"graphcast/{len(lat)}x{len(lon)}-mesh{config.mesh_size}-{digest}.safetensors"
    return _load(cached(name, lambda path: _save(build_graphs(config, lat, lon), path)))


def build_graphs(
    config: GraphCastConfig, lat: np.ndarray, lon: np.ndarray, ties: Mapping[int, Sequence[int]] | None = None
) -> Graphs:
    """The graphs for coordinates in degrees.

    A grid node on the boundary between triangles receives from the lowest-numbered of them, whereas in DeepMind's code
    rounding decides. To reproduce one of its runs, `ties` maps such nodes to their three senders.
    """
    lat, lon = _checked_grid(lat, lon)
    grid = _Nodes(np.deg2rad(lat).repeat(len(lon)), np.tile(np.deg2rad(lon), len(lat)))
    icosahedron = multi_mesh(config.mesh_size)
    x, y, z = icosahedron.vertices.T
    mesh = _Nodes(np.arcsin(z), np.arctan2(y, x))

    start, end = sides(icosahedron.faces[-1])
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
        mesh=_edges(mesh, mesh, *sides(np.concatenate(icosahedron.faces))),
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
