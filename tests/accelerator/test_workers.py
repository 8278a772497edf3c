"""Loader workers."""

import os

import pytest
from torch.utils.data import DataLoader

from launching import as_a_rank
from shardwise import Accelerator


class Readers:
    def __init__(self):
        self.label = lambda: "first"  # a forkserver could not pickle it

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index, os.getpid(), self.label()


@pytest.fixture
def prepare():
    with as_a_rank():
        yield Accelerator().prepare


def test_persistent_workers_start_once_and_serve_a_pass_that_was_left_early(prepare):
    loader = prepare(DataLoader(Readers(), 1, num_workers=2, persistent_workers=True))
    next(iter(loader))
    passes = [[(int(index), int(pid)) for index, pid, _ in loader] for _ in range(2)]
    assert passes[0] == passes[1]
    assert [index for index, _ in passes[0]] == [0, 1, 2, 3]
    assert len({pid for _, pid in passes[0]} - {os.getpid()}) == 2
    assert [(int(a[0]), int(b[0])) for a in loader for b in loader] == [(a, b) for a in range(4) for b in range(4)]


def test_other_workers_see_what_the_script_changed_between_passes(prepare):
    loader = prepare(DataLoader(data := Readers(), 4, num_workers=1))
    assert next(iter(loader))[2][0] == "first"
    data.label = lambda: "second"
    assert next(iter(loader))[2][0] == "second"
