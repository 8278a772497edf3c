"""Training recipes that give the same result on every backend."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shardwise.errors import ShardwiseError

if TYPE_CHECKING:
    from shardwise.accelerator.accelerator import Accelerator
    from shardwise.accelerator.ema import EMA
    from shardwise.accelerator.schedules import one_cycle, step_decay, warmup_cosine
    from shardwise.config import RunConfig
    from shardwise.run.entry import run_recipe
    from shardwise.run.run import Run

__all__ = [
    "EMA",
    "Accelerator",
    "Run",
    "RunConfig",
    "ShardwiseError",
    "one_cycle",
    "run_recipe",
    "step_decay",
    "warmup_cosine",
]

# Loaded on first use, so that the command line starts without torch.
_HOMES = {
    "Accelerator": "accelerator.accelerator",
    "EMA": "accelerator.ema",
    "Run": "run.run",
    "RunConfig": "config",
    "run_recipe": "run.entry",
    "one_cycle": "accelerator.schedules",
    "step_decay": "accelerator.schedules",
    "warmup_cosine": "accelerator.schedules",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'shardwise' has no attribute {name!r}")
    return getattr(import_module(f"shardwise.{_HOMES[name]}"), name)
