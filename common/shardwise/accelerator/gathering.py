"""Joins the ranks' results for a batch into what one process would have computed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from shardwise.distributed import traffic
from shardwise.distributed.batching import MicroBatch
from shardwise.distributed.collectives import from_each_rank
from shardwise.errors import ShardwiseError
from shardwise.utils.loss_counts import count_of

_IGNORED_LABEL = -100
_LEAVES_TORCH = {
    *("item", "tolist", "numpy", "__float__", "__int__", "__bool__", "__format__", "__array__", "__reduce_ex__"),
}


class MeanOrSum(Tensor):
    """Gathered floating-point scalars: the ranks' means or their sums. `.mean()` or `.sum()` says which."""

    _as_sum: Tensor

    @classmethod
    def of(cls, as_mean: Tensor, as_sum: Tensor) -> Tensor:
        both = as_mean.as_subclass(cls)
        both._as_sum = as_sum
        return both

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, given = getattr(function, "__name__", ""), (args, kwargs or {})
        with torch._C.DisableTorchFunctionSubclass():
            writes_elsewhere = name.startswith("__i") or name == "__setitem__" or (name[-1] == "_" != name[0])
            if name in _LEAVES_TORCH or (writes_elsewhere and not isinstance(args[0], cls)):
                raise ShardwiseError(
                    "The script gathered one number from each rank, and uses it without saying whether those are "
                    "means or sums. Call .mean() or .sum() on what gather returns."
                )
            means = tree_map_only(cls, lambda both: both.as_subclass(Tensor), given)
            sums = tree_map_only(cls, lambda both: both._as_sum, given)
            as_mean, as_sum = function(*means[0], **means[1]), function(*sums[0], **sums[1])
        if not isinstance(as_mean, Tensor) or name in ("mean", "nanmean"):
            return as_mean
        return as_sum if name in ("sum", "nansum") else cls.of(as_mean, as_sum)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"MeanOrSum(mean={self.mean()}, sum={self.sum()})"


@dataclass(frozen=True)
class _Parts:
    """What is known of the ranks that had samples."""

    rows: list[int]
    weights: list[float]
    repeats: tuple[int, ...]
    """The lengths to which a script may have repeated a mean."""
    keeps_repeats: bool


def gather_batch(
    value: Any, batch: MicroBatch | None, weight: Tensor | int, batch_size: int, for_metrics: bool, as_objects: bool
) -> Any:
    """Return the whole batch's value, on the CPU. Without a batch, the ranks' values are concatenated."""
    own = _on_cpu(value), len(batch.indices) if batch else -1, float(weight)
    values, rows, weights = zip(
        *filter(None, from_each_rank(own if batch is None or batch.samples else None)), strict=True
    )
    is_whole = batch is not None and batch.is_first and batch.is_last
    keeps_repeats = is_whole and not for_metrics
    parts = _Parts([*rows], [*weights], (batch_size, batch.batch_samples), keeps_repeats) if batch else None
    return _join(values, parts, as_objects)


def _on_cpu(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _on_cpu(item) for key, item in value.items()}
    return tree_map_only(Tensor, _copy_with_count, value)


def _copy_with_count(tensor: Tensor) -> Tensor:
    copy: Any = tensor.detach().to("cpu", copy=True)
    is_scalar = copy.numel() == 1 or (copy.ndim == 1 and bool((copy == copy[:1]).all()))  # perhaps repeated
    if is_scalar and (count := count_of(copy)) is not None:
        copy.targets = count  # it is pickled along
    return copy


def _join(values: Sequence[Any], parts: _Parts | None, as_objects: bool) -> Any:
    first = values[0]
    if isinstance(first, Tensor):
        return _join_tensors(values, parts)
    if isinstance(first, np.ndarray) and first.ndim:
        return np.concatenate(values)
    if isinstance(first, Mapping):
        return {key: _join([value[key] for value in values], parts, as_objects) for key in first}
    if isinstance(first, list | tuple):
        items = [item for value in values for item in value]
        has_arrays = any(isinstance(item, Tensor | np.ndarray) for item in items)
        if isinstance(first, list):
            is_structure = not as_objects and (
                has_arrays or any(isinstance(leaf, Tensor) for leaf in tree_leaves(items))
            )
        else:
            is_structure = has_arrays or any(isinstance(item, list | tuple | Mapping) for item in items)
        if not is_structure:
            return items if isinstance(first, list) else tuple(items)
        fields = [_join(column, parts, as_objects) for column in zip(*values, strict=True)]
        return type(first)(*fields) if hasattr(first, "_fields") else type(first)(fields)
    if first is None or len(values) == 1:
        return first
    raise ShardwiseError(
        f"The ranks each gave a {type(first).__name__} to gather, and those cannot be joined. "
        "Give a tensor, or a list with an entry for each sample."
    )


def _join_tensors(values: Sequence[Tensor], parts: _Parts | None) -> Tensor:
    first = values[0]
    if len({value.shape[1:] for value in values}) > 1:
        shapes = " and ".join(dict.fromkeys(str(tuple(value.shape)) for value in values))
        raise ShardwiseError(f"The ranks gave tensors of shapes {shapes} to gather. Use pad_across_processes first.")
    has_rows = parts is None or [value.shape[:1] for value in values] == [(rows,) for rows in parts.rows]
    if parts and not has_rows and all(value.shape == first.shape for value in values):
        counts = [getattr(value, "targets", None) for value in values]
        weights = torch.tensor(parts.weights if None in counts else counts, dtype=torch.float64)
        stacked = torch.stack(list(values))
        if not first.ndim and not first.is_floating_point():
            if first.dtype == torch.bool and len(values) > 1:
                return stacked
            return stacked.sum(dtype=first.dtype)
        if first.is_floating_point() and first.ndim <= 1:
            mean = (stacked.movedim(0, -1) * weights).where(weights > 0, 0).sum(-1).div(weights.sum()).to(first.dtype)
            if first.numel() == 1:
                return MeanOrSum.of(mean, stacked.sum(0)) if len(values) > 1 else first
            if len(first) in parts.repeats and stacked.isclose(stacked[:, :1], 0, 0, equal_nan=True).all():
                return mean if parts.keeps_repeats else mean[0].repeat(sum(parts.rows))
    return torch.cat([torch.atleast_1d(value) for value in values])


def count_targets(data: Any, shifted: bool) -> Tensor | None:
    """Count the labels that are not ignored, if a batch has `labels` as Transformers' models take them."""
    labels = data.get("labels") if isinstance(data, Mapping) else None
    if not isinstance(labels, Tensor) or labels.is_floating_point() or not labels.ndim:
        return None
    return (labels[..., 1:] if shifted and labels.ndim > 1 else labels).ne(_IGNORED_LABEL).sum()


def gather_with_grad(rows: Tensor, batch: MicroBatch) -> Tensor:
    return cast(Tensor, _GatherRows.apply(rows, batch))


class _GatherRows(torch.autograd.Function):
    """Every rank's loss may use every row, so a row's gradient is the sum over the ranks."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, batch: MicroBatch) -> Tensor:
        ctx.batch = batch
        whole = rows.new_zeros(batch.batch_samples, *rows.shape[1:])
        whole[batch.offset : batch.offset + batch.samples] = rows[: batch.samples]
        traffic.all_reduce(whole)
        return whole

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        batch, total = ctx.batch, grad.clone(memory_format=torch.contiguous_format)
        traffic.all_reduce(total)
        own = total[batch.offset : batch.offset + len(batch.indices)]
        return own if batch.samples else torch.zeros_like(own), None
