"""Collectives through shared memory, for CPU ranks on one Linux machine.

gloo sends through TCP on threads of its own, which must wait for a core that the ranks keep busy. That takes about a
millisecond for the smallest message, and a step with BatchNorm or FSDP has dozens.
"""

import ctypes
import mmap
import os
import select
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from itertools import count
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.distributed.constants import default_pg_timeout

from shardwise.distributed.collectives import from_each_rank, rank, ranks

_CLOSE_ON_EXEC = 1
_BOX_BYTES = 2**20  # small enough to stay in the cache
_SECONDS_BEFORE_SLEEPING = 2e-3  # a core that has gone idle is slow to wake


class SharedMemory:
    """Collectives in which each rank writes to its own box, meets the others, and reads theirs. All make every call.

    Two sets of boxes take turns, so a rank may write the next message while a slower one still reads the last.
    Ranks meet through pipes, which order their memory accesses on any processor, and close when a rank dies.
    """

    def __init__(self, memory: int, to_peers: Mapping[int, int], from_peers: Mapping[int, int]) -> None:
        self._rank, self._ranks, self._to_peers, self._from_peers = rank(), ranks(), to_peers, from_peers
        whole = torch.frombuffer(mmap.mmap(memory, 0), dtype=torch.uint8)
        self._boxes, self._next_boxes = whole.view(2, self._ranks, -1)

    def all_reduce(self, tensor: Tensor) -> None:
        """Sum in place, in the order of the ranks, so that an element's bits do not depend on its place."""
        flat, room = tensor.detach().view(-1), _BOX_BYTES // tensor.itemsize
        for start in range(0, len(flat), room):
            piece = flat[start : start + room]
            boxes = self._take_turn().view(tensor.dtype)[:, : piece.numel()]
            boxes[self._rank].copy_(piece)
            if any(size != tensor.nbytes for size in self._meet(tensor.nbytes)):
                raise RuntimeError("The ranks are summing tensors of different sizes.")
            if self._ranks == 2:
                piece.add_(boxes[1 - self._rank])
                continue
            total, *others = boxes.tensor_split(self._ranks, dim=1)[self._rank]
            for other in others:
                total.add_(other)
            self._meet(0)
            piece.copy_(boxes[0])

    def exchange(self, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor]) -> None:
        """Send and receive tensors, both keyed by the other rank."""
        sent, received = ({peer: _bytes_of(t) for peer, t in side.items()} for side in (outgoing, incoming))
        longest = max(map(len, sent.values()), default=0)
        room = _BOX_BYTES // self._ranks
        for start in count(0, room):
            boxes, end = self._take_turn().unfold(1, room, room).numpy(), start + room
            for peer, data in sent.items():
                boxes[self._rank, peer, : len(data[start:end])] = data[start:end]
            longest = max(longest, *self._meet(longest))
            for peer, data in received.items():
                data[start:end] = boxes[peer, self._rank, : len(data[start:end])]
            if end >= longest:
                return

    def _take_turn(self) -> Tensor:
        self._boxes, self._next_boxes = self._next_boxes, self._boxes
        return self._boxes

    def _meet(self, number: int) -> list[int]:
        """Wait for all other ranks, and return the numbers that they came with."""
        for pipe in self._to_peers.values():
            os.write(pipe, number.to_bytes(8))
        return [self._hear(peer) for peer in self._from_peers]

    def _hear(self, peer: int) -> int:
        pipe, waiting = self._from_peers[peer], select.poll()
        waiting.register(pipe, select.POLLIN)
        sleeps_at = time.monotonic() + _SECONDS_BEFORE_SLEEPING
        while not waiting.poll(0):
            if time.monotonic() < sleeps_at:
                os.sched_yield()
            elif not waiting.poll(1000 * default_pg_timeout.total_seconds()):
                raise RuntimeError(f"Timed out waiting for rank {peer}.")
        if not (message := os.read(pipe, 8)):
            raise RuntimeError(f"Connection to rank {peer} closed by peer.")
        return int.from_bytes(message)


def _bytes_of(tensor: Tensor) -> np.ndarray:
    return tensor.detach().view(-1).view(torch.uint8).numpy()


@cache
def connect() -> SharedMemory | None:
    """Set up shared memory, or return None if a rank cannot open another's files, as between containers.

    The memory has no name, so it is not limited by /dev/shm, and no crash can leave it behind.
    """
    memory = ctypes.CDLL(None).memfd_create(b"shardwise", _CLOSE_ON_EXEC)  # standalone Pythons lack os.memfd_create
    os.ftruncate(memory, 2 * ranks() * _BOX_BYTES)
    pipes = {peer: os.pipe() for peer in range(ranks()) if peer != rank()}
    offers = from_each_rank((_address(memory), {peer: _address(ends[0]) for peer, ends in pipes.items()}))
    link = None
    with suppress(OSError):
        from_peers = {peer: _open(*offers[peer][1][rank()], os.O_RDONLY) for peer in pipes}
        link = SharedMemory(_open(*offers[0][0], os.O_RDWR), {peer: pipes[peer][1] for peer in pipes}, from_peers)
    return link if all(from_each_rank(link is not None)) else None


def _address(descriptor: int) -> tuple[Path, os.stat_result]:
    return Path(f"/proc/{os.getpid()}/fd/{descriptor}"), os.fstat(descriptor)


def _open(path: Path, identity: os.stat_result, flags: int) -> int:
    if not os.path.samestat(path.stat(), identity):  # that process number is another process's here
        raise FileNotFoundError(path)
    return os.open(path, flags)
