"""Finds, saves and restores the random generators that a script gave its sampler, data set or collate function."""

import inspect
import random
from collections.abc import Iterator, Mapping
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

_KINDS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_DEPTH, _LONGEST = 6, 16  # longer lists and dicts hold data


def find_generators(**owners: Any) -> dict[str, Any]:
    """Return the generators among the owners' attributes and closures, by path. Global ones are left out."""
    found, seen = {}, {id(torch.default_generator)}
    level = list(owners.items())
    for _ in range(_DEPTH):
        below = []
        for path, value in level:
            if id(value) in seen or isinstance(value, random.SystemRandom):
                continue
            seen.add(id(value))
            if isinstance(value, _KINDS):
                found[path] = value
            else:
                below += [(f"{path}.{name}", member) for name, member in _members(value)]
        level = below
    return found


def _members(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, FunctionType):
        names = {name: value.__globals__.get(name) for name in value.__code__.co_names}
        yield from ((name, member) for name, member in names.items() if isinstance(member, _KINDS))
        if value.__closure__:
            yield from inspect.getclosurevars(value).nonlocals.items()
    elif isinstance(value, MethodType):
        yield "self", value.__self__
    elif isinstance(value, partial):
        yield from enumerate([value.func, *value.args, *value.keywords.values()])
    elif isinstance(value, list | tuple | dict):
        if len(value) <= _LONGEST:
            yield from value.items() if isinstance(value, dict) else enumerate(value)
    elif not isinstance(value, type | ModuleType):
        yield from getattr(value, "__dict__", {}).items()
        yield from ((name, member) for name, member in vars(type(value)).items() if isinstance(member, _KINDS))


def get_states(generators: Mapping[str, Any]) -> dict[str, Any]:
    """Return the generators' states, as values that a checkpoint can hold."""
    return {path: _state_of(generator) for path, generator in generators.items()}


def _state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, random.Random):
        return generator.getstate()
    return _listed(generator.bit_generator.state if hasattr(generator, "bit_generator") else generator.get_state(False))


def _listed(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _listed(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed % 2**32)


def set_states(generators: Mapping[str, Any], states: Mapping[str, Any]) -> None:
    """Reverse `get_states`."""
    for path in generators.keys() & states.keys():
        generator, state = generators[path], states[path]
        if isinstance(generator, random.Random):
            generator.setstate(state)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        else:
            generator.set_state(state)
