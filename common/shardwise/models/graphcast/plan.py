"""GraphCast as a list of layers, with what each one costs."""

from functools import partial

import numpy as np

from shardwise.errors import ShardwiseError
from shardwise.models.graphcast import network
from shardwise.models.graphcast.graphs import EDGE_FEATURES, Graphs, cached_graphs
from shardwise.models.layers import LayerPlan
from shardwise.options.models import GraphCastConfig

# The element-wise passes of an MLP take as long as this many more inputs to one of its linear layers.
_PASSES = 100


def graphcast_layers(
    config: GraphCastConfig,
    lat: np.ndarray,
    lon: np.ndarray,
    in_channels: int,
    out_channels: int,
    graphs: Graphs | None = None,
    micro_batch_size: int = 1,
) -> list[LayerPlan]:
    """Return the gnn_msg_steps + 5 layers that map (batch, nodes, in_channels) to (batch, nodes, out_channels).

    Nodes run latitude-major over `lat` and `lon`, in degrees. The model adds the node features itself.
    The layers take any batch. `micro_batch_size` affects only their costs, as its samples share the static edges.
    """
    if min(in_channels, out_channels) < 1:
        raise ShardwiseError(f"GraphCast needs input and output channels, and has {in_channels} and {out_channels}.")
    graphs = graphs or cached_graphs(config, lat, lon)
    grid, mesh, edges = len(graphs.grid_features), len(graphs.mesh_features), len(graphs.mesh)
    width = config.latent_size

    def mlp(inputs: int) -> float:
        """Return the cost of one row."""
        return inputs + config.hidden_layers * width + _PASSES

    message, update = mlp(width), mlp(2 * width)
    static_message = (mlp(EDGE_FEATURES) + width) / micro_batch_size + mlp(0)
    steps = [
        LayerPlan(
            f"processor_{step}",
            partial(network.ProcessorStep, config, graphs, step),
            edges * (message if step else static_message) + mesh * (2 * width + update),
            (grid, mesh, edges) if step else (grid, mesh),
        )
        for step in range(config.gnn_msg_steps)
    ]
    return [
        LayerPlan(
            "grid_embedding", partial(network.GridEmbedding, config, graphs, in_channels), grid * mlp(in_channels), None
        ),
        LayerPlan(
            "grid2mesh",
            partial(network.GridToMesh, config, graphs),
            len(graphs.grid2mesh) * static_message + grid * width + mesh * (mlp(width) / micro_batch_size + update),
            (grid,),
        ),
        LayerPlan("grid_update", partial(network.GridUpdate, config), grid * mlp(width), (grid, mesh)),
        *steps,
        LayerPlan(
            "mesh2grid",
            partial(network.MeshToGrid, config, graphs),
            len(graphs.mesh2grid) * static_message + (grid + mesh) * width,
            (grid, mesh),
        ),
        LayerPlan(
            "output",
            partial(network.GridOutput, config, out_channels),
            grid * (update + mlp(out_channels)),
            (grid, grid),
        ),
    ]
