"""Averages the gradients of replicated parameters over the ranks, in buckets that overlap the backward pass."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise.distributed import traffic
from shardwise.distributed.collectives import ranks
from shardwise.distributed.compression import Reducer
from shardwise.errors import ShardwiseError

_BUCKET_BYTES = 25 * 2**20
_BUCKET_BYTES_IN_SHARED_MEMORY = 2**20  # a larger gradient is then summed where it lies


class GradientAverager:
    """Every rank sends the same buckets in the same order, whichever parameters it has used.

    A bucket leaves when it and all before it are complete, or else when the backward pass ends. A parameter that no
    rank has used keeps `grad` None, as on one process.
    """

    _in_backward = False  # of the class: parameters that are prepared again keep an earlier instance's hooks

    def __init__(self) -> None:
        self._parameters: dict[str, Tensor] = {}
        self._trained: dict[str, Tensor] = {}
        self._buckets: list[list[Tensor]] = []
        self._bucket_of: dict[Tensor, int] = {}
        self._hooked: set[Tensor] = set()
        self._sparse: set[Tensor] = set()
        self._overlaps = False

    def follow(
        self, parameters: Mapping[str, Tensor], sparse: Iterable[Tensor], reducer: Reducer, accelerator: Any
    ) -> None:
        """Average these parameters from now on. Those in `sparse` have sparse gradients."""
        self._parameters, self._reducer, self._clock = dict(parameters), reducer, accelerator.clock
        self._device = accelerator.device
        self._sparse.update(sparse)
        self._plan_buckets()
        if self._buckets and not traffic.uses_shared_memory():  # not first in a hook, which ranks reach apart
            dist.all_reduce(torch.zeros(1, device=self._device), group=_own_group(dist.group.WORLD))

    def _plan_buckets(self) -> None:
        trained = {name: parameter for name, parameter in self._parameters.items() if parameter.requires_grad}
        if trained.keys() == self._trained.keys():
            return
        self._trained, self._buckets, size = trained, [], 0
        limit = _BUCKET_BYTES_IN_SHARED_MEMORY if traffic.uses_shared_memory() else _BUCKET_BYTES
        for parameter in reversed(trained.values()):  # about the order in which their gradients come
            size += parameter.nbytes
            if not self._buckets or size > limit or _kind(parameter) != _kind(self._buckets[-1][0]):
                self._buckets.append([])
                size = parameter.nbytes
            self._buckets[-1].append(parameter)
            if parameter not in self._hooked:
                self._hooked.add(parameter)
                parameter.register_post_accumulate_grad_hook(self._on_gradient)
        self._bucket_of = {parameter: index for index, bucket in enumerate(self._buckets) for parameter in bucket}
        self._reducer.attach(trained)

    @contextmanager
    def backward_pass(self, synchronise: bool, loss_scale: Callable[[], float]) -> Iterator[None]:
        """Wrap a backward pass. With `synchronise`, all gradients are their means over the ranks afterwards."""
        self._plan_buckets()
        synchronise = synchronise and bool(self._buckets)
        self._waiting = [set(bucket) for bucket in self._buckets]
        self._sent: list[Callable[[], object]] = []
        self._missing: dict[Tensor, Tensor] = {}
        in_buckets = synchronise and not self._reducer.needs_whole_gradient()
        GradientAverager._in_backward, self._overlaps = True, in_buckets and not traffic.uses_shared_memory()
        try:
            yield
        finally:
            GradientAverager._in_backward = self._overlaps = False
        if not synchronise:
            return
        with self._clock.during("communication"), torch.no_grad():
            if in_buckets:
                while len(self._sent) < len(self._buckets):
                    self._send_next()
            else:
                gradients = {name: self._pack([parameter])[1][0] for name, parameter in self._trained.items()}
                self._reducer.average(gradients, loss_scale())
            self._finish()
        self._reducer.end_step()

    def _on_gradient(self, parameter: Tensor) -> None:
        if not self._in_backward:
            refuse_plain_backward()
        if not self._overlaps:
            return
        if (index := self._bucket_of[parameter]) < len(self._sent):
            raise ShardwiseError(
                "A parameter got a second gradient in one backward pass, after its first was sent. "
                "Give torch.utils.checkpoint use_reentrant=False."
            )
        self._waiting[index].discard(parameter)
        with torch.no_grad():
            while len(self._sent) < len(self._buckets) and not self._waiting[len(self._sent)]:
                self._send_next()

    def _send_next(self) -> None:
        flat = self._pack(self._buckets[len(self._sent)])[0]
        self._sent.append(
            self._reducer.start(flat, None if traffic.uses_shared_memory() else _own_group(dist.group.WORLD))
        )

    def _pack(self, bucket: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Move a bucket's gradients into one flat tensor, with zeros for those that are missing."""
        if len(bucket) == 1 and (only := bucket[0].grad) is not None and not only.is_sparse and only.is_contiguous():
            return only.view(-1), [only]
        flat = bucket[0].new_empty(sum(parameter.numel() for parameter in bucket))
        views = []
        for parameter, part in zip(bucket, flat.split([parameter.numel() for parameter in bucket]), strict=True):
            strides = parameter.stride() if parameter.is_contiguous() else torch.empty_like(parameter).stride()
            views.append(view := part.as_strided(parameter.shape, strides))
            if parameter.grad is None:
                self._missing[parameter] = view.zero_()
            else:
                parameter.grad = view.copy_(parameter.grad.to_dense())
        return flat, views

    def _finish(self) -> None:
        parameters = self._trained.values()
        if self._missing:
            used = torch.tensor([p not in self._missing for p in parameters], dtype=torch.float32, device=self._device)
        else:  # without a copy to the device
            used = torch.ones(len(parameters), device=self._device)
        traffic.all_reduce(used)
        for wait in self._sent:
            wait()
        for parameter, count in zip(parameters, used.tolist(), strict=True) if self._missing else ():
            if count and parameter in self._missing:
                parameter.grad = self._missing[parameter]
        for parameter in self._sparse:
            if parameter.grad is not None:
                parameter.grad = parameter.grad.to_sparse(1)
        self._sent, self._missing = [], {}


def refuse_plain_backward(*_: object) -> None:
    """Refuse a gradient that did not come through the Accelerator, unless this is the only rank."""
    if ranks() > 1:
        raise ShardwiseError(
            "The script calls loss.backward(), which would leave each rank with its own gradient. "
            "Call accelerator.backward(loss), or torch.autograd.grad for a gradient that is not trained on."
        )


def _kind(parameter: Tensor) -> tuple[torch.dtype, torch.device]:
    return parameter.dtype, parameter.device


@cache
def _own_group(world: object) -> Any:
    """Ranks send a bucket at different points of the pass, so it cannot share a queue with BatchNorm's sums."""
    return dist.new_group()
