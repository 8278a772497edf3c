"""GraphCast's layers, in the order that they run. Latents are (nodes or edges, batch, width)."""

from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from shardwise.errors import ShardwiseError
from shardwise.models.graphcast.chunks import chunk_count, in_chunks, recomputed
from shardwise.models.graphcast.graphs import EDGE_FEATURES, NODE_FEATURES, Graphs
from shardwise.models.graphcast.mlps import MLPOwner
from shardwise.models.graphcast.operations import sum_by_receiver
from shardwise.options.graphcast import GraphCastConfig

_MOST_CHUNKS = 256


class GridEmbedding(MLPOwner):
    """(batch, grid nodes, channels) -> grid"""

    node_features: Tensor

    def __init__(self, config: GraphCastConfig, graphs: Graphs, channels: int) -> None:
        super().__init__(config)
        self.channels = channels
        self.add_mlp("embed", {"channels": channels, "features": NODE_FEATURES})
        self.add_constants(node_features=graphs.grid_features)

    def forward(self, inputs: Tensor) -> tuple[Tensor]:
        nodes = len(self.node_features)
        if inputs.shape[1:] != (nodes, self.channels):
            raise ShardwiseError(
                f"This GraphCast takes (batch, {nodes} grid nodes, {self.channels} channels), "
                f"not {tuple(inputs.shape)}."
            )
        chunks = chunk_count(nodes, len(inputs), self.width)
        return (in_chunks(self._embed, chunks, inputs.transpose(0, 1), self.node_features),)

    def _embed(self, inputs: Tensor, features: Tensor) -> Tensor:
        static = self.project_features("embed", features)
        return self.finish("embed", self.project("embed", "channels", inputs) + static)


class GridToMesh(MLPOwner):
    """grid -> grid, mesh"""

    node_features: Tensor
    edge_features: Tensor
    senders: Tensor
    receivers: Tensor

    def __init__(self, config: GraphCastConfig, graphs: Graphs) -> None:
        super().__init__(config)
        self.add_mlp("embed_nodes", {"features": NODE_FEATURES})  # the original's other inputs here are zeros
        self.add_mlp("embed_edges", {"features": EDGE_FEATURES})
        self.add_mlp("message", dict.fromkeys(("edge", "sender", "receiver"), self.width))
        self.add_mlp("update", dict.fromkeys(("node", "messages"), self.width))
        # By sender, so that a run of edges reads a run of the grid, and only the far smaller mesh is needed whole.
        edges = graphs.grid2mesh
        order = np.argsort(edges.senders, kind="stable")
        senders = edges.senders[order]
        self.add_constants(
            node_features=graphs.mesh_features,
            edge_features=edges.features[order],
            senders=senders,
            receivers=edges.receivers[order],
        )
        nodes = np.linspace(0, len(graphs.grid_features), _MOST_CHUNKS + 1).astype(int)
        self._node_cuts, self._edge_cuts = nodes.tolist(), np.searchsorted(senders, nodes).tolist()

    def forward(self, grid: Tensor) -> tuple[Tensor, Tensor]:
        mesh = self.embed("embed_nodes", self.node_features)
        receiving = self.project("message", "receiver", mesh, with_bias=True)
        chunks = min(chunk_count(len(self.senders), *grid.shape[1:]), _MOST_CHUNKS)
        if chunks <= 1:
            received = self._received(0, _MOST_CHUNKS, grid, receiving)
        else:
            spans = list(pairwise(index * _MOST_CHUNKS // chunks for index in range(chunks + 1)))
            pieces = grid.split([self._node_cuts[stop] - self._node_cuts[start] for start, stop in spans])
            received = sum(  # type: ignore[assignment]
                recomputed(partial(self._received, *span), piece, receiving)
                for span, piece in zip(spans, pieces, strict=True)
            )
        return grid, self.updated(mesh, received.to(grid.dtype))

    def _received(self, start: int, stop: int, grid: Tensor, receiving: Tensor) -> Tensor:
        """What the mesh receives from the grid nodes between two cuts."""
        run = slice(self._edge_cuts[start], self._edge_cuts[stop])
        senders, receivers = self.senders[run] - self._node_cuts[start], self.receivers[run]
        edges = self.embed("embed_edges", self.edge_features[run])
        static = receiving.index_select(0, receivers).add_(self.project("message", "edge", edges))
        hidden = self.project("message", "sender", grid).index_select(0, senders).add_(static)
        return sum_by_receiver(self.finish("message", hidden), receivers, len(receiving))


class GridUpdate(MLPOwner):
    """grid, mesh -> grid, mesh"""

    def __init__(self, config: GraphCastConfig) -> None:
        super().__init__(config)
        self.add_mlp("update", {"node": self.width})

    def forward(self, grid: Tensor, mesh: Tensor) -> tuple[Tensor, Tensor]:
        return in_chunks(self._update, chunk_count(*grid.shape), grid), mesh

    def _update(self, grid: Tensor) -> Tensor:
        return grid + self.finish("update", self.project("update", "node", grid, with_bias=True))


class ProcessorStep(MLPOwner):
    """grid, mesh, edges -> grid, mesh, edges. The first step embeds the edges itself, and the last drops them."""

    edge_features: Tensor
    senders: Tensor
    receivers: Tensor

    def __init__(self, config: GraphCastConfig, graphs: Graphs, step: int) -> None:
        super().__init__(config)
        self.is_last = step == config.gnn_msg_steps - 1
        if step == 0:
            self.add_mlp("embed_edges", {"features": EDGE_FEATURES})
            self.add_constants(edge_features=graphs.mesh.features)
        self.add_mlp("message", dict.fromkeys(("edge", "sender", "receiver"), self.width))
        self.add_mlp("update", dict.fromkeys(("node", "messages"), self.width))
        self.add_constants(senders=graphs.mesh.senders, receivers=graphs.mesh.receivers)

    def forward(self, grid: Tensor, mesh: Tensor, edges: Tensor | None = None) -> tuple[Tensor, ...]:
        if edges is None:
            edges = self.embed("embed_edges", self.edge_features)
        hidden = self.project("message", "sender", mesh).index_select(0, self.senders)
        hidden += self.project("message", "receiver", mesh, with_bias=True).index_select(0, self.receivers)
        hidden += self.project("message", "edge", edges)
        messages = self.finish("message", hidden)
        mesh = self.updated(mesh, sum_by_receiver(messages, self.receivers, len(mesh)).to(mesh.dtype))
        return (grid, mesh) if self.is_last else (grid, mesh, edges + messages)


class MeshToGrid(MLPOwner):
    """grid, mesh -> grid, the sum of each grid node's three messages"""

    edge_features: Tensor
    senders: Tensor

    def __init__(self, config: GraphCastConfig, graphs: Graphs) -> None:
        super().__init__(config)
        self.add_mlp("embed_edges", {"features": EDGE_FEATURES})
        self.add_mlp("message", dict.fromkeys(("edge", "sender", "receiver"), self.width))
        edges = graphs.mesh2grid
        self.add_constants(
            edge_features=edges.features.reshape(-1, 3, EDGE_FEATURES), senders=edges.senders.reshape(-1, 3)
        )

    def forward(self, grid: Tensor, mesh: Tensor) -> tuple[Tensor, Tensor]:
        received = partial(self._received, self.project("message", "sender", mesh, with_bias=True))
        chunks = chunk_count(self.senders.numel(), *grid.shape[1:])
        return grid, in_chunks(received, chunks, grid, self.senders, self.edge_features)

    def _received(self, sending: Tensor, grid: Tensor, senders: Tensor, features: Tensor) -> Tensor:
        receiving = self.project("message", "receiver", grid)

        def from_corner(corner: int) -> Tensor:
            static = self.project("message", "edge", self.embed("embed_edges", features[:, corner]))
            hidden = sending.index_select(0, senders[:, corner]).add_(static).add_(receiving)
            return self.finish("message", hidden)

        return from_corner(0) + from_corner(1) + from_corner(2)


class GridOutput(MLPOwner):
    """grid, the sums of its messages -> (batch, grid nodes, channels)"""

    def __init__(self, config: GraphCastConfig, channels: int) -> None:
        super().__init__(config)
        self.add_mlp("update", dict.fromkeys(("node", "messages"), self.width))
        self.add_mlp("decode", {"node": self.width}, outputs=channels)

    def forward(self, grid: Tensor, received: Tensor) -> tuple[Tensor]:
        outputs = in_chunks(self._decode, chunk_count(*grid.shape), grid, received)
        return (outputs.transpose(0, 1).clone(memory_format=torch.contiguous_format),)

    def _decode(self, grid: Tensor, received: Tensor) -> Tensor:
        return self.finish("decode", self.project("decode", "node", self.updated(grid, received), with_bias=True))
