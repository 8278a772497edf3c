"""Seeded messages of awkward sizes, through gloo and through shared memory. Each rank checks what it gets."""

import random

import pytest
import torch

from shardwise.distributed import shared_memory, traffic
from shardwise.distributed.collectives import rank, ranks

SIZES = (0, 1, 2, 5, 1000, 2**18 - 1, 2**18, 2**18 + 1, 700_001)


def message(source, target, size, dtype):
    return ((torch.arange(size) + 7 * source + 3 * target) % 19).to(dtype)


def check_collectives():
    """Returns how many messages were checked."""
    draw, peers, checked = random.Random(0), [peer for peer in range(ranks()) if peer != rank()], 0
    assert shared_memory.connect()
    for shared in (True, False):
        traffic.use_shared_memory(shared)
        for size in SIZES:
            dtype = draw.choice([torch.float64, torch.float32, torch.bfloat16])
            total = message(rank(), 0, size, dtype)
            traffic.all_reduce(total)
            assert torch.equal(total, sum(message(source, 0, size, dtype) for source in range(ranks())))

            sizes = [[draw.choice(SIZES) for _ in range(ranks())] for _ in range(ranks())]
            incoming = {peer: torch.empty(sizes[peer][rank()], dtype=dtype) for peer in peers}
            traffic.exchange({peer: message(rank(), peer, sizes[rank()][peer], dtype) for peer in peers}, incoming)
            assert all(torch.equal(got, message(peer, rank(), len(got), dtype)) for peer, got in incoming.items())
            checked += 2
    with pytest.raises(RuntimeError, match="different sizes"):
        shared_memory.connect().all_reduce(torch.zeros(1 + rank()))
    return checked
