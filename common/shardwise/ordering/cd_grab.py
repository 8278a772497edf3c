"""CD-GraB (Cooper et al., NeurIPS 2023): each worker's next order follows from this epoch's gradients."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.errors import ShardwiseError
from shardwise.ordering.balancing import Balancer
from shardwise.ordering.drr import DRR, Step
from shardwise.ordering.units import Orders


class CDGraB(DRR):
    """Used as `DRR` is, whose first epoch it shares."""

    _chosen: Orders | None = None

    def attach(self, model: nn.Module) -> None:
        super().attach(model)
        self._balancer = Balancer(self.workers, self._slices.own, self._slices.device, self.clock)

    def orders(self, epoch: int) -> Orders:
        """The orders that the latest whole epoch chose, whatever `epoch` is."""
        return self._chosen or super().orders(0)

    def _observe(self, step: Step, gradients: list[list[Tensor]]) -> None:
        if step.number == 0:  # an epoch that was left half-way chooses nothing
            self._balancer.start_epoch()
        elif step.number != self._steps_done:
            raise ShardwiseError(f"CD-GraB needs every batch's gradient, and missed batch {self._steps_done + 1}.")
        self._balancer.add(gradients)
        if step.number == self.units.steps - 1:
            self._chosen = self._balancer.reorder(self.orders(step.epoch))
            self._balancer.start_epoch()

    def local_state_dict(self) -> dict[str, Any]:
        orders = [torch.tensor(order, dtype=torch.int64) for order in self.orders(self._epoch)]
        return super().local_state_dict() | {"orders": orders} | self._balancer.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._chosen = [order.tolist() for order in state["orders"]]
        self._balancer.load_state_dict(state)
