"""Checks each Triton kernel against stock torch, the first time that it meets tensors of some shapes.

Triton compiles anew for each card, release and shape, so no test can cover them all. The plain forms here take the
arguments of the operators of the same names.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Form = Callable[..., Sequence[Tensor]]
MOST_PARTIALS = 1056


def checked(name: str, fused: Form) -> Form:
    """Return `fused`, which gives way to its plain form, with a warning, where it differs or fails."""
    plain, verdicts = _PLAIN_FORMS[name], dict[tuple[Any, ...], bool]()

    def run(*arguments: Any) -> Sequence[Tensor]:
        key = tuple((x.shape, x.dtype, x.device) if isinstance(x, Tensor) else x for x in arguments)
        if key in verdicts:
            return (fused if verdicts[key] else plain)(*arguments)
        expected = plain(*arguments)
        if arguments[0].is_cuda and torch.cuda.is_current_stream_capturing():
            return expected  # comparing would wait for the device
        if not all(tensor.isfinite().all() for tensor in expected):
            return expected  # as when fp16's loss scale overflows, which proves nothing
        try:
            found = fused(*arguments)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton and the compilers that it calls have no common class of errors
            fault = f"failed ({error})"
        else:
            if all(map(_agree, found, expected)):
                verdicts[key] = True
                return found
            fault = "differs from its plain form"
        verdicts[key] = False
        warnings.warn(f"The Triton kernel {name} {fault}, so the plain form runs instead.", stacklevel=1)
        return expected

    return run


def _agree(found: Tensor, expected: Tensor) -> bool:
    if found.ndim == 2:  # partial sums, which may be split in any way
        found, expected = found.sum(0), expected.sum(0)
    limits = torch.finfo(expected.dtype)
    return bool((found - expected).abs().max() <= max(2 * limits.eps, 1e-4) * expected.abs().max() + limits.tiny)


def _sums(x: Tensor, order: Tensor | None, offsets: Tensor) -> Tensor:
    nodes = torch.repeat_interleave(offsets.diff(), output_size=len(x))
    return x.new_zeros(len(offsets) - 1, *x.shape[1:]).index_add_(0, nodes, x if order is None else x[order])


def _add_silu(a: Tensor, *rest: Tensor | None) -> list[Tensor]:
    terms = zip((a, *rest[1::2]), rest[::2], strict=True)
    total: Any = sum((rows if index is None else rows[index]).float() for rows, index in terms if rows is not None)
    return [total.to(a.dtype), F.silu(total).to(a.dtype)]


def _sum_by_node(x: Tensor, total: Tensor | None, order: Tensor | None, offsets: Tensor) -> list[Tensor]:
    out = x.float() if total is None else torch.ops.aten.silu_backward(x.float(), total.float())
    return [_sums(out, order, offsets).to(x.dtype), *([] if total is None else [out.to(x.dtype)])]


def _layer_norm(x: Tensor, shift: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x.float() + shift, shift.shape, weight.float(), bias.float())


def _norm(x: Tensor, shift: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None) -> list[Tensor]:
    y = _layer_norm(x, shift, weight, bias)
    return [(y if residual is None else y.add_(residual)).to(x.dtype)]


def _norm_sum(x: Tensor, *rest: Any) -> list[Tensor]:
    *vectors, residual, order, offsets, dtype = rest
    y = _layer_norm(x, *vectors)
    return [_sums(y, order, offsets).to(dtype), *([] if residual is None else [y.add_(residual).to(x.dtype)])]


def _norm_backward(
    x: Tensor, shift: Tensor, weight: Tensor, grad_out: Tensor | None, grad_sums: Tensor | None, index: Tensor | None
) -> list[Tensor]:
    grad = torch.zeros_like(x, dtype=torch.float32)
    if grad_out is not None:
        grad += grad_out
    if grad_sums is not None:
        grad += grad_sums[index]
    shifted, weight = x.float() + shift, weight.float()
    statistics = torch.native_layer_norm(shifted, weight.shape, None, None, 1e-5)[1:]
    grad, for_weight, for_bias = torch.ops.aten.native_layer_norm_backward(
        grad, shifted, weight.shape, *statistics, weight, weight, [True] * 3
    )
    sums = torch.cat([grad.sum((0, 1)), for_weight, for_bias])[None]
    return [grad.to(x.dtype), F.pad(sums, (0, 0, 0, partial_count(x) - 1))]


def partial_count(x: Tensor) -> Any:
    """Return in how many parts `norm_backward` sums over the rows: the same on any card, so that results are too."""
    return torch.sym_min(x.shape[0] * x.shape[1] // 32 + 1, MOST_PARTIALS)


_PLAIN_FORMS: dict[str, Form] = {
    "add_silu": _add_silu,
    "sum_by_node": _sum_by_node,
    "norm": _norm,
    "norm_sum": _norm_sum,
    "norm_backward": _norm_backward,
}
