"""Watches a forward and backward pass, to learn whether a CUDA graph can repeat it, and to undo it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from shardwise.accelerator.tracking import tensors_in

_aten = torch.ops.aten
# Their schemas do not say that they write to the running statistics.
_BATCH_NORMS = (_aten.native_batch_norm, _aten.cudnn_batch_norm, _aten.miopen_batch_norm)


def reads_on_host(operation: Any, args: Any) -> bool:
    """Return whether the host must wait for an operation: its result is a number, or has a shape that data decide."""
    if operation.overloadpacket in (_aten.index, _aten.index_put, _aten.index_put_):
        is_fill = operation.overloadpacket is not _aten.index and args[2].numel() == 1
        return not is_fill and any(index.dtype == torch.bool for index in tensors_in(args[1]))
    return not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(operation.tags)


class Rehearsal(TorchDispatchMode):
    """Notes which tensors from outside the operations use and change, and the first one that cannot be captured."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.obstacle: str | None = None
        self.used: set[torch.UntypedStorage] = set()
        """A graph holds only their addresses, so it must keep them alive."""
        self.changed: list[tuple[Tensor, Tensor]] = []
        """Each tensor that was written to, with its earlier values."""
        self._device = device
        self._made: set[int] = set()

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = list(tensors_in((args, kwargs)))
        self.used.update(tensor.untyped_storage() for tensor in self._from_outside(given))
        arguments = operation._schema.arguments
        values = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
        names = [argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write]
        if operation.overloadpacket in _BATCH_NORMS:
            names += ["running_mean", "running_var"]
        written = self._from_outside(tensors_in([values.get(name) for name in names]))
        self.changed += [(tensor.detach(), tensor.detach().clone()) for tensor in written]

        result = operation(*args, **kwargs)
        results = list(tensors_in(result))
        self._made |= set(map(_address, results)) - set(map(_address, given))
        if reads_on_host(operation, args):
            self.obstacle = self.obstacle or f"loss_of reads a tensor's values on the host, in {operation}"
        elif any(tensor.device.type != self._device.type and tensor.ndim for tensor in given + results):
            self.obstacle = self.obstacle or f"loss_of uses a tensor on the host, in {operation}"
        return result

    def _from_outside(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        return [tensor for tensor in tensors if _address(tensor) not in self._made]


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
