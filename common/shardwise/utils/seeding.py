"""The global random generators of Python, NumPy and torch, handled as one."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import xxhash


def derive_seed(*keys: int | str) -> int:
    """Return a seed that depends on the keys alone, on any machine."""
    return xxhash.xxh3_64_intdigest("/".join(map(str, keys)).encode()) >> 1


def seed_host(seed: int) -> None:
    """Seed Python's, NumPy's and torch's CPU generators."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def random_state(device: torch.device) -> dict[str, Any]:
    """Return the state of the host's generators, and of the device's."""
    state = {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.get_rng_state()}
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_random_state(state: dict[str, Any], device: torch.device) -> None:
    """Restore what `random_state` returned."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


@contextmanager
def forked_rng() -> Iterator[None]:
    """Let the body reseed and draw, then put the generators back as they were."""
    cpu = torch.device("cpu")
    state = random_state(cpu)
    try:
        yield
    finally:
        set_random_state(state, cpu)
