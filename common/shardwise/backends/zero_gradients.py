"""Takes gradients out of DeepSpeed's engine, so that under ZeRO they behave as torch's do."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from shardwise.backends.base import Shard
from shardwise.backends.sharded import part_of
from shardwise.distributed import traffic
from shardwise.distributed.collectives import ranks
from shardwise.kernels.norms import squared_norm


class ZeroGradients:
    """Keeps this rank's part of each gradient, unscaled, in the `.grad` of its part of the float32 weights.

    The engine hides its gradients, takes a missing one for zero and clears them only in its own step. So it is left
    to reduce and accumulate them, until `collect` takes them out. All ranks call `backward`, `collect` and `add`.
    """

    def __init__(self, engine: Any, trained: dict[str, Any], pieces: dict[str, Shard], device: torch.device) -> None:
        self._engine, self._zero, self._device = engine, engine.optimizer, device
        engine.enable_backward_allreduce = False  # or it reduces after torch.autograd.grad too
        self._trained, self._pieces = trained, pieces
        self._stage, self._offloads = engine.zero_optimization_stage(), engine.zero_use_cpu_optimizer()
        self.names: set[str] = set()
        """The parameters that have a gradient. They are the same on all ranks."""
        self.overflowed = False
        self._in_engine: set[str] = set()
        self._borrowed: list[Tensor] = []  # pieces whose gradient may lie in a buffer that the engine reuses

    def backward(self, loss: Tensor, used: set[str], synchronise: bool, in_lockstep: bool, **kwargs: Any) -> None:
        """Add the gradient of a loss, in which some rank uses the parameters `used`.

        The engine reduces gradients in the order in which they come. That needs `in_lockstep`: the same on all ranks.
        """
        engine = self._engine
        if self._in_engine - used or not in_lockstep:
            self.collect()
        for piece in self._borrowed:
            piece.grad = None if piece.grad is None else piece.grad.clone()
        self._borrowed = []
        engine.set_gradient_accumulation_boundary(synchronise)
        engine.enable_backward_allreduce, self._zero._coalesce_grad_reduction = in_lockstep, not in_lockstep
        engine.backward(loss, scale_wrt_gas=False, **kwargs)
        engine.enable_backward_allreduce = False
        self.names |= used
        if not in_lockstep:
            self._reduce_one_by_one(used)
        else:
            self._in_engine |= used
            if synchronise:
                self._take()

    def collect(self) -> None:
        """Take out what backward passes without `synchronise` have left in the engine."""
        if not self._in_engine:
            return
        with torch.inference_mode(False):
            if self._stage == 1:  # which has not reduced them yet
                self._reduce_one_by_one(self._in_engine)
            else:
                self._zero.finalize_gradient_accumulation_boundary()
                self._take()

    def _reduce_one_by_one(self, names: set[str]) -> None:
        for name in sorted(names):
            own = self._trained[name]
            gradient, own.grad = torch.zeros_like(own) if own.grad is None else own.grad, None
            self.add(name, gradient)
        self._in_engine = set()
        self.check_overflow()

    def add(self, name: str, whole: Tensor) -> None:
        """Add the mean of the ranks' whole gradients, which carry the loss scale."""
        traffic.all_reduce(whole := whole.float().contiguous())
        self.names.add(name)
        if shard := self._pieces.get(name):
            self._accumulate(shard.tensor, part_of(whole, shard, shard.tensor) / ranks())

    def _accumulate(self, piece: Tensor, gradient: Tensor) -> None:
        gradient = gradient.detach().to(piece)
        if self._zero.loss_scale != 1:
            gradient /= self._zero.loss_scale
        piece.grad = gradient if piece.grad is None else piece.grad.add_(gradient)

    def _take(self) -> None:
        zero = self._zero
        if self._stage == 3:
            zero._pre_step()  # the next backward pass starts from zero
        if self._offloads and self._device.type != "cpu":
            torch.accelerator.synchronize()  # the copies to the host
        for name in self._in_engine & self._pieces.keys():
            own, piece = self._trained[name], self._pieces[name].tensor
            if self._stage == 3:
                gradient = zero._get_fp32_grad_state_partition(own, release_swap_buffers=False)[0]
            else:
                gradient = own._hp_mapping.get_lp_grad_fragment(own._index_in_param_group)
            if piece.grad is None and (self._stage == 3 or self._offloads):
                self._borrowed.append(piece)
            self._accumulate(piece, gradient.reshape(-1)[: len(piece)])
        self._in_engine = set()
        if self._stage < 3:
            for kept in (zero.averaged_gradients, zero.all_grad_tensors):
                kept.update(dict.fromkeys(kept))
            if self._offloads:
                zero._offload_accumulated_param_ids.clear()
                zero._offload_partition_only_param_ids.clear()
        self.check_overflow()

    def check_overflow(self) -> None:
        """Under fp16, note whether any rank has a gradient that is not finite, before clipping can hide it."""
        if self._engine.fp16_enabled():
            traffic.all_reduce(squared := squared_norm(self.parts(self._pieces), self._device))
            self.overflowed = not squared.isfinite()

    def parts(self, names: Iterable[str]) -> list[Tensor]:
        """Return this rank's parts of these parameters' gradients."""
        pieces = (self._pieces[name].tensor for name in names if name in self._pieces)
        return [piece.grad for piece in pieces if piece.grad is not None]

    def write(self, name: str, whole: Tensor | None) -> None:
        """Replace a gradient that has been collected."""
        (self.names.discard if whole is None else self.names.add)(name)
        if shard := self._pieces.get(name):
            piece = shard.tensor
            piece.grad = None if whole is None else part_of(whole, shard, piece).to(piece, copy=True)
