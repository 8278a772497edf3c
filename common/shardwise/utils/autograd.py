"""Reads the autograd graph of a loss."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor


def children_of(node: Any) -> list[Any]:
    return [child for child, _ in node.next_functions if child is not None]


def nodes_of(loss: Tensor) -> Iterator[Any]:
    """Yield each node of the graph once."""
    seen, nodes = set(), [loss.grad_fn] if loss.grad_fn else []
    while nodes:
        yield (node := nodes.pop())
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                nodes.append(child)


def leaves_of(loss: Tensor) -> set[Tensor] | None:
    """Return the tensors that a backward pass gives gradients to; None if reentrant checkpointing hides some."""
    kinds = [(type(node).__name__, node) for node in nodes_of(loss)]
    if any(kind == "CheckpointFunctionBackward" for kind, _ in kinds):
        return None
    return {node.variable for kind, node in kinds if kind == "AccumulateGrad"}
