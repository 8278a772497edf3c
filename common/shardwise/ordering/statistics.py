"""BatchNorm's running statistics, when every unit has a forward pass of its own."""

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from shardwise.distributed import traffic


class RunningStatistics:
    """Each unit updates them from where the step began, and the step ends with the mean of the results.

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
