"""GraphCast's encoder, processor and decoder, as layers in the order that they run.

Latents are (nodes or edges, batch, width).
"""

from functools import partial
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwise.errors import ShardwiseError
from shardwise.kernels.chunks import chunk_count, in_chunks, recomputed, recomputing_once
from shardwise.kernels.graph.steps import EdgeEnds, Gathered, add_silu, edge_ends, linear_norm, linear_norm_sum
from shardwise.kernels.linear import linear
from shardwise.models.graphcast.graphs import EDGE_FEATURES, NODE_FEATURES, Graphs
from shardwise.options.models import GraphCastConfig

_MOST_CHUNKS = 256


class MLPOwner(nn.Module):
    """A layer that holds the parameters of its MLPs itself, since under ZeRO-3 it could not read those of a child.

    The parameters of an MLP are <mlp>_linear<k>_weight, <mlp>_linear<k>_bias, <mlp>_norm_weight, <mlp>_norm_bias.

    Where GraphCast concatenates inputs, each has its own part of the first weight, <mlp>_linear0_<input>_weight.
    So a node is multiplied once rather than for each of its edges, and what is static once rather than for each sample.
    """

    def __init__(self, config: GraphCastConfig) -> None:
        super().__init__()
        self.width, self.hidden_layers = config.latent_size, config.hidden_layers

    def add_mlp(self, mlp: str, inputs: dict[str, int], outputs: int | None = None) -> None:
        """Add an MLP that ends in a normalised latent or, given their number, in plain outputs."""
        for name, size in inputs.items():
            self._add_weight(f"{mlp}_linear0_{name}_weight", self.width, size, fan_in=sum(inputs.values()))
        self.register_parameter(f"{mlp}_linear0_bias", nn.Parameter(torch.zeros(self.width)))
        for index in range(1, self.hidden_layers + 1):
            size = outputs if outputs and index == self.hidden_layers else self.width
            self._add_weight(f"{mlp}_linear{index}_weight", size, self.width, fan_in=self.width)
            self.register_parameter(f"{mlp}_linear{index}_bias", nn.Parameter(torch.zeros(size)))
        if outputs is None:
            self.register_parameter(f"{mlp}_norm_weight", nn.Parameter(torch.ones(self.width)))
            self.register_parameter(f"{mlp}_norm_bias", nn.Parameter(torch.zeros(self.width)))

    def _add_weight(self, name: str, outputs: int, inputs: int, fan_in: int) -> None:
        weight = nn.init.trunc_normal_(torch.empty(outputs, inputs)) * fan_in**-0.5  # as Haiku initialises
        self.register_parameter(name, nn.Parameter(weight))

    def add_constants(self, **arrays: np.ndarray) -> None:
        for name, array in arrays.items():
            self.register_buffer(name, torch.tensor(array), persistent=False)

    def project(self, mlp: str, name: str, rows: Tensor, with_bias: bool = False) -> Tensor:
        """Return one input's term in the MLP's first linear layer."""
        weight = getattr(self, f"{mlp}_linear0_{name}_weight")
        return linear(rows, weight, getattr(self, f"{mlp}_linear0_bias") if with_bias else None)

    def last_hidden(self, mlp: str, *terms: Tensor | Gathered) -> Tensor:
        """Return the input of the MLP's last linear layer, from those terms."""
        hidden = add_silu(*terms)
        for index in range(1, self.hidden_layers):
            hidden = F.silu(linear(hidden, *self.weight_and_bias(f"{mlp}_linear{index}")))
        return hidden

    def weight_and_bias(self, prefix: str) -> tuple[Tensor, Tensor]:
        return getattr(self, f"{prefix}_weight"), getattr(self, f"{prefix}_bias")

    def last_parameters(self, mlp: str) -> tuple[Tensor, ...]:
        return *self.weight_and_bias(f"{mlp}_linear{self.hidden_layers}"), *self.weight_and_bias(f"{mlp}_norm")

    def finish(self, mlp: str, *terms: Tensor | Gathered, residual: Tensor | None = None) -> Tensor:
        """Return the MLP's normalised output from those terms, added to the residual."""
        return linear_norm(self.last_hidden(mlp, *terms), self.last_parameters(mlp), residual)

    def embed(self, mlp: str, features: Tensor) -> Tensor:
        """Return the latents of static (rows, features), with a batch of one."""
        return self.finish(mlp, self.project_features(mlp, features))

    def project_features(self, mlp: str, features: Tensor) -> Tensor:
        return self.project(mlp, "features", features[:, None], with_bias=True)

    def updated(self, nodes: Tensor, received: Tensor) -> Tensor:
        """Return the nodes after the MLP named "update" has seen the sums of their messages."""
        terms = self.project("update", "messages", received), self.project("update", "node", nodes, with_bias=True)
        return self.finish("update", *terms, residual=nodes)


class GridEmbedding(MLPOwner):
    """Embeds the inputs: (batch, grid nodes, channels) -> grid."""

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
        chunks = chunk_count(nodes, len(inputs), self.width, inputs)
        return (in_chunks(self._embed, chunks, inputs.transpose(0, 1), self.node_features),)

    def _embed(self, inputs: Tensor, features: Tensor) -> Tensor:
        static = self.project_features("embed", features)
        return self.finish("embed", self.project("embed", "channels", inputs), static)


class GridToMesh(MLPOwner):
    """The encoder's messages from the grid to the mesh: grid -> grid, mesh."""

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
        chunks = min(chunk_count(len(self.senders), grid.shape[1], self.width, grid), _MOST_CHUNKS)
        with recomputing_once(chunks):
            mesh = self.embed("embed_nodes", self.node_features)  # (mesh nodes, 1, width)
            receiving = self.project("message", "receiver", mesh, with_bias=True)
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
        """Return what the mesh receives from the grid nodes between two cuts."""
        run = slice(self._edge_cuts[start], self._edge_cuts[stop])
        senders = edge_ends(self.senders[run] - self._node_cuts[start], len(grid), is_sorted=True)
        receivers = edge_ends(self.receivers[run], len(receiving))
        static = self.project("message", "edge", self.embed("embed_edges", self.edge_features[run]))
        sending = Gathered(self.project("message", "sender", grid), senders)
        hidden = self.last_hidden("message", Gathered(receiving, receivers), static, sending)
        dtype = torch.promote_types(hidden.dtype, torch.float32)  # since the chunks' sums are added up
        return linear_norm_sum(hidden, self.last_parameters("message"), receivers, dtype)[0]


class GridUpdate(MLPOwner):
    """The encoder's update of the grid nodes: grid, mesh -> grid, mesh."""

    def __init__(self, config: GraphCastConfig) -> None:
        super().__init__(config)
        self.add_mlp("update", {"node": self.width})

    def forward(self, grid: Tensor, mesh: Tensor) -> tuple[Tensor, Tensor]:
        return in_chunks(self._update, chunk_count(len(grid), grid.shape[1], self.width, grid), grid), mesh

    def _update(self, grid: Tensor) -> Tensor:
        return self.finish("update", self.project("update", "node", grid, with_bias=True), residual=grid)


class ProcessorStep(MLPOwner):
    """One round of messages on the multi-mesh: grid, mesh, edges -> grid, mesh, edges.

    The first step embeds the edges itself, and the last drops them.
    """

    edge_features: Tensor
    senders: Tensor
    receivers: Tensor
    by_sender: Tensor
    sender_offsets: Tensor
    receiver_offsets: Tensor

    def __init__(self, config: GraphCastConfig, graphs: Graphs, step: int) -> None:
        super().__init__(config)
        self.is_last = step == config.gnn_msg_steps - 1
        if step == 0:
            self.add_mlp("embed_edges", {"features": EDGE_FEATURES})
            self.add_constants(edge_features=graphs.mesh.features)
        self.add_mlp("message", dict.fromkeys(("edge", "sender", "receiver"), self.width))
        self.add_mlp("update", dict.fromkeys(("node", "messages"), self.width))
        senders, receivers = graphs.mesh.senders, graphs.mesh.receivers
        by_sender, bounds = np.argsort(senders, kind="stable"), np.arange(len(graphs.mesh_features) + 1)
        self.add_constants(
            senders=senders,
            receivers=receivers,
            by_sender=by_sender,
            sender_offsets=np.searchsorted(senders[by_sender], bounds),
            receiver_offsets=np.searchsorted(receivers, bounds),
        )

    def forward(self, grid: Tensor, mesh: Tensor, edges: Tensor | None = None) -> tuple[Tensor, ...]:
        if edges is None:
            edges = self.embed("embed_edges", self.edge_features)
        # message = MLP(edge, sender, receiver); node += MLP(node, sum of its messages); edge += message
        senders = EdgeEnds(self.senders, len(mesh), self.by_sender, self.sender_offsets)
        receivers = EdgeEnds(self.receivers, len(mesh), None, self.receiver_offsets)
        hidden = self.last_hidden(
            "message",
            Gathered(self.project("message", "sender", mesh), senders),
            Gathered(self.project("message", "receiver", mesh, with_bias=True), receivers),
            self.project("message", "edge", edges),
        )
        residual = None if self.is_last else edges
        received, *new_edges = linear_norm_sum(hidden, self.last_parameters("message"), receivers, mesh.dtype, residual)
        return grid, self.updated(mesh, received), *new_edges


class MeshToGrid(MLPOwner):
    """The decoder's messages from the mesh: grid, mesh -> grid, the sum of each grid node's three messages."""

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
        chunks = chunk_count(self.senders.numel(), grid.shape[1], self.width, grid)
        return grid, in_chunks(received, chunks, grid, self.senders, self.edge_features)

    def _received(self, sending: Tensor, grid: Tensor, senders: Tensor, features: Tensor) -> Tensor:
        receiving = self.project("message", "receiver", grid)

        def add_corner(corner: int, received: Tensor | None) -> Tensor:
            static = self.project("message", "edge", self.embed("embed_edges", features[:, corner]))
            sent = Gathered(sending, EdgeEnds(senders[:, corner], len(sending)))
            return self.finish("message", sent, static, receiving, residual=received)

        return add_corner(2, add_corner(1, add_corner(0, None)))


class GridOutput(MLPOwner):
    """The decoder's update and output: grid, the sums of its messages -> (batch, grid nodes, channels)."""

    def __init__(self, config: GraphCastConfig, channels: int) -> None:
        super().__init__(config)
        self.add_mlp("update", dict.fromkeys(("node", "messages"), self.width))
        self.add_mlp("decode", {"node": self.width}, outputs=channels)

    def forward(self, grid: Tensor, received: Tensor) -> tuple[Tensor]:
        outputs = in_chunks(self._decode, chunk_count(len(grid), grid.shape[1], self.width, grid), grid, received)
        return (outputs.transpose(0, 1).clone(memory_format=torch.contiguous_format),)

    def _decode(self, grid: Tensor, received: Tensor) -> Tensor:
        term = self.project("decode", "node", self.updated(grid, received), with_bias=True)
        return linear(self.last_hidden("decode", term), *self.weight_and_bias(f"decode_linear{self.hidden_layers}"))
