"""Loaders that a script built differently on each rank."""

import random
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

sys.path.append(str(Path(__file__).parent.parent))
from loading import prepared
from shardwise import ShardwiseError
from shardwise.distributed.collectives import from_each_rank

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(rank)
random.seed(rank)


class Stream(IterableDataset):
    def __init__(self, numbers, rng=None):
        self.numbers, self.rng = numbers, rng

    def __iter__(self):
        return iter((self.rng or random).sample(self.numbers, len(self.numbers)))


def read(loader):
    return sorted(n for own in from_each_rank(torch.cat(list(loader)).tolist()) for n in own)


numbers = list(range(24))
for loader in (
    DataLoader(numbers, 4, shuffle=True),
    DataLoader(numbers, 4, shuffle=True, generator=torch.Generator().manual_seed(rank)),
    DataLoader(Stream(numbers), 4),
    DataLoader(Stream(numbers), 4, num_workers=1),
    DataLoader(Stream(numbers, random.Random()), 4),
):
    assert read(prepared(loader, rank, 2)) == numbers

for loader in (
    DataLoader(Stream(numbers[rank::2]), 4),
    DataLoader(Stream(numbers * rank), 4),
    DataLoader(numbers, 4, sampler=numbers[rank::2]),
):
    with pytest.raises(ShardwiseError, match="Give every rank the same"):
        read(prepared(loader, rank, 2))

loader = prepared(DataLoader(numbers, 4, shuffle=True), rank, 2)
if rank == 0:
    next(iter(loader))
with pytest.raises(ShardwiseError, match="on all ranks or on none"):
    read(loader)
dist.destroy_process_group()
