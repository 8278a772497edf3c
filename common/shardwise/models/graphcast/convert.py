"""Weights in the layout of DeepMind's published checkpoints, as a state_dict of our layers."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from shardwise.errors import ShardwiseError
from shardwise.models.graphcast.graphs import EDGE_FEATURES, NODE_FEATURES
from shardwise.options.models import GraphCastConfig

_UNUSED = "params:mesh2grid_gnn/~_networks_builder/processor_nodes_0_mesh_nodes_"
_GRID_INPUTS = "params:grid2mesh_gnn/~_networks_builder/encoder_nodes_grid_nodes_mlp/~/linear_0:w"
_DECODER = "params:mesh2grid_gnn/~_networks_builder/decoder_nodes_grid_nodes"


@dataclass(frozen=True)
class _Entry:
    key: str
    shape: tuple[int, ...]
    parts: dict[str, slice]
    """Our parameters, each the transpose of these rows."""


def convert_deepmind_weights(params: Mapping[str, np.ndarray], config: GraphCastConfig) -> dict[str, Tensor]:
    """Return a state_dict from a checkpoint's entries whose keys start with "params:". The others are ignored.

    Left out is what can't affect a forecast: mesh2grid's update of mesh nodes, and the weights of their zero inputs.
    """
    in_channels = _size(params, _GRID_INPUTS, axis=0) - NODE_FEATURES
    out_channels = _size(params, f"{_DECODER}_mlp/~/linear_{config.hidden_layers}:w", axis=1)
    entries = list(_entries(config, in_channels, out_channels))
    state = {}
    for entry in entries:
        array = _read(params, entry.key)
        if array.shape != entry.shape:
            raise ShardwiseError(
                f"The checkpoint's {entry.key} has shape {array.shape}, where latent_size {config.latent_size}, "
                f"{in_channels} inputs and {out_channels} outputs need {entry.shape}."
            )
        if array.dtype.kind != "f" or not np.isfinite(array).all():
            raise ShardwiseError(f"The checkpoint's {entry.key} holds something other than finite floats.")
        for name, rows in entry.parts.items():
            state[name] = torch.from_numpy(np.array(array[rows].T, dtype=np.float32, order="C"))
    known = {entry.key for entry in entries}
    for key in params:
        if key.startswith("params:") and key not in known and not key.startswith(_UNUSED):
            raise ShardwiseError(
                f"The checkpoint's {key} is no part of a GraphCast with gnn_msg_steps {config.gnn_msg_steps} "
                f"and hidden_layers {config.hidden_layers}."
            )
    return state


def deepmind_names(config: GraphCastConfig) -> dict[str, list[str]]:
    """For each of DeepMind's keys that affects a forecast, the parameters that it is split into."""
    return {entry.key: list(entry.parts) for entry in _entries(config, in_channels=1, out_channels=1)}


def _read(params: Mapping[str, np.ndarray], key: str) -> np.ndarray:
    if key not in params:
        raise ShardwiseError(f"The checkpoint lacks {key}. It must be a GraphCast whose weights fit its model_config.")
    return np.asarray(params[key])


def _size(params: Mapping[str, np.ndarray], key: str, axis: int) -> int:
    if len(shape := _read(params, key).shape) != 2:
        raise ShardwiseError(f"The checkpoint's {key} has shape {shape}, and must be a matrix.")
    return shape[axis]


def _entries(config: GraphCastConfig, in_channels: int, out_channels: int) -> Iterator[_Entry]:
    width, whole = config.latent_size, slice(None)
    for ours, stage, block, inputs in _mlps(config, in_channels):
        theirs = f"params:{stage}_gnn/~_networks_builder/{block}"
        parts, rows = {}, 0
        for name, size in inputs.items():
            if name != "zeros":
                parts[f"{ours}_linear0_{name}_weight"] = slice(rows, rows + size)
            rows += size
        yield _Entry(f"{theirs}_mlp/~/linear_0:w", (rows, width), parts)
        for index in range(config.hidden_layers + 1):
            size = out_channels if theirs == _DECODER and index == config.hidden_layers else width
            linear = f"{theirs}_mlp/~/linear_{index}"
            if index:
                yield _Entry(f"{linear}:w", (width, size), {f"{ours}_linear{index}_weight": whole})
            yield _Entry(f"{linear}:b", (size,), {f"{ours}_linear{index}_bias": whole})
        if theirs != _DECODER:
            yield _Entry(f"{theirs}_layer_norm:scale", (width,), {f"{ours}_norm_weight": whole})
            yield _Entry(f"{theirs}_layer_norm:offset", (width,), {f"{ours}_norm_bias": whole})


def _mlps(config: GraphCastConfig, in_channels: int) -> Iterator[tuple[str, str, str, dict[str, int]]]:
    """Our name for each MLP, DeepMind's stage and block, and the inputs that it concatenates."""
    width = config.latent_size
    edge, node = {"features": EDGE_FEATURES}, {"features": NODE_FEATURES}
    message = dict.fromkeys(("edge", "sender", "receiver"), width)
    update = dict.fromkeys(("node", "messages"), width)
    yield "grid_embedding.embed", "grid2mesh", "encoder_nodes_grid_nodes", {"channels": in_channels, **node}
    yield "grid2mesh.embed_nodes", "grid2mesh", "encoder_nodes_mesh_nodes", {"zeros": in_channels, **node}
    yield "grid2mesh.embed_edges", "grid2mesh", "encoder_edges_grid2mesh", edge
    yield "grid2mesh.message", "grid2mesh", "processor_edges_0_grid2mesh", message
    yield "grid2mesh.update", "grid2mesh", "processor_nodes_0_mesh_nodes", update
    yield "grid_update.update", "grid2mesh", "processor_nodes_0_grid_nodes", {"node": width}
    yield "processor_0.embed_edges", "mesh", "encoder_edges_mesh", edge
    for step in range(config.gnn_msg_steps):
        yield f"processor_{step}.message", "mesh", f"processor_edges_{step}_mesh", message
        yield f"processor_{step}.update", "mesh", f"processor_nodes_{step}_mesh_nodes", update
    yield "mesh2grid.embed_edges", "mesh2grid", "encoder_edges_mesh2grid", edge
    yield "mesh2grid.message", "mesh2grid", "processor_edges_0_mesh2grid", message
    yield "output.update", "mesh2grid", "processor_nodes_0_grid_nodes", update
    yield "output.decode", "mesh2grid", "decoder_nodes_grid_nodes", {"node": width}
