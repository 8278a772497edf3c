"""Stand-ins for sharded parameters, which give a script the whole value wherever it reads or writes one."""

from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from shardwise.errors import ShardwiseError

_PROPERTIES = (
    "shape ndim dtype device layout requires_grad is_leaf grad_fn is_cpu is_cuda is_meta is_sparse itemsize nbytes"
)
_METHODS = "size dim numel nelement element_size is_floating_point is_complex requires_grad_ __len__ __hash__"
_NEEDS_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(Tensor, name) for name in _METHODS.split()),
    Tensor.requires_grad.__set__,  # type: ignore[attr-defined]
    torch.numel,
    torch.is_floating_point,
    torch.is_complex,
}


class Owner(Protocol):
    def whole(self, name: str) -> Tensor: ...

    def whole_gradient(self, name: str) -> Tensor | None: ...

    def set_gradient(self, name: str, gradient: Tensor | None) -> None: ...


class ParameterProxy(nn.Parameter):
    """The script's own parameter object, once a backend holds its values. Operations on it get the whole tensor."""

    _owner: Owner
    _name: str

    @classmethod
    def convert(cls, parameter: Any, owner: Owner, name: str, dtype: torch.dtype, device: torch.device) -> None:
        """Free a parameter's memory and make it a proxy, so that every reference that the script holds stays good."""
        parameter.grad = None
        parameter.data = torch.zeros((), dtype=dtype, device=device).expand(parameter.shape)
        parameter._owner, parameter._name, parameter.__class__ = owner, name, cls

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _NEEDS_NO_VALUES:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs or {})
        if function is torch.autograd.grad:
            raise ShardwiseError("torch.autograd.grad cannot differentiate by sharded parameters. Use ddp.yaml.")
        wholes, kwargs = tree_map_only(cls, cls._whole, (args, kwargs or {}))
        result = function(*wholes, **kwargs)
        return args[0] if args and result is wholes[0] else result  # or `p -= step` would rebind p

    def _whole(self) -> Tensor:
        return self._owner.whole(self._name)

    @property
    def data(self) -> Tensor:
        return self._whole().data

    @data.setter
    def data(self, value: Tensor) -> None:
        if (value.shape, value.dtype, value.device) != (self.shape, self.dtype, self.device):
            raise ShardwiseError(
                f"The script changes the shape, type or device of {self._name}, which is sharded. "
                "Do that before accelerator.prepare, or to a copy.deepcopy of the model."
            )
        self.data.copy_(value)

    @property
    def grad(self) -> Tensor | None:
        return self._owner.whole_gradient(self._name)

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        self._owner.set_gradient(self._name, value)

    def register_hook(self, hook: Any) -> Any:
        raise ShardwiseError(f"A gradient hook on {self._name} would never run, since it is sharded. Use ddp.yaml.")

    register_post_accumulate_grad_hook = register_hook

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return memo.setdefault(id(self), nn.Parameter(self.data.clone(), self.requires_grad))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._whole())
