"""DistributedDataParallel."""

import os
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from accelerate import DistributedDataParallelKwargs
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from shardwise.backends.base import Backend
from shardwise.distributed import traffic
from shardwise.distributed.compression import unchanged


class DDP(Backend):
    """Trains a whole copy of the model on each rank, and averages gradients through a `Reducer`."""

    name = "ddp"
    model: DistributedDataParallel

    def start(self, precision: str) -> dict[str, Any]:
        # DDP lays its buckets out anew after the first step. Among three or more ranks that changes the order of the
        # sums, so a resumed run would round differently. Looking for unused parameters is what keeps the layout fixed.
        fixed_buckets = self.on_cpu and int(os.environ["WORLD_SIZE"]) > 2
        handler = DistributedDataParallelKwargs(gradient_as_bucket_view=True, find_unused_parameters=fixed_buckets)
        # Without cpu=True, Accelerate leaves CPU ranks as independent copies that each think they are alone.
        return {"cpu": self.on_cpu, "kwargs_handlers": [handler]}

    def after_prepare(self, model: nn.Module, optimizer: AcceleratedOptimizer) -> None:
        super().after_prepare(model, optimizer)
        norms = [layer for layer in self.module.modules() if isinstance(layer, _BatchNorm)]
        agreed = {buffer for norm in norms for buffer in norm.buffers() if self.accelerator.syncs_batchnorm}
        # Buffers that are not saved are constants, such as GraphCast's graphs, and need not be sent at every step.
        self.model.broadcast_buffers = any(self.module.get_buffer(name) not in agreed for name in self.buffer_names)
        is_sender = self.model.broadcast_buffers and dist.get_rank() == 0 and dist.get_world_size() > 1
        self._broadcast_bytes = sum(buffer.nbytes for buffer in self.module.buffers()) if is_sender else 0
        self.reducer.attach(self.module, self.current_loss_scale)
        self.model.register_comm_hook(None, self._average)

    def _average(self, state: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        if not self.accelerator.sync_gradients:  # a script may accumulate without `accumulate`
            return unchanged(bucket)
        if bucket.is_last():  # until now, sending has overlapped the backward pass
            self.accelerator.clock.enter("communication")
            traffic.count(self._broadcast_bytes)
        return self.reducer.reduce(bucket)

    def backward(self, loss: Tensor, is_last: bool, **kwargs: Any) -> None:
        with self.accelerator.clock.during("forward_backward"):
            super().backward(loss, is_last, **kwargs)

    def _is_wrapped(self) -> bool:
        return isinstance(self.model, DistributedDataParallel)

    def accumulating(self) -> AbstractContextManager[Any]:
        return self.model.no_sync()
