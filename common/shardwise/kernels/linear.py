"""Matrix products and the linear layer, sent to oneDNN where torch's default, MKL, runs at half the speed."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from shardwise.kernels.dispatch import use_tuned, use_tuned_float32

# With fewer multiplications than this, changing route takes longer than it saves.
SMALLEST_FAST_PRODUCT = 1 << 20


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `F.linear(rows, weight, bias)`."""
    if (
        use_tuned_float32(rows, weight)
        and is_faster_and_exact()
        and rows.numel() * len(weight) >= SMALLEST_FAST_PRODUCT
    ):
        return _Linear.apply(rows.flatten(0, -2), weight, bias).unflatten(0, rows.shape[:-1])
    return F.linear(rows, weight, bias)


class FastLinear(nn.Linear):
    """`nn.Linear`, through `linear`."""

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class _Linear(torch.autograd.Function):
    """Autograd's own backward pass would run outside `fast_products`."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows, weight)
        with fast_products(rows):
            if len(rows) >= len(weight):
                return F.linear(rows, weight, bias)
            # oneDNN repacks the second factor, so that is the smaller one.
            result = weight.mm(rows.T).T.clone(memory_format=torch.contiguous_format)
            return result if bias is None else result.add_(bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        for_rows, for_weight, for_bias = ctx.needs_input_grad
        with fast_products(grad):
            return (
                grad @ weight if for_rows else None,
                grad.T @ rows if for_weight else None,
                grad.sum(0) if for_bias else None,
            )


def weight_grad(grad: Tensor, rows: Tensor) -> Tensor:
    """Return `grad.T @ rows` for tall matrices. The transposed operand gets copied, so that is the narrower one."""
    return (rows.T @ grad).T if rows.shape[1] < grad.shape[1] else grad.T @ rows


def fast_products(operand: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which products on the operand's device ignore autocast and take the fastest route."""
    if not (use_tuned(operand) and is_faster_and_exact()):
        return torch.autocast(operand.device.type, enabled=False)
    return _through_onednn()


@functools.cache
def is_faster_and_exact() -> bool:
    """Return whether this is an AMD processor with AVX-512, where MKL uses only AVX2, and oneDNN keeps all bits."""
    cpu: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    is_zen = "AMD" in cpu.get("cpu_name", "") and cpu.get("avx512_f") and not cpu.get("amx_tile")
    if not (is_zen and torch.backends.mkldnn.is_available()):
        return False
    needs_all_bits = torch.full((256, 256), 1 + 2**-23, dtype=torch.float32, device="cpu")
    identity = torch.eye(256, dtype=torch.float32, device="cpu")
    with _through_onednn():
        return torch.equal(needs_all_bits @ identity, needs_all_bits)


@contextlib.contextmanager
def _through_onednn() -> Iterator[None]:
    # torch hands float32 products to oneDNN only when they are allowed to use bfloat16.
    # oneDNN takes up that permission on AMX units alone, and elsewhere computes in float32.
    setting = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    previous = setting.fp32_precision
    is_ours = previous != "bf16"  # else the user or another thread set it, and it is theirs to restore
    if is_ours:
        setting.fp32_precision = "bf16"
    try:
        with torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else contextlib.nullcontext():
            yield
    finally:
        if is_ours:
            setting.fp32_precision = previous
