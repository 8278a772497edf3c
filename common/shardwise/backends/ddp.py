"""Data parallelism: every rank holds the whole model, and gradients are averaged in buckets."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from shardwise.backends.base import Backend
from shardwise.distributed.averaging import GradientAverager


class DDP(Backend):
    """Averages gradients as DistributedDataParallel does, without wrapping the model.

    The wrapper ties each backward pass to one forward pass and one fixed set of parameters. Several models, unused
    parameters and layers that are unfrozen later fit neither.
    """

    name = "ddp"

    def forget(self) -> None:
        super().forget()
        self._averager = GradientAverager()
        self._replicated: dict[str, Tensor] = {}
        self._is_unreduced = False

    def _place(self, module: nn.Module, blocks: list[nn.Module], to_device: bool) -> None:
        super()._place(module, blocks, to_device)
        self._copy_from_rank_0(chain(module.parameters(), module.buffers()))
        self._replicate(module.parameters(), module)

    def _place_extra(self, parameter: Tensor) -> None:
        self._copy_from_rank_0([parameter])
        self._replicate([parameter])

    def _copy_from_rank_0(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            on_device = tensor.data.to(self.accelerator.device).contiguous()
            dist.broadcast(on_device, src=0)
            tensor.data.copy_(on_device)  # a graph may hold it already

    def _replicate(self, parameters: Iterable[Tensor], module: nn.Module | None = None) -> None:
        self._replicated |= {self.names[parameter]: parameter for parameter in parameters}
        layers = module.modules() if module is not None else ()
        sparse = [
            layer.weight for layer in layers if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse
        ]
        self._averager.follow(self._replicated, sparse, self.reducer, self.accelerator)

    def replicated_parameters(self) -> dict[str, Tensor]:
        return self._replicated

    def complete_gradients(self) -> None:
        sorting = self.accelerator.sorting
        if self._is_unreduced and not (sorting and sorting.takes_gradients):
            with self._averager.backward_pass(True, self.current_loss_scale):
                self._is_unreduced = False

    def backward(self, loss: Tensor, synchronise: bool, **kwargs: Any) -> None:
        with self._averager.backward_pass(synchronise, self.current_loss_scale):
            super().backward(loss, synchronise, **kwargs)
        self._is_unreduced = not synchronise
