"""Makes a deep copy or a pickle of a prepared model a plain model, without what `prepare` has added."""

import copy
import copyreg
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

_HOOKS = tuple(name for name in vars(nn.Module()) if "hook" in name and isinstance(vars(nn.Module())[name], dict))
_ABSENT = object()


@contextmanager
def left_out_of_copies(*models: nn.Module) -> Iterator[None]:
    """Record the attributes, hooks and classes that the body gives to the models' modules."""
    before = {
        module: (type(module), dict(vars(module)), {name: set(vars(module)[name]) for name in _HOOKS})
        for model in models
        for module in model.modules()
        if not hasattr(module, "_c")  # TorchScript's own
    }
    yield
    for module, (kind, attributes, hooks) in before.items():
        now = vars(module)
        changed = {
            name: attributes.get(name, _ABSENT) for name in now if now[name] is not attributes.get(name, _ABSENT)
        }
        added = {key for name in _HOOKS for key in now[name].keys() - hooks[name]}
        if changed or added or type(module) is not kind:
            plain = now.get("__deepcopy__")
            plain = plain if isinstance(plain, _PlainCopy) else _PlainCopy(module, kind)
            kept = ("_parameters", "_buffers", "_flat_weights", "_flat_weight_refs", "training")
            plain.attributes = {name: value for name, value in changed.items() if name not in kept} | plain.attributes
            plain.hooks |= added
            now["__deepcopy__"], now["__reduce_ex__"] = plain, plain.reduce


def offer_as_module(model: nn.Module) -> None:
    """Make `model.module` the model, as it is of the wrappers that scripts expect on several ranks.

    It is a twin with the same attributes, bar this one: scripts unwrap for as long as there is a `module`.
    """
    if not hasattr(model, "module") and not isinstance(model, torch.jit.ScriptModule):
        kind = type(model)
        twin: nn.Module = object.__new__(
            type(kind.__name__, (kind,), {"module": property(), "__module__": kind.__module__})
        )
        object.__setattr__(twin, "__dict__", vars(model))
        vars(model)["module"] = twin


class _PlainCopy:
    def __init__(self, module: nn.Module, kind: type[nn.Module]) -> None:
        self._module, self._kind = module, kind
        self.attributes: dict[str, Any] = {"__deepcopy__": _ABSENT, "__reduce_ex__": _ABSENT}
        self.hooks: set[int] = set()

    def __call__(self, memo: dict[int, Any]) -> nn.Module:
        plain = memo[id(self._module)] = object.__new__(self._kind)
        plain.__setstate__(copy.deepcopy(self._without_additions(vars(self._module)), memo))
        return plain

    def reduce(self, protocol: int) -> tuple[Any, ...]:
        state = self._without_additions(self._kind.__getstate__(self._module))
        return copyreg._reconstructor, (self._kind, object, None), state  # type: ignore[attr-defined]

    def _without_additions(self, state: dict[str, Any]) -> dict[str, Any]:
        state = {name: value for name, value in (state | self.attributes).items() if value is not _ABSENT}
        for name in _HOOKS:
            state[name] = OrderedDict((key, hook) for key, hook in state[name].items() if key not in self.hooks)
        return state | {"_parameters": dict(state["_parameters"].items())}  # ZeRO-3 has a dict class of its own
