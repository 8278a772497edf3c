"""The `--model.*` options, under DeepMind's names."""

import math
from dataclasses import dataclass

from shardwise.errors import ShardwiseError

# Each level has four times the edges. This one has 5 million, 30 km long: as fine as a 0.25-degree grid.
MAX_MESH_SIZE = 8
# The edges from grid to mesh grow with its square. At this radius a grid node has about 60.
MAX_RADIUS_FRACTION = 4.0


@dataclass
class GraphCastConfig:
    """GraphCast's size. The published models have width 512, 16 steps, and mesh 5 (1 degree) or 6 (0.25 degrees)."""

    latent_size: int = 64
    """Width of every node, edge and hidden layer; at least 2."""
    gnn_msg_steps: int = 4
    """Message-passing steps on the mesh; at least 1."""
    mesh_size: int = 3
    """Times the icosahedron is refined, from 0 to 8. The mesh has 10 * 4**mesh_size + 2 nodes."""
    hidden_layers: int = 1
    """Hidden layers in each MLP; at least 1."""
    radius_query_fraction_edge_length: float = 0.6
    """A grid node sends to the mesh nodes within this many of the finest mesh's longest edge; above 0, at most 4."""
    mesh2grid_edge_normalization_factor: float | None = None
    """What the features of the edges from mesh to grid are divided by. Unset: the longest of those edges."""

    def __post_init__(self) -> None:
        for field, minimum in {"latent_size": 2, "gnn_msg_steps": 1, "hidden_layers": 1}.items():
            if (value := getattr(self, field)) < minimum:
                raise ShardwiseError(f"model.{field} must be at least {minimum}, not {value}.")
        if not 0 <= self.mesh_size <= MAX_MESH_SIZE:
            raise ShardwiseError(f"model.mesh_size must be from 0 to {MAX_MESH_SIZE}, not {self.mesh_size}.")
        if not 0 < self.radius_query_fraction_edge_length <= MAX_RADIUS_FRACTION:
            raise ShardwiseError(
                f"model.radius_query_fraction_edge_length must be above 0 and at most {MAX_RADIUS_FRACTION:g}, "
                f"not {self.radius_query_fraction_edge_length}."
            )
        factor = self.mesh2grid_edge_normalization_factor
        if factor is not None and not 0 < factor < math.inf:
            raise ShardwiseError(f"model.mesh2grid_edge_normalization_factor must be above 0 or unset, not {factor}.")
