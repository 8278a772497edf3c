"""The optimizer and scheduler that `prepare` returns. Both act once for each global batch."""

from collections.abc import Callable
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler
from torch.optim import Optimizer


class PreparedOptimizer(AcceleratedOptimizer):
    """An optimizer that steps through the backend, and only after a batch's last micro-batch."""

    def __init__(self, optimizer: Optimizer, step: Callable[[], None], zero_grad: Callable[[bool], None]) -> None:
        super().__init__(optimizer, device_placement=False)
        self._step, self._zero_grad = step, zero_grad

    def step(self) -> None:
        if self.gradient_state.sync_gradients:
            self._step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._zero_grad(set_to_none)


class PreparedScheduler(AcceleratedScheduler):
    """A scheduler that steps once for each global batch.

    Accelerate's steps once for each process, and waits after an fp16 overflow, which differs by backend.
    """

    def step(self, *args: Any, **kwargs: Any) -> None:
        if self.gradient_state.sync_gradients:
            self.scheduler.step(*args, **kwargs)
