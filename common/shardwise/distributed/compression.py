"""The ways in which DDP sends gradients: whole, in a narrower type, or as PowerSGD's factors."""

from collections.abc import Callable, Mapping
from typing import Any, get_args

import torch
from torch import Tensor

from shardwise.config import BackendOptions
from shardwise.distributed import traffic
from shardwise.distributed.collectives import ranks
from shardwise.distributed.powersgd import PowerSGD
from shardwise.errors import ShardwiseError
from shardwise.launch.settings import DTYPES

COMPRESSIONS = get_args(BackendOptions.__annotations__["compression"])


class Reducer:
    """Averages a bucket of gradients at a time, optionally in a narrower type."""

    def __init__(self, sent_as: torch.dtype | None = None) -> None:
        self._sent_as = sent_as

    def attach(self, parameters: Mapping[str, Tensor]) -> None:
        """Learn which parameters are trained, whenever that changes."""

    def start(self, bucket: Tensor, group: Any) -> Callable[[], None]:
        """Start to average a flat tensor in place, and return a function that waits for the result."""
        sent = bucket.div_(ranks()).to(self._sent_as or bucket.dtype)
        work = traffic.all_reduce(sent, async_op=True, group=group)

        def wait() -> None:
            if work:
                work.wait()
            if sent is not bucket:
                bucket.copy_(sent)

        return wait

    def needs_whole_gradient(self) -> bool:
        """Return whether this step's gradients go to `average`, after the backward pass, in place of `start`."""
        return False

    def average(self, gradients: Mapping[str, Tensor], loss_scale: float) -> None:
        raise NotImplementedError

    def end_step(self) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take a checkpoint's state, which may be of any compression, or of none."""


class LowRankReducer(Reducer):
    """Compresses all gradients by name with PowerSGD, from its start step on."""

    def __init__(self, options: BackendOptions, seed: int) -> None:
        super().__init__()
        name, rank = options.compression, options.powersgd_rank
        self._settings = {"name": name, "rank": rank}
        self._start_step, self._steps = options.powersgd_start_step, 0
        sent_as = torch.float16 if name.endswith("fp16") else torch.float32
        self._powersgd = PowerSGD(rank, sent_as, as_one_matrix=name.startswith("batched"), seed=seed)

    def attach(self, parameters: Mapping[str, Tensor]) -> None:
        if parameters:
            self._powersgd.allocate(parameters)

    def needs_whole_gradient(self) -> bool:
        return self._steps + 1 >= self._start_step

    def average(self, gradients: Mapping[str, Tensor], loss_scale: float) -> None:
        self._powersgd.average(gradients, loss_scale)

    def end_step(self) -> None:
        self._steps += 1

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
