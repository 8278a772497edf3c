"""BatchNorm over the samples of all ranks. torch's SyncBatchNorm refuses CPU tensors, and knows no dummy batches."""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm

from shardwise.distributed import traffic
from shardwise.errors import ShardwiseError
from shardwise.utils.clock import PhaseClock

AddUp = Callable[[Tensor], None]
"""Sums a tensor in place, over the ranks that normalise together."""


def synchronise_batchnorm(model: nn.Module, counts: Callable[[], bool], clock: PhaseClock) -> None:
    """Make every BatchNorm in training mode normalise over all ranks' samples, however many each has.

    `counts()` is false while this rank's batch is a dummy batch, which joins the collectives and adds nothing to them.
    """

    def add_up(sums: Tensor) -> None:
        with clock.during("communication"):
            traffic.all_reduce(sums)

    for name, layer in model.named_modules():
        if not isinstance(layer, _BatchNorm):
            continue
        if type(layer).forward not in (_BatchNorm.forward, nn.SyncBatchNorm.forward):
            raise ShardwiseError(
                f"{name} is a {type(layer).__name__}, a BatchNorm with a forward of its own, which cannot be "
                "synchronised. Use torch's BatchNorm as a layer inside it, or set sync_batchnorm to false."
            )
        layer.forward = partial(_synchronised, layer, counts, add_up)  # type: ignore[method-assign]


def refuse_unprepared_batchnorm(has_part_of_a_batch: Callable[[], bool]) -> None:
    """Refuse a BatchNorm of no prepared model that is in training mode, whenever the condition holds."""

    def guard(kind: Any) -> None:
        plain = inspect.unwrap(kind._check_input_dim)

        @wraps(plain)  # TorchScript then compiles the plain one
        def checked(self: nn.Module, input: Tensor) -> None:
            if (
                not torch.compiler.is_compiling()
                and self.training
                and "forward" not in vars(self)
                and has_part_of_a_batch()
            ):
                raise ShardwiseError(
                    "A BatchNorm of a model that was not prepared is in training mode, so it would normalise over one "
                    "rank's samples. Pass that model to accelerator.prepare, or call its eval()."
                )
            plain(self, input)

        kind._check_input_dim = checked

    for kind in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d):
        guard(kind)


def evaluate_as_rank_0(model: nn.Module) -> None:
    """Evaluate with rank 0's running statistics, which checkpoints hold."""
    may_differ = True

    def agree(module: nn.Module, _: Any) -> None:
        nonlocal may_differ
        buffers = (buffer for layer in model.modules() if isinstance(layer, _BatchNorm) for buffer in layer.buffers())
        for buffer in buffers if may_differ and not module.training else ():
            dist.broadcast(buffer, src=0)
        may_differ = module.training

    model.register_forward_pre_hook(agree)


def patch_local_batchnorm(model: nn.Module) -> None:
    """Let the BatchNorms that are not synchronised take what the synchronised ones do, and torch's refuse.

    That is one value a channel, as a last batch may have; and 16-bit parameters beside float32 running statistics, as
    FSDP and ZeRO leave them.
    """
    for layer in model.modules():
        if type(layer).forward is _BatchNorm.forward and "forward" not in vars(layer):
            layer.forward = partial(_alone, layer)


def _synchronised(layer: Any, counts: Callable[[], bool], add_up: AddUp, x: Tensor) -> Tensor:
    return _train(layer, counts, add_up, x) if layer.training else _alone(layer, x)


def _alone(layer: Any, x: Tensor) -> Tensor:
    layer._check_input_dim(x)
    if layer.training and x.numel() == x.shape[1]:
        return _train(layer, lambda: True, lambda _: None, x)
    mean, variance, momentum = layer.running_mean, layer.running_var, 0.0
    if layer.training and layer.track_running_stats:
        layer.num_batches_tracked.add_(1)
        momentum = 1 / float(layer.num_batches_tracked) if layer.momentum is None else layer.momentum
    elif layer.training:
        mean = variance = None
    dtype = _statistics_dtype(x) if mean is None else mean.dtype
    weight, bias = (None if p is None else p.to(dtype) for p in (layer.weight, layer.bias))
    return F.batch_norm(x, mean, variance, weight, bias, layer.training or mean is None, momentum, layer.eps)


def _statistics_dtype(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


@torch.compiler.disable
def _train(layer: Any, counts: Callable[[], bool], add_up: AddUp, x: Tensor) -> Tensor:
    layer._check_input_dim(x)
    is_counted = counts() and x.numel() > 0
    with torch.no_grad():
        count, mean, variance = _global_moments(x, is_counted, add_up)
        if layer.track_running_stats:
            _track(layer, count, mean, variance)
    weight = torch.ones_like(mean) if layer.weight is None else layer.weight.to(mean.dtype)
    bias = None if layer.bias is None else layer.bias.to(mean.dtype)
    return _Normalise.apply(x, weight, bias, count, mean, variance, layer.eps, is_counted, add_up)


def _global_moments(x: Tensor, is_counted: bool, add_up: AddUp) -> tuple[Tensor, Tensor, Tensor]:
    """Return the values in a channel, and each channel's mean and biased variance, without waiting for the device."""
    channels, dtype = x.shape[1], _statistics_dtype(x)
    # Each rank's variance is about its own mean. Only their combination cancels, and float64 has the digits for that.
    sums = x.new_zeros(2 * channels + 1, dtype=torch.float64)
    if is_counted:
        # The kernel answers in the type of the running statistics, so it gets some to throw away.
        scratch = x.new_zeros(2, channels, dtype=dtype)
        mean, variance = (t.double() for t in torch.batch_norm_update_stats(x, scratch[0], scratch[1], 0.0))
        sums = torch.cat([mean, variance.addcmul_(mean, mean), mean.new_ones(1)]).mul_(x.numel() // channels)
    add_up(sums)
    count = sums[-1]
    mean, squares = (sums[:-1] / count.clamp(min=1)).chunk(2)
    return count.to(dtype), mean.to(dtype), squares.addcmul(mean, mean, value=-1).clamp_(min=0).to(dtype)


def _track(layer: Any, count: Tensor, mean: Tensor, variance: Tensor) -> None:
    has_values = count > 0
    layer.num_batches_tracked.add_(has_values)
    momentum = 1 / layer.num_batches_tracked.clamp(min=1).to(mean.dtype) if layer.momentum is None else layer.momentum
    unbiased = variance * (count / (count - 1).clamp(min=1))
    # One value says nothing about the variance.
    for running, value, is_known in ((layer.running_mean, mean, has_values), (layer.running_var, unbiased, count > 1)):
        running.copy_(running.to(value.dtype).lerp(value, is_known.to(value.dtype) * momentum))


class _Normalise(torch.autograd.Function):
    """Normalises by moments that all ranks share, and differentiates through them."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        count: Tensor,
        mean: Tensor,
        variance: Tensor,
        eps: float,
        is_counted: bool,
        add_up: AddUp,
    ) -> Tensor:
        ctx.save_for_backward(x, weight, count, mean, variance)
        ctx.eps, ctx.is_counted, ctx.add_up = eps, is_counted, add_up
        if not is_counted:  # scaled by the spread of other samples, it could overflow, and 0 * inf is no zero gradient
            return torch.zeros_like(x)
        return torch.native_batch_norm(x, weight, bias, mean, variance, False, 0.0, eps)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, count, mean, variance = ctx.saved_tensors
        inverse_std = (variance + ctx.eps).rsqrt_()
        if ctx.is_counted:
            grad = _laid_out_like(grad, x)
            _, grad_weight, grad_bias = torch.ops.aten.native_batch_norm_backward(
                grad, x, weight, None, None, mean, inverse_std, True, ctx.eps, [False, True, True]
            )
        else:
            grad_weight, grad_bias = torch.zeros_like(mean), torch.zeros_like(mean)

        grad_x = None
        if ctx.needs_input_grad[0]:
            sums = torch.stack([grad_weight, grad_bias])
            ctx.add_up(sums)
            if ctx.is_counted:
                # The moments' share is an affine map of the normalised input, which the forward kernel computes.
                scale = (weight * inverse_std).to(grad.dtype)  # rounded once, so that both shares have the same
                slope, offset = sums.div_(-count).mul_(scale)
                grad_x = torch.native_batch_norm(x, slope, offset, mean, variance, False, 0.0, ctx.eps)[0]
                grad_x.addcmul_(grad, scale.view(-1, *[1] * (x.ndim - 2)))
            else:
                grad_x = torch.zeros_like(x)
        # The parameters' gradients stay this rank's own: the backend sums them with all the others.
        return grad_x, grad_weight, grad_bias if ctx.needs_input_grad[2] else None, *[None] * 6


def _laid_out_like(grad: Tensor, x: Tensor) -> Tensor:
    """Give `grad` the strides of `x`: the CPU kernel is vectorised only for two tensors of one layout."""
    return grad if grad.stride() == x.stride() else torch.empty_like(x).copy_(grad)
