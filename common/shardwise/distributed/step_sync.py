"""One small all-reduce a step carries the loss and every reason to save or stop.

Its result is read a step late, when it has long arrived, so neither a rank nor a GPU waits for it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from shardwise.distributed import traffic
from shardwise.distributed.collectives import ranks


class StopFlags(NamedTuple):
    """Reasons to save or stop: one rank's before the all-reduce, and after it, whether any rank has each."""

    signal: bool = False
    out_of_time: bool = False
    checkpoint_due: bool = False
    slow_step: bool = False
    """Steps take so long that reading at once costs nothing, and reading late could outlast a grace period."""


@dataclass
class _Round:
    values: torch.Tensor
    flags: StopFlags | None
    """Those of a rank that is alone. Otherwise they follow the loss in `values`."""
    wait: Callable[[], object] | None
    on_loss: Callable[[float], None] | None


class StepSync:
    """Sums the ranks' losses and stop flags after each step."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pending: _Round | None = None
        self._agreed = StopFlags(slow_step=True)

    def exchange(
        self, flags: StopFlags, loss_share: torch.Tensor | None = None, on_loss: Callable[[float], None] | None = None
    ) -> StopFlags:
        """Start a round, and return the flags of the last one read. `on_loss` gets this round's summed loss."""
        self.settle()
        on_cpu = self._device.type == "cpu"
        if ranks() == 1:  # the flags need not go to the device and back
            values, own = torch.zeros(1) if loss_share is None else loss_share.reshape(1), flags
        else:
            values, own = torch.tensor([0.0, *flags], pin_memory=not on_cpu).to(self._device, non_blocking=True), None
            if loss_share is not None:
                values[0] = loss_share
        wait: Callable[[], object] | None = None
        if ranks() > 1 and (work := traffic.all_reduce(values, async_op=on_cpu)):
            wait = work.wait
        if not values.is_cpu:
            values = values.to("cpu", non_blocking=True)
            copied = torch.Event(self._device)
            copied.record()
            wait = copied.synchronize
        self._pending = _Round(values, own, wait, on_loss)
        if self._agreed.slow_step:
            self.settle()
        return self._agreed

    def settle_for_save(self) -> None:
        """Read the round under way, and clear `checkpoint_due`, since a checkpoint is about to be saved."""
        self.settle()
        self._agreed = self._agreed._replace(checkpoint_due=False)

    def settle(self) -> None:
        """Read the round that is under way, if there is one."""
        pending, self._pending = self._pending, None
        if pending is None:
            return
        if pending.wait:
            pending.wait()
        loss, *counts = pending.values.tolist()
        if pending.on_loss:
            pending.on_loss(loss)
        self._agreed = pending.flags or StopFlags(*map(bool, counts))
