"""CD-GraB (Cooper et al., NeurIPS 2023): each worker's next order follows from this epoch's gradients."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shardwise.distributed import traffic
from shardwise.errors import ShardwiseError
from shardwise.ordering.drr import DRR, Step
from shardwise.ordering.units import Orders
from shardwise.utils.clock import PhaseClock

_CACHED_NUMBERS = 2**16
_NUMBERS_ON_A_GPU = 2**24


class CDGraB(DRR):
    """A sampler that orders units by balancing pairs of gradients. Use it as `DRR`, whose first epoch it shares."""

    _chosen: Orders | None = None

    def attach(self, model: nn.Module) -> None:
        super().attach(model)
        self._balancer = Balancer(self.workers, self._slices.own, self._slices.device, self.clock)

    def orders(self, epoch: int) -> Orders:
        """Return the orders that the latest whole epoch chose, whatever `epoch` is."""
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


class Balancer:
    """Balances pairs on one rank's slice of the gradients.

    Ranks share only inner products, from which each replays the signs in the sequential algorithm's order.
    """

    def __init__(self, workers: int, own: slice, device: torch.device, clock: PhaseClock) -> None:
        self._workers, self._own, self._clock = workers, own, clock
        self._running_sum = torch.zeros(own.stop - own.start, device=device)
        self.start_epoch()

    def start_epoch(self) -> None:
        self._running_sum.zero_()
        self._waiting: dict[int, Tensor] = {}
        """By worker, the first gradient of a pair whose second is still to come."""
        self._signs: list[list[int]] = [[] for _ in range(self._workers)]

    def add(self, gradients: Sequence[Sequence[Tensor]]) -> None:
        """Take each worker's gradients of one step, to keep and to write to."""
        queues = [[self._waiting[w], *own] if w in self._waiting else own for w, own in enumerate(gradients)]
        self._waiting = {worker: queue[-1] for worker, queue in enumerate(queues) if len(queue) % 2}
        pairs = [
            (worker, queue[second - 1].sub_(queue[second]))
            for second in range(1, max(map(len, queues)), 2)
            for worker, queue in enumerate(queues)
            if second < len(queue)
        ]
        if not pairs:
            return
        products = self._inner_products([difference for _, difference in pairs])
        with_sum = products[:, 0].copy()
        for index, (worker, difference) in enumerate(pairs):
            sign = -1 if with_sum[index] > 0 else 1
            if np.isfinite(products[index, index + 1]):  # an fp16 overflow would spoil the rest of the epoch
                self._running_sum.add_(difference, alpha=sign)
                with_sum += sign * products[:, index + 1]
            self._signs[worker].append(sign)

    def _inner_products(self, differences: list[Tensor]) -> np.ndarray:
        """Return each difference's inner product with the running sum and with every difference.

        In float64, or a sign near zero would depend on where the slices were cut.
        """
        vectors, device = [self._running_sum, *differences], self._running_sum.device
        width = max(256, (_CACHED_NUMBERS if device.type == "cpu" else _NUMBERS_ON_A_GPU) // len(vectors))
        products = torch.zeros(len(differences), len(vectors), dtype=torch.float64, device=device)
        for parts in zip(*(vector.split(width) for vector in vectors), strict=True):
            block = torch.stack(parts).double()
            products.addmm_(block[1:], block.T)
        with self._clock.during("communication"):
            traffic.all_reduce(products)
        return products.cpu().numpy()

    def reorder(self, orders: Orders) -> Orders:
        """Return the next epoch's orders, once all of this one's units have been added."""
        following = []
        for order, signs in zip(orders, self._signs, strict=True):
            pairs = [order[2 * number : 2 * number + 2][::sign] for number, sign in enumerate(signs)]
            odd_one = order[2 * len(signs) :]
            following.append([front for front, _ in pairs] + odd_one + [back for _, back in reversed(pairs)])
        return following

    def state_dict(self) -> dict[str, Any]:
        return {
            "signs": [torch.tensor(signs, dtype=torch.int8) for signs in self._signs],
            "waiting_workers": sorted(self._waiting),
            f"slice {self._own.start} {self._own.stop}": torch.stack(
                [self._running_sum, *(self._waiting[worker] for worker in sorted(self._waiting))]
            ).cpu(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Cut this rank's slice out of the stored ones, which any number of ranks may have written."""
        own, parts = self._own, []
        for start, stop in sorted(tuple(map(int, key.split()[1:])) for key in state if key.startswith("slice ")):
            if start < own.stop and own.start < stop:
                parts.append(state[f"slice {start} {stop}"][:, max(own.start - start, 0) : own.stop - start])
        vectors = torch.cat([torch.empty(1 + len(state["waiting_workers"]), 0), *parts], dim=1)
        if vectors.shape[1] != len(self._running_sum):
            raise ShardwiseError("The sorter's state lacks a part of the running sum. Was it saved for another model?")
        running_sum, *waiting = vectors.to(self._running_sum.device)
        self._running_sum.copy_(running_sum)
        self._waiting = dict(zip(state["waiting_workers"], waiting, strict=True))
        self._signs = [signs.tolist() for signs in state["signs"]]
