"""Collectives of small Python objects. With one process they are plain calls."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from shardwise.errors import ShardwiseError

before_collective: Callable[[], None] = lambda: None  # noqa: E731
"""Replaced by `shardwise.distributed.rendezvous`, once a model is sharded."""
_is_alone = False


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def ranks() -> int:
    return dist.get_world_size() if dist.is_initialized() and not _is_alone else 1


@contextmanager
def alone() -> Iterator[None]:
    """Let rank 0 act as if it were the only one: inside, these collectives are plain calls."""
    global _is_alone
    _is_alone = True
    try:
        yield
    finally:
        _is_alone = False


def barrier() -> None:
    if ranks() > 1:
        before_collective()
        dist.barrier()


def from_each_rank[T](value: T) -> list[T]:
    """Gather a value from every rank, in rank order."""
    if ranks() == 1:
        return [value]
    values: list[Any] = [None] * ranks()
    before_collective()
    dist.all_gather_object(values, value)
    return values


def on_main_rank[T](action: Callable[[], T]) -> T:
    """Run `action` on rank 0 while the others wait, and give all of them its result or its refusal."""
    if ranks() == 1:
        return action()
    outcome: list[Any] = [None, None]
    try:
        outcome[0] = action() if rank() == 0 else None
    except ShardwiseError as error:
        outcome[1] = str(error)
    before_collective()
    dist.broadcast_object_list(outcome)
    if outcome[1] is not None:
        raise ShardwiseError(outcome[1])
    return outcome[0]
