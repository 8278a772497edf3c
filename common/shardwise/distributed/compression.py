"""How DDP averages gradients over ranks: whole, or compressed. Each way is a communication hook."""

from collections.abc import Callable, Mapping
from typing import Any, get_args

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.futures import Future

from shardwise.config import BackendOptions
from shardwise.distributed import traffic
from shardwise.distributed.collectives import ranks
from shardwise.distributed.powersgd import PowerSGD
from shardwise.errors import ShardwiseError
from shardwise.launch.settings import DTYPES

COMPRESSIONS = get_args(BackendOptions.__annotations__["compression"])


class Reducer:
    """Averages gradients as DDP does, but counts the bytes, and can send them in a narrower dtype."""

    def __init__(self, sent_as: torch.dtype | None = None) -> None:
        self._sent_as = sent_as

    def attach(self, module: nn.Module, loss_scale: Callable[[], float]) -> None:
        """Set up for a model, once it is on its device."""

    def reduce(self, bucket: dist.GradBucket) -> Future[Tensor]:
        """Start averaging a bucket over the ranks."""
        gradients = bucket.buffer()
        sent = gradients.div_(ranks()).to(self._sent_as or gradients.dtype)
        if work := traffic.all_reduce(sent, async_op=True):
            return work.get_future().then(lambda done: gradients.copy_(done.value()[0]))  # raises if a rank was lost
        gradients.copy_(sent)
        return unchanged(bucket)

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Ignore the state: a checkpoint may have been written with any compression, or none."""


class LowRankReducer(Reducer):
    """Averages gradients with PowerSGD. It waits for the last bucket, and compresses all gradients by name.

    torch's hooks chain collectives in callbacks, which hangs on gloo with several buckets. They also keep their state
    by bucket, and DDP lays its buckets out anew after a launch's first step.
    """

    def __init__(self, options: BackendOptions, seed: int) -> None:
        super().__init__()
        name, rank = options.compression, options.powersgd_rank
        self._settings = {"name": name, "rank": rank}
        self._start_step, self._steps = options.powersgd_start_step, 0
        sent_as = torch.float16 if name.endswith("fp16") else torch.float32
        self._powersgd = PowerSGD(rank, sent_as, as_one_matrix=name.startswith("batched"), seed=seed)
        self._gradients: dict[Tensor, Tensor] = {}

    def attach(self, module: nn.Module, loss_scale: Callable[[], float]) -> None:
        self._names = {parameter: name for name, parameter in module.named_parameters() if parameter.requires_grad}
        self._loss_scale = loss_scale
        self._powersgd.allocate({name: parameter for parameter, name in self._names.items()})

    def reduce(self, bucket: dist.GradBucket) -> Future[Tensor]:
        is_early = self._steps + 1 < self._start_step
        self._steps += bucket.is_last()
        if is_early:
            return super().reduce(bucket)
        self._gradients.update(zip(bucket.parameters(), bucket.gradients(), strict=True))
        if bucket.is_last():  # DDP reads no bucket before this one's hook has returned
            self._powersgd.average(
                {name: self._gradients.pop(p) for p, name in self._names.items()}, self._loss_scale()
            )
        return unchanged(bucket)

    def state_dict(self) -> dict[str, Any]:
        return {"settings": self._settings, "steps": self._steps} | self._powersgd.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("settings") == self._settings:
            self._steps = state["steps"]
            self._powersgd.load_state_dict(state)


def make_reducer(options: BackendOptions, seed: int) -> Reducer:
    """Return the reducer that `options.compression` names."""
    if (compression := options.compression) not in COMPRESSIONS:
        raise ShardwiseError(f"The compression is one of {', '.join(COMPRESSIONS)}, not {compression!r}.")
    return LowRankReducer(options, seed) if "powersgd" in compression else Reducer(DTYPES.get(compression))


def unchanged(bucket: dist.GradBucket) -> Future[Tensor]:
    """Return a finished future that holds the bucket as it is."""
    done: Future[Tensor] = Future()
    done.set_result(bucket.buffer())
    return done
