"""Lets any rank ask for a collective, which the others then join from wherever they are waiting.

Scripts read a sharded model on one rank alone, as `if is_main_process: save_pretrained(...)` does. So the ranks meet
before each collective that Shardwise starts, and there they first serve what any of them has asked for.
"""

import atexit
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from shardwise.distributed import collectives, traffic
from shardwise.distributed.collectives import rank, ranks
from shardwise.errors import ShardwiseError

_serve: Callable[[int], Any] | None = None
_depth = 0


def serve_with(serve: Callable[[int], Any]) -> None:
    """Start meeting before collectives. All ranks call `serve(request)` together, for any rank's request."""
    global _serve
    if _serve is None:
        atexit.register(_meet_at_exit)
    _serve, collectives.before_collective = serve, _meet_unless_together


@contextmanager
def together() -> Iterator[None]:
    """Mark a stretch in which all ranks run the same collectives, so that those need no meeting."""
    global _depth
    _depth += 1
    try:
        yield
    finally:
        _depth -= 1


def ask(request: int) -> Any:
    """Have all ranks serve a request, which is a positive number, and return this rank's result."""
    return _round(request, 0, False)[1][request]


def meet(place: int = 0, flag: bool = False) -> bool:
    """Serve requests until all ranks are here, and return whether any came with `flag`. They must agree on `place`."""
    while True:
        table, served = _round(0, place, flag)
        if not served:
            break
    if len({row[1] for row in table}) > 1:
        raise ShardwiseError(
            "The ranks have called different modules, or one runs the model while another does not. FSDP and ZeRO-3 "
            "gather each module's weights from all ranks, so all must call the same ones: call every expert, with no "
            "rows if need be, and give generate synced_gpus=True. To run a model on one rank alone, run a "
            "copy.deepcopy of it. Or use ddp.yaml."
        )
    return any(row[2] for row in table)


def _round(request: int, place: int, flag: bool) -> tuple[list[list[int]], dict[int, Any]]:
    assert _serve
    with together():
        table = torch.zeros(ranks(), 3, dtype=torch.int64, device="cpu")
        table[rank()] = torch.tensor([request, place, flag], device="cpu")
        add_up_on_host(table)
        rows = table.tolist()
        return rows, {asked: _serve(asked) for asked in sorted({row[0] for row in rows} - {0})}


def add_up_on_host(tensor: torch.Tensor) -> None:
    """Sum a CPU tensor over the ranks, without waiting for a GPU."""
    if ranks() > 1:
        traffic.all_reduce(tensor, group=None if dist.get_backend() == "gloo" else _host_group(dist.group.WORLD))


@cache
def _host_group(world: object) -> Any:
    return dist.new_group(backend="gloo")


def _meet_unless_together() -> None:
    if not _depth and ranks() > 1:
        meet()


def _meet_at_exit() -> None:
    if not hasattr(sys, "last_exc"):  # after an error, the launcher ends the others
        _meet_unless_together()
