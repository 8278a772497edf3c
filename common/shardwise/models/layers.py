"""A model as a sequence of layers, so that one definition serves the whole model and its pipeline stages."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from torch import Tensor, nn

from shardwise.errors import ShardwiseError
from shardwise.utils.seeding import derive_seed, forked_rng, seed_host


@dataclass(frozen=True)
class LayerPlan:
    """A layer that is not built yet.

    A layer takes tensors and returns a tuple of them, the next layer's arguments. The first takes the model's input
    and the last returns its output. Tensors between layers are (rows, batch, width) with one batch, width and dtype,
    and each of them depends on parameters and is needed by a later layer.
    """

    name: str
    """The prefix of its parameters' names, without dots."""
    build: Callable[[], nn.Module]
    cost: float
    """Estimated time of its forward and backward passes, relative to the other layers."""
    input_rows: tuple[int, ...] | None
    """The rows of each of its arguments; None for the first layer."""


class LayerStack(nn.Module):
    """Consecutive layers. Their parameters have the same names and initial values in any stack that holds them."""

    def __init__(self, plans: Sequence[LayerPlan], seed: int) -> None:
        super().__init__()
        with forked_rng():
            for plan in plans:
                seed_host(derive_seed(seed, plan.name))
                self.add_module(plan.name, plan.build())
        self._no_split_modules = sorted({type(layer).__name__ for layer in self.children()})

    def forward(self, *tensors: Tensor) -> Tensor | tuple[Tensor, ...]:
        for layer in self.children():
            tensors = layer(*tensors)
        return tensors[0] if len(tensors) == 1 else tensors


def balance(costs: Sequence[float], stages: int) -> list[range]:
    """Split the layers into consecutive, non-empty groups whose largest total cost is as small as it can be."""
    if not 1 <= stages <= len(costs):
        raise ShardwiseError(f"{len(costs)} layers can't form {stages} stages: use from 1 to {len(costs)}.")
    before = [0.0, *accumulate(costs)]
    # For each number of leading layers, the best way found to group them, with its largest total.
    best: dict[int, tuple[float, list[range]]] = {0: (0.0, [])}
    for stage in range(stages):
        best = {
            stop: min(
                (
                    (max(largest, before[stop] - before[start]), [*groups, range(start, stop)])
                    for start, (largest, groups) in best.items()
                    if start < stop
                ),
                key=lambda candidate: candidate[0],
            )
            for stop in range(stage + 1, len(costs) + 1)
        }
    return best[len(costs)][1]
