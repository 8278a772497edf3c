"""Ways to watch calls and imports from outside, so that the code that is watched needs no hooks of its own."""

import sys
from collections.abc import Callable
from functools import wraps
from importlib.util import find_spec
from typing import Any


def before(owner: Any, name: str, action: Callable[..., object]) -> None:
    """Have `action` called with the arguments of each call of `owner.name`, before it."""
    original = getattr(owner, name)

    @wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        action(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, name, wrapper)


def after(owner: Any, name: str, action: Callable[..., object]) -> None:
    """Have `action` called with the arguments of each call of `owner.name`, after it."""
    original = getattr(owner, name)

    @wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        action(*args, **kwargs)
        return result

    setattr(owner, name, wrapper)


class AfterImport:
    """An import hook that calls an action with a module, once the module has been imported."""

    def __init__(self, actions: dict[str, Callable[[Any], None]]) -> None:
        self._actions = actions
        self._searching: set[str] = set()
        for name in actions.keys() & sys.modules.keys():
            actions.pop(name)(sys.modules[name])

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self._actions or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = find_spec(name)
        finally:
            self._searching.remove(name)
        if spec:
            after(spec.loader, "exec_module", self._imported)
        return spec

    def _imported(self, module: Any) -> None:
        if action := self._actions.pop(module.__name__, None):
            action(module)
