"""Averages the units' gradients and BatchNorm statistics over ranks, in place of DDP."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from shardwise.distributed import traffic
from shardwise.distributed.collectives import rank, ranks


class GradientSlices:
    """An all-reduce in two halves, between which each rank holds one slice of every unit's gradient.

    Gradients are flat float32 rows, with the parameters in the model's order.
    """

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
        """Sum the slices one by one, so that the sum has the same bits on any number of ranks."""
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


class RunningStatistics:
    """Averages BatchNorm's running statistics over units, each of which updates them from where the step began.

    Left alone, they would follow only the units that rank 0 happened to run.
    """

    def __init__(self, module: nn.Module) -> None:
        self._layers = [m for m in module.modules() if isinstance(m, _NormBase) and m.track_running_stats]
        self._start: Tensor | None = None
        if self._layers:
            module.register_forward_pre_hook(self._note_start)

    def _buffers(self) -> list[Tensor]:
        return [buffer for layer in self._layers for buffer in layer.buffers(recurse=False)]

    def _read(self) -> Tensor:
        return torch.cat([buffer.flatten().float() for buffer in self._buffers()])

    def _write(self, values: Tensor) -> None:
        buffers = self._buffers()
        for buffer, part in zip(buffers, values.split([buffer.numel() for buffer in buffers]), strict=True):
            buffer.copy_((part if buffer.is_floating_point() else part.round()).view_as(buffer))

    @torch.compiler.disable
    def _note_start(self, module: nn.Module, inputs: object) -> None:
        if self._start is None and module.training and torch.is_grad_enabled():
            self._start = self._read()
            self._change = torch.zeros_like(self._start)

    def end_unit(self, share: float) -> None:
        if self._start is not None:
            self._change.add_(self._read() - self._start, alpha=share)
            self._write(self._start)

    def end_step(self) -> None:
        if self._start is not None:
            traffic.all_reduce(self._change)
            self._write(self._start + self._change)
            self._start = None
