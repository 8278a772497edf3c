"""DeepMind's GraphCast network, as layers that form the whole model or its pipeline stages."""

from shardwise.models.graphcast.plan import graphcast_layers
from shardwise.options.models import GraphCastConfig

__all__ = ["GraphCastConfig", "graphcast_layers"]
