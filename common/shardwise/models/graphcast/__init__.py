"""DeepMind's GraphCast network, as layers that form the whole model or its pipeline stages."""

from shardwise.models.graphcast.convert import convert_deepmind_weights, deepmind_names
from shardwise.models.graphcast.graphs import Edges, Graphs, build_graphs, cached_graphs
from shardwise.models.graphcast.plan import graphcast_layers
from shardwise.options.models import GraphCastConfig

__all__ = [
    "Edges",
    "GraphCastConfig",
    "Graphs",
    "build_graphs",
    "cached_graphs",
    "convert_deepmind_weights",
    "deepmind_names",
    "graphcast_layers",
]
