"""An all-reduce in its two halves. Between them, each rank holds one slice of every unit's gradient."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn

from shardwise.distributed import traffic
from shardwise.distributed.collectives import rank, ranks


class GradientSlices:
    """Gradients are flat float32 rows, with the parameters in the model's order."""

    def __init__(self, module: nn.Module) -> None:
        self.parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self._sizes = [parameter.numel() for parameter in self.parameters.values()]
        self.size = sum(self._sizes)
        self.device = next(iter(self.parameters.values())).device
        self._slices = [slice(*ends) for ends in pairwise(self.size * r // ranks() for r in range(ranks() + 1))]
        self.own = self._slices[rank()]
        self._peers = [peer for peer in range(ranks()) if peer != rank()]
        self._mean = self.new_rows(1)[0]

    def new_rows(self, count: int) -> Tensor:
        return torch.empty(count, self.size, dtype=torch.float32, device=self.device)

    def fill(self, rows: Tensor, gradients: Sequence[Tensor | None], factor: float | Tensor) -> None:
        """Write each parameter's gradient, times the factor, into one row or, with a leading axis, into several."""
        for part, gradient in zip(rows.split(self._sizes, dim=-1), gradients, strict=True):
            if gradient is None:
                part.zero_()
            else:
                torch.mul(gradient.reshape(part.shape), factor, out=part)

    def scatter(self, rows: Tensor, counts: Sequence[int]) -> list[Tensor]:
        """Trade this rank's rows for its slice of all ranks' rows, in rank order. `counts` are the rows of each."""
        mine = rows[:, self.own]
        received = {peer: mine.new_empty(counts[peer], mine.shape[1]) for peer in self._peers}
        traffic.exchange({peer: rows[:, self._slices[peer]].contiguous() for peer in self._peers}, received)
        return [row for source in range(ranks()) for row in received.get(source, mine)]

    def add_up(self, slices: Sequence[Tensor], factor: float) -> None:
        """One by one, so that the sum has the same bits on any number of ranks."""
        total = torch.mul(slices[0], factor, out=self._mean[self.own])
        for part in slices[1:]:
            total.add_(part, alpha=factor)

    def gather(self) -> None:
        """Join the ranks' sums, and make them the parameters' gradients."""
        traffic.exchange(
            dict.fromkeys(self._peers, self._mean[self.own]),
            {peer: self._mean[self._slices[peer]] for peer in self._peers},
        )
        ends = pairwise(accumulate(self._sizes, initial=0))
        for parameter, (start, end) in zip(self.parameters.values(), ends, strict=True):
            gradient = self._mean[start:end].view_as(parameter)
            # Fused optimizers take a gradient to be laid out as its parameter is.
            fits = gradient.stride() == parameter.stride() and gradient.dtype == parameter.dtype
            parameter.grad = gradient if fits else torch.empty_like(parameter).copy_(gradient)
