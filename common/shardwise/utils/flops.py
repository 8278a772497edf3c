"""Counts the floating-point operations of a model's forward and backward pass, on a copy that holds no values."""

import copy
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_aten = torch.ops.aten
_IN_PLACE = {_aten.addmm_: _aten.addmm, _aten.baddbmm_: _aten.baddbmm}
# Products for which torch has no formula.
_UNCOUNTED = (_aten.addbmm, _aten.addbmm_, _aten._trilinear, _aten.conv_tbc, _aten._cdist_forward)


def on_meta(value: Any) -> Any:
    """Return nested tensors as new ones on the meta device, with their shapes and types."""

    def empty(tensor: Tensor) -> Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta", requires_grad=tensor.requires_grad)

    return tree_map_only(Tensor, empty, value)


def count_flops(model: nn.Module, calls: list[tuple[tuple, dict, bool]], shared: tuple[object, ...] = ()) -> int:
    """Count the matrix products, convolutions and attention of `calls` to a model, and of their backward passes.

    Recomputation is left out. It raises if the model needs values, or uses an operator whose cost is unknown.

    Args:
        calls: Each call's positional and keyword arguments, `on_meta`, and whether it records gradients.
        shared: Objects that the model may refer to, and that must not be copied with it.
    """
    memo: dict[int, Any] = {id(value): value for value in shared}
    for module in model.modules():
        held = [*module.parameters(recurse=False), *module.buffers(recurse=False), *vars(module).values()]
        for tensor in held:
            if isinstance(tensor, Tensor) and id(tensor) not in memo:
                empty = on_meta(tensor)
                is_parameter = isinstance(tensor, nn.Parameter)
                memo[id(tensor)] = nn.Parameter(empty, empty.requires_grad) if is_parameter else empty
    twin = copy.deepcopy(model, memo).train()
    for module in twin.modules():
        if isinstance(module, _BatchNorm):  # it has no products, and in training would ask for a prepared model
            module.eval()
    with _meta_has_no_autocast(), _Counter() as counter:
        for args, kwargs, trains in calls:
            counter.is_backward = False
            with torch.set_grad_enabled(trains):
                outputs = [leaf for leaf in tree_leaves(twin(*args, **kwargs)) if getattr(leaf, "requires_grad", False)]
            if trains and not outputs and any(parameter.requires_grad for parameter in twin.parameters()):
                raise NotImplementedError("The model's output holds no tensor to differentiate.")
            counter.is_backward = True
            torch.autograd.backward(outputs, [torch.empty_like(output) for output in outputs])
    return counter.flops


def _meta_has_no_autocast() -> AbstractContextManager[Any]:
    """Let layers query and switch off autocast for their input's device. For the meta device, torch would raise."""
    is_enabled, autocast = torch.is_autocast_enabled, torch.autocast

    def switch(device_type: str, *args: Any, **kwargs: Any) -> AbstractContextManager[Any]:
        return nullcontext() if device_type == "meta" else autocast(device_type, *args, **kwargs)

    return patch.multiple(
        torch, autocast=switch, is_autocast_enabled=lambda *device: device != ("meta",) and is_enabled(*device)
    )


class _Counter(TorchDispatchMode):
    """Applies torch's formulas. Its FlopCounterMode would count recomputation, and unknown operators as free."""

    def __init__(self) -> None:
        from torch.utils.flop_counter import flop_registry

        super().__init__()
        self.flops, self.is_backward, self._formulas = 0, False, flop_registry

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, packet = kwargs or {}, operation.overloadpacket
        formula = self._formulas.get(_IN_PLACE.get(packet, packet))
        if not formula and (operation.namespace not in ("aten", "prims") or packet in _UNCOUNTED):
            raise NotImplementedError(f"The cost of {operation} is unknown.")
        result = operation(*args, **kwargs)
        if formula and not (self.is_backward and torch.is_grad_enabled()):  # a recomputation records gradients
            flops = formula(*args, **{key: kwargs[key] for key in kwargs if key != "out"}, out_val=result)
            if packet is _aten.convolution_backward:  # torch's formula ignores groups in the weight's gradient
                forward = self._formulas[_aten.convolution](*args[1:9], out_val=args[0])
                flops = forward * sum(args[-1][:2])
            self.flops += flops * (4 if args[0].is_complex() else 1)
        return result
