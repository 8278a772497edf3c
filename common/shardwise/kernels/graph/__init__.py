"""The steps of a graph network between its matrix products, fused on a GPU. Tensors are (rows, batch, width)."""

from shardwise.kernels.graph.steps import EdgeEnds, Gathered, add_silu, edge_ends, linear_norm, linear_norm_sum

__all__ = ["EdgeEnds", "Gathered", "add_silu", "edge_ends", "linear_norm", "linear_norm_sum"]
