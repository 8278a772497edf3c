"""GraphCast written plainly with stock parts: the benchmark's baseline, and what the tests hold the fast form to."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from shardwise.models.graphcast import GraphCastConfig
from shardwise.models.graphcast.graphs import Edges, Graphs

# The inputs of MLPs, in the order that they are concatenated.
_INPUTS = ("channels", "features", "edge", "sender", "receiver", "node", "messages")


def mlp(config: GraphCastConfig, inputs: int, outputs: int | None = None) -> nn.Sequential:
    width = config.latent_size
    layers: list[nn.Module] = []
    for size in [inputs] + [width] * (config.hidden_layers - 1):
        layers += nn.Linear(size, width), nn.SiLU()
    if outputs:
        return nn.Sequential(*layers, nn.Linear(width, outputs))
    return nn.Sequential(*layers, nn.Linear(width, width), nn.LayerNorm(width))


class Graph(nn.Module):
    senders: Tensor
    receivers: Tensor
    features: Tensor

    def __init__(self, config: GraphCastConfig, edges: Edges) -> None:
        super().__init__()
        self.embed = mlp(config, 4)
        for name, array in vars(edges).items():
            self.register_buffer(name, torch.tensor(array), persistent=False)

    def forward(self, batch: int) -> Tensor:
        return self.embed(self.features)[:, None].expand(-1, batch, -1)


class Interaction(nn.Module):
    def __init__(self, config: GraphCastConfig) -> None:
        super().__init__()
        self.message = mlp(config, 3 * config.latent_size)
        self.update = mlp(config, 2 * config.latent_size)

    def forward(self, graph: Graph, edges: Tensor, source: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """The messages and the updated targets."""
        ends = source.index_select(0, graph.senders), target.index_select(0, graph.receivers)
        messages = self.message(torch.cat([edges, *ends], dim=-1))
        received = messages.new_zeros(target.shape).index_add_(0, graph.receivers, messages)
        return messages, target + self.update(torch.cat([target, received], dim=-1))


class StockGraphCast(nn.Module):
    """(batch, grid nodes, in_channels) -> (batch, grid nodes, out_channels)"""

    grid_features: Tensor
    mesh_features: Tensor

    def __init__(self, config: GraphCastConfig, graphs: Graphs, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.register_buffer("grid_features", torch.tensor(graphs.grid_features), persistent=False)
        self.register_buffer("mesh_features", torch.tensor(graphs.mesh_features), persistent=False)
        self.grid2mesh = Graph(config, graphs.grid2mesh)
        self.mesh = Graph(config, graphs.mesh)
        self.mesh2grid = Graph(config, graphs.mesh2grid)
        self.embed_grid = mlp(config, in_channels + 3)
        self.embed_mesh = mlp(config, 3)
        self.encoder = Interaction(config)
        self.update_grid = mlp(config, config.latent_size)
        self.processor = nn.ModuleList(Interaction(config) for _ in range(config.gnn_msg_steps))
        self.decoder = Interaction(config)
        self.decode = mlp(config, config.latent_size, out_channels)

    def forward(self, inputs: Tensor) -> Tensor:
        batch = len(inputs)
        features = self.grid_features[:, None].expand(-1, batch, -1)
        grid = self.embed_grid(torch.cat([inputs.transpose(0, 1), features], dim=-1))
        mesh = self.embed_mesh(self.mesh_features)[:, None].expand(-1, batch, -1)
        _, mesh = self.encoder(self.grid2mesh, self.grid2mesh(batch), grid, mesh)
        grid = grid + self.update_grid(grid)
        edges = self.mesh(batch)
        for step in self.processor:
            messages, mesh = step(self.mesh, edges, mesh, mesh)
            edges = edges + messages
        _, grid = self.decoder(self.mesh2grid, self.mesh2grid(batch), mesh, grid)
        return self.decode(grid).transpose(0, 1)


def stock_layout(stock: StockGraphCast, ours: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Shardwise's parameters, or their gradients, under the names and in the shapes of `stock`'s."""
    mlps = {
        "embed_grid": "grid_embedding.embed",
        "embed_mesh": "grid2mesh.embed_nodes",
        "grid2mesh.embed": "grid2mesh.embed_edges",
        "encoder.message": "grid2mesh.message",
        "encoder.update": "grid2mesh.update",
        "update_grid": "grid_update.update",
        "mesh.embed": "processor_0.embed_edges",
        "mesh2grid.embed": "mesh2grid.embed_edges",
        "decoder.message": "mesh2grid.message",
        "decoder.update": "output.update",
        "decode": "output.decode",
    }
    for step in range(len(stock.processor)):
        mlps |= {f"processor.{step}.{part}": f"processor_{step}.{part}" for part in ("message", "update")}
    converted = {}
    for name, _ in stock.named_parameters():
        owner, index, kind = name.rsplit(".", 2)
        is_norm = isinstance(stock.get_submodule(f"{owner}.{index}"), nn.LayerNorm)
        prefix = f"{mlps[owner]}_norm" if is_norm else f"{mlps[owner]}_linear{int(index) // 2}"
        parts = [f"{prefix}_{kind}", *(f"{prefix}_{part}_{kind}" for part in _INPUTS)]
        converted[name] = torch.cat([ours[part] for part in parts if part in ours], dim=-1)
    return converted


def load_shardwise_weights(stock: StockGraphCast, model: nn.Module) -> None:
    stock.load_state_dict(stock_layout(stock, model.state_dict()))
