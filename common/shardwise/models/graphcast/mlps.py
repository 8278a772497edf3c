"""A layer that holds the parameters of its MLPs itself, since under ZeRO-3 it could not read those of a child."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwise.models.graphcast.operations import linear
from shardwise.options.graphcast import GraphCastConfig


class MLPOwner(nn.Module):
    """The parameters of an MLP are <mlp>_linear<k>_weight, <mlp>_linear<k>_bias, <mlp>_norm_weight, <mlp>_norm_bias.

    Where GraphCast concatenates inputs, each has its own part of the first weight, <mlp>_linear0_<input>_weight.
    So a node is multiplied once rather than for each of its edges, and what is static once rather than for each sample.
    """

    def __init__(self, config: GraphCastConfig) -> None:
        super().__init__()
        self.width, self.hidden_layers = config.latent_size, config.hidden_layers

    def add_mlp(self, mlp: str, inputs: dict[str, int], outputs: int | None = None) -> None:
        """An MLP that ends in a normalised latent or, given their number, in plain outputs."""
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
        """One input's term in the MLP's first linear layer."""
        weight = getattr(self, f"{mlp}_linear0_{name}_weight")
        return linear(rows, weight, getattr(self, f"{mlp}_linear0_bias") if with_bias else None)

    def finish(self, mlp: str, hidden: Tensor) -> Tensor:
        """The MLP's output, from the sum of those terms."""
        for index in range(1, self.hidden_layers + 1):
            prefix = f"{mlp}_linear{index}"
            hidden = linear(F.silu(hidden), getattr(self, f"{prefix}_weight"), getattr(self, f"{prefix}_bias"))
        if not hasattr(self, f"{mlp}_norm_weight"):
            return hidden
        weight, bias = getattr(self, f"{mlp}_norm_weight"), getattr(self, f"{mlp}_norm_bias")
        # In low precision, the CPU kernel's sums for these two gradients stall after a few hundred rows.
        return F.layer_norm(hidden.float(), weight.shape, weight.float(), bias.float()).to(hidden.dtype)

    def embed(self, mlp: str, features: Tensor) -> Tensor:
        """The latents of static (rows, features), with a batch of one."""
        return self.finish(mlp, self.project_features(mlp, features))

    def project_features(self, mlp: str, features: Tensor) -> Tensor:
        return self.project(mlp, "features", features[:, None], with_bias=True)

    def updated(self, nodes: Tensor, received: Tensor) -> Tensor:
        """Nodes after the MLP named "update" has seen the sums of their messages."""
        hidden = self.project("update", "messages", received) + self.project("update", "node", nodes, with_bias=True)
        return nodes + self.finish("update", hidden)
