"""DistributedDataParallel."""

import os
from contextlib import AbstractContextManager
from typing import Any

from accelerate import DistributedDataParallelKwargs
from torch.nn.parallel import DistributedDataParallel

from shardwise.backends.base import Backend


class DDP(Backend):
    name = "ddp"
    model: DistributedDataParallel

    def start(self, precision: str) -> dict[str, Any]:
        # DDP lays its buckets out anew after the first step. Among three or more ranks that changes the order of the
        # sums, so a resumed run would round differently. Looking for unused parameters is what keeps the layout fixed.
        fixed_buckets = self.on_cpu and int(os.environ["WORLD_SIZE"]) > 2
        handler = DistributedDataParallelKwargs(gradient_as_bucket_view=True, find_unused_parameters=fixed_buckets)
        # Without cpu=True, Accelerate leaves CPU ranks as independent copies that each think they are alone.
        return {"cpu": self.on_cpu, "kwargs_handlers": [handler]}

    def _is_wrapped(self) -> bool:
        return isinstance(self.model, DistributedDataParallel)

    def accumulating(self) -> AbstractContextManager[Any]:
        return self.model.no_sync()
