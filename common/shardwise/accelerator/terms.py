"""Finds the summands of a loss in its autograd graph, and what each is a mean or a sum over."""

from dataclasses import dataclass, field
from math import prod
from typing import Any

import torch
from torch import Tensor

from shardwise.utils.autograd import children_of

_MEAN, _SUM = 1, 2  # torch's codes for a loss function's reduction
_LINEAR = ("Add", "Sub", "Rsub", "Neg", "Mul", "Div", "ToCopy", "Clone", "View", "Squeeze", "Unsqueeze", "Alias")
_NONLINEAR = ("Sqrt", "Rsqrt", "Log", "Log1P", "Log10", "Log2", "Exp", "Pow", "Reciprocal")
_STATISTICS = ("LinalgVectorNorm", "Std", "Var", "Max", "Min", "Median")
_SELECTING = {"Index", "MaskedSelect", "IndexSelect"}
_MASKING = {*_SELECTING, "Mul", "Where", "MaskedFill", "NllLoss", "NllLoss2D"}
_ON_WEIGHTS = {
    *_LINEAR,
    *_NONLINEAR,
    *_STATISTICS,
    "Abs",
    "Sum",
    "Mean",
    "Stack",
    "Cat",
    "Mm",
    "T",
    "Permute",
    "Transpose",
}
_ON_WEIGHTS.add("torch::autograd::AccumulateGrad")


@dataclass(frozen=True)
class Quotient:
    """Sums divided by a number, which may be the rank's own count or a constant."""

    node: Any
    divisor: Tensor
    sums: list[Any]
    scale: float
    """What the loss multiplies it by."""

    def own_counts(self) -> set[float]:
        """Return the counts that the summed tensors suggest."""
        shapes = [_shape_of(node) for node in self.sums]
        return {prod(shape[:axes]) for shape in shapes for axes in range(1, len(shape) + 1)} | {self.targets()}

    def targets(self) -> float:
        """Return the labels that are not ignored, or 0 if no sum is one of cross-entropy."""
        return next((float(n._saved_total_weight) for n in self.sums if _kind(n).startswith("NllLoss")), 0.0)

    def is_masked(self) -> bool:
        """Return whether some of what is summed may not count."""
        return any(_kinds_below(node, 2) & (_MASKING if _kind(node) == "Sum" else _SELECTING) for node in self.sums)


@dataclass
class Terms:
    """The summands of a loss. Those that are not listed count as means over the samples."""

    counted: list[tuple[Any, Tensor]] = field(default_factory=list)
    """Means over a number of targets of their own, each with that number."""
    quotients: list[Quotient] = field(default_factory=list)
    sums: list[Any] = field(default_factory=list)
    others: int = 0
    couples_samples: bool = False
    """Whether a term is no linear function of the means and sums in it."""
    is_compiled: bool = False
    """Whether a term comes out of compiled code, which hides what it is."""

    @property
    def has_means(self) -> bool:
        return bool(self.counted or self.quotients or self.others)

    @property
    def summed_losses(self) -> list[Any]:
        """The sums that are loss functions with reduction="sum"."""
        return [node for node in self.sums if _kind(node) != "Sum"]

    def has_sum_over(self, rows: int) -> bool:
        """Return whether a sum may run over the samples. One of means, as over a vector of them, need not."""
        return any(_shape_of(node)[:1] == (rows,) or "Mean" not in _kinds_below(node, 4) for node in self.sums)

    def is_one_for_each(self, rows: int) -> bool:
        """Return whether the counted terms come from a loop over the samples."""
        nodes = [node for node, _ in self.counted] + [node for term in self.quotients for node in term.sums]
        return len(nodes) == rows and all(_takes_a_row(node, 4) for node in nodes)

    def collect(self, root: Any, scale: float = 1.0) -> "Terms":
        nodes = [root]
        while nodes:
            if _only_passes_on(node := nodes.pop()):
                nodes += reversed(children_of(node))
            else:
                self._collect_term(node, scale)
        return self

    def _collect_term(self, node: Any, scale: float) -> None:
        kind, children = _kind(node), children_of(node)
        reduction = getattr(node, "_saved_reduction", _MEAN if node.name() == "MeanBackward0" else None)
        if kind in ("Mul", "Div"):
            self._collect_product(node, scale)
        elif kind.startswith("NllLoss") and reduction == _MEAN:
            self.counted.append((node, node._saved_total_weight))
        elif reduction == _MEAN and _kinds_below(node, 4) & _SELECTING and (shape := _shape_of(node)):
            self.counted.append((node, torch.tensor(prod(shape), device="cpu")))
        elif (reduction == _SUM or node.name() == "SumBackward0") and not _is_penalty(node):
            self.sums.append(node)
        else:
            self.others += 1
            self.is_compiled |= kind == "CompiledFunction"
            self.couples_samples |= kind in _NONLINEAR and _reduces_samples(children[0])
            self.couples_samples |= kind in _STATISTICS and not all(map(_is_penalty, children))

    def _collect_product(self, node: Any, scale: float) -> None:
        left, right = (*(child for child, _ in node.next_functions), None)[:2]
        if left is not None and right is not None:  # as by a learnt weight
            self.couples_samples |= _reduces_samples(right) and (_kind(node) == "Div" or _reduces_samples(left))
            self.collect(left, scale).collect(right, scale)
            return
        inner = right if left is None else left
        number = torch.as_tensor(node._saved_self if left is None else node._saved_other)
        below = Terms().collect(inner, scale * float(number) if _kind(node) == "Mul" and number.is_cpu else scale)
        if below.sums and not below.has_means and (_kind(node) == "Div" or below.summed_losses):
            self.quotients.append(Quotient(node, number if _kind(node) == "Div" else 1 / number, below.sums, scale))
            return
        for name, found in vars(below).items():
            setattr(self, name, found | getattr(self, name) if isinstance(found, bool) else getattr(self, name) + found)


def _kind(node: Any) -> str:
    return node.name().partition("Backward")[0]


def _only_passes_on(node: Any) -> bool:
    """Return whether a node adds up scalars or hands one on, as those that ZeRO-3 puts around a module do."""
    if node.name() in ("SumBackward0", "MeanBackward0"):
        shape = _shape_of(node)
        return not shape or (len(shape) == 1 and _kind(children_of(node)[0]) == "Stack")
    return (
        _kind(node) in (*_LINEAR, "Stack") and _kind(node) not in ("Mul", "Div")
    ) or "BackwardFunction" in node.name()


def _shape_of(node: Any) -> tuple[int, ...]:
    """Return the shape of what a sum, a mean or a loss function reduces."""
    if hasattr(type(node), "_saved_self_sym_sizes"):
        return tuple(node._saved_self_sym_sizes)
    return tuple(node._saved_target.shape) if hasattr(type(node), "_saved_target") else ()


def _kinds_below(node: Any, depth: int) -> set[str]:
    children = children_of(node) if depth else []
    return {kind for child in children for kind in (_kind(child), *_kinds_below(child, depth - 1))}


def _takes_a_row(node: Any, depth: int) -> bool:
    if _kind(node) in ("Unbind", "Select"):
        return node._saved_dim == 0
    return depth > 0 and any(_takes_a_row(child, depth - 1) for child in children_of(node))


def _is_penalty(node: Any) -> bool:
    """Return whether a node is computed from weights alone."""
    return _kind(node) in _ON_WEIGHTS and _kinds_below(node, 6) <= _ON_WEIGHTS


def _reduces_samples(node: Any) -> bool:
    if _kind(node) in (*_LINEAR, *_NONLINEAR) or "BackwardFunction" in node.name():
        return any(map(_reduces_samples, children_of(node)))
    is_reduction = node.name() in ("SumBackward0", "MeanBackward0") or bool(getattr(node, "_saved_reduction", 0))
    return is_reduction and not _is_penalty(node)
