"""Prepared loaders, against stock Accelerate's on one process."""

import json
import random
import subprocess

import accelerate
import numpy as np
import pytest
import torch
from accelerate import skip_first_batches
from accelerate.state import GradientState
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    get_worker_info,
)

from launching import ROOT, as_a_rank, launcher
from loading import on_ranks, parts, prepared, rows
from shardwise.checkpoints.registered import decode, encode

quick = settings(max_examples=80, derandomize=True, deadline=None, database=None)
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture(autouse=True)
def own_state():
    with as_a_rank():
        yield


def stock(loader):
    return accelerate.Accelerator(cpu=True).prepare(loader)


def listed(loader):
    return [batch.tolist() for batch in loader]


def own(seed=5):
    return torch.Generator().manual_seed(seed)


def steps_of(loader, accumulation):
    """Whether each item of a pass closes a step, by Accelerate's own count."""
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=accumulation)
    closes = []
    for _ in loader:
        with accelerator.accumulate():
            closes.append((accelerator.sync_gradients, accelerator.gradient_state.remainder))
    return closes


@quick
@given(st.integers(1, 30), st.integers(1, 9), st.integers(1, 4), st.booleans(), st.integers(1, 5))
def test_ranks_share_stocks_batches_and_steps(size, batch, accumulation, drop_last, ranks):
    def make():
        return DataLoader(range(size), batch, shuffle=True, drop_last=drop_last, generator=own())

    reference, loaders = stock(make()), on_ranks(make, ranks)
    for _ in range(2):
        assert rows(loaders) == listed(reference)
    expected = steps_of(reference, accumulation)
    for loader in loaders:
        assert steps_of(loader, accumulation) == expected
        assert (len(loader), loader.iteration) == (len(reference), reference.iteration)


class Buckets:
    """Batches of uneven sizes, from a generator of its own and the epoch."""

    def __init__(self):
        self.rng, self.epoch = np.random.default_rng(1), 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        yield from np.split(self.rng.permutation(11), [1, 3 + self.epoch])


class Shifted:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 11

    def __getitem__(self, index):
        return index + 100 * self.epoch


class Stream(IterableDataset):
    def __init__(self):
        self.start, self.step, self.rng = 0, 1, random.Random(3)

    def __iter__(self):
        return (number + 100 * self.rng.randrange(9) for number in range(self.start, 13, self.step))


def by_worker(worker):
    info = get_worker_info()
    info.dataset.start, info.dataset.step = worker, info.num_workers


def streamed():
    from datasets import Dataset

    data = Dataset.from_dict({"x": range(21)}).to_iterable_dataset(num_shards=3).shuffle(seed=1, buffer_size=4)
    return DataLoader(data, 4, collate_fn=lambda samples: torch.tensor([sample["x"] for sample in samples]))


WORKERS = {"num_workers": 2, "multiprocessing_context": "fork"}
LOADERS = {
    "generator": lambda: DataLoader(range(11), 4, shuffle=True, generator=own()),
    "workers": lambda: DataLoader(range(11), 4, True, generator=own(), persistent_workers=True, **WORKERS),
    "weighted": lambda: DataLoader(range(11), 4, sampler=WeightedRandomSampler(range(11), 14, generator=own())),
    "distributed": lambda: DataLoader(range(11), 4, sampler=DistributedSampler(range(11), 1, 0)),
    "batch sampler": lambda: DataLoader(range(11), batch_sampler=Buckets()),
    "data with epochs": lambda: DataLoader(Shifted(), 4),
    "whole items": lambda: DataLoader(torch.arange(12).view(3, 4), None),
    "empty": lambda: DataLoader([], 4),
    "stream": lambda: DataLoader(Stream(), 4),
    "stream with workers": lambda: DataLoader(Stream(), 3, worker_init_fn=by_worker, drop_last=True, **WORKERS),
    "datasets stream": streamed,
}


@pytest.mark.parametrize("name", LOADERS)
def test_the_scripts_own_loader_decides_the_batches(name):
    reference, loaders = stock(LOADERS[name]()), on_ranks(LOADERS[name], 2, limit=1 if name == "generator" else None)
    for epoch in (None, None, 5, None):
        for loader in (reference, *loaders) if epoch else ():
            loader.set_epoch(epoch)
        assert rows(loaders) == listed(reference)


def test_lists_of_indices_without_a_batch_size_are_divided():
    def make():
        return DataLoader(
            torch.arange(11), None, sampler=BatchSampler(RandomSampler(range(11), generator=own()), 4, False)
        )

    assert rows(on_ranks(make, 2)) == listed(make())
    assert [len(part) for part in prepared(make(), 1, 2)] == [2, 2, 1]


def test_a_distributed_sampler_is_not_divided_twice():
    loaders = [prepared(DataLoader(range(11), 4, sampler=DistributedSampler(range(11), 2, r)), r, 2) for r in (0, 1)]
    assert rows(loaders) == listed(stock(LOADERS["distributed"]()))


def test_it_has_the_attributes_of_the_scripts_loader_and_of_stocks():
    class Mine(DataLoader):
        classes = 7

    loader, reference = prepared(Mine(range(11), 4), 1, 2), stock(DataLoader(range(11), 4))
    assert isinstance(loader, DataLoader) and (loader.classes, loader.batch_size, loader.num_workers) == (7, 4, 0)
    for each in (loader, reference):
        next(iter(each))
        assert GradientState().active_dataloader is each
    for name in ("total_batch_size", "total_dataset_length", "remainder", "end_of_dataloader", "iteration", "dataset"):
        assert getattr(loader, name) == getattr(reference, name)


def test_pieces_know_their_place():
    loader = prepared(DataLoader(range(10), 7), 1, 2, limit=2, number=3)
    pieces = [(loader.tracker.current, loader.end_of_dataloader) for _ in loader]
    assert [(p.key, p.offset, p.is_first, p.is_last, end) for p, end in pieces] == [
        ((3, 0, 0), 2, True, False, False),
        ((3, 0, 0), 6, False, True, False),
        ((3, 0, 1), 2, True, True, True),
    ]
    assert len(list(prepared(DataLoader(range(40), batch_sampler=[range(40)]), 0, 2))) == 1


class Augmented:
    def __len__(self):
        return 13

    def __getitem__(self, index):
        return torch.rand(()) + np.random.rand() + random.random() + 10 * index


def augmented(ranks=1, epoch=0, first=0, workers=0, **options):
    loaders = on_ranks(lambda: DataLoader(Augmented(), 4, shuffle=True, num_workers=workers), ranks, **options)
    for loader in loaders:
        loader.set_epoch(epoch, first)
    return rows(loaders)


@quick
@given(st.integers(1, 5), st.integers(1, 4), st.integers(0, 50), st.integers(0, 4), st.sampled_from([None, 0]))
def test_order_and_augmentation_depend_on_seed_and_epoch_alone(ranks, limit, epoch, first, seed):
    before = torch.get_rng_state()
    whole = augmented(epoch=epoch, seed=seed)
    assert augmented(ranks, epoch, first, limit=limit, seed=seed) == whole[first:]
    assert whole not in (augmented(epoch=epoch + 1), augmented(epoch=epoch, seed=1), augmented(epoch=epoch, number=1))
    assert torch.equal(before, torch.get_rng_state())


def test_workers_change_nothing_and_every_draw_is_new():
    assert augmented(2, 3, workers=2, limit=1) == augmented(1, 3)
    loader = prepared(DataLoader(TensorDataset(torch.arange(99)), 9, shuffle=True))
    assert next(iter(loader))[0].tolist() != next(iter(loader))[0].tolist()
    assert len(set(*listed(prepared(DataLoader(Augmented(), 5, sampler=[2] * 5))))) == 5


@pytest.mark.parametrize("name", ["generator", "distributed", "stream"])
def test_skipping_is_stocks(name):
    reference, loaders = stock(LOADERS[name]()), on_ranks(LOADERS[name], 2)
    assert rows(loaders) == listed(reference)
    rest, ours = skip_first_batches(reference, 2), [skip_first_batches(loader, 2) for loader in loaders]
    assert rows(ours) == listed(rest)
    assert name == "stream" or len(ours[0]) == len(rest)
    assert rows(loaders) == listed(reference)


def stored(state):
    tensors = []
    text = json.dumps(encode(state, lambda tensor: tensors.append(tensor.clone()) or len(tensors) - 1))
    return decode(json.loads(text), tensors.__getitem__)


@pytest.mark.parametrize("by_itself", [False, True])
@pytest.mark.parametrize("name", ["global", "generator", "distributed", "batch sampler", "stream", "datasets stream"])
def test_a_state_saved_at_any_batch_resumes_exactly_on_other_ranks(name, by_itself):
    make = LOADERS.get(name, lambda: DataLoader(Augmented(), 4, shuffle=True))
    loader, seen, states = prepared(make()), [], []
    for _ in range(4):
        for number, batch in enumerate(loader, 1):
            seen.append(batch.tolist())
            states.append((stored(loader.state_dict()), 0 if loader.end_of_dataloader else number))
    for done, (state, skip) in enumerate(states[: len(seen) // 2], 1):
        loaders = on_ranks(make, 2)
        for each in loaders:
            each.use_stateful_dataloader = by_itself
            each.load_state_dict(state)
        rest = rows(loaders if by_itself else [each.skipping(skip) for each in loaders]) + rows(loaders)
        assert rest == seen[done : done + len(rest)] and len(rest) > 3


def test_a_state_brings_its_seed():
    saved, resumed = (prepared(DataLoader(Augmented(), 4, shuffle=True), seed=seed) for seed in (1, 2))
    resumed.load_state_dict(saved.state_dict())
    assert listed(resumed) == listed(saved)


def test_after_a_break_only_a_script_that_skips_repeats_the_pass():
    expected, loader = prepared(LOADERS["generator"]()), prepared(LOADERS["generator"]())
    next(iter(loader))
    skips, goes_on = on_ranks(LOADERS["generator"], 1) + on_ranks(LOADERS["generator"], 1)
    for each in (skips, goes_on):
        each.load_state_dict(loader.state_dict())
    assert listed(skips.skipping(1)) == listed(expected)[1:]
    assert listed(goes_on) == listed(loader)


TEXTS = [torch.arange(1, 2 + number * 5 % 7) for number in range(70)]


def padded(samples):
    return torch.nn.utils.rnn.pad_sequence(samples, batch_first=True)


def mixup(samples):
    x, order, weight = padded(samples).float(), torch.randperm(len(samples)), torch.rand(())
    return {"x": weight * x + (1 - weight) * x[order], "weight": weight, "names": [str(len(s)) for s in samples]}


class Masking:
    def __init__(self):
        self.generator, self.calls = own(), 0

    def __call__(self, samples):
        self.calls += 1
        x = torch.stack([sample[:1] for sample in samples])
        return x * self.calls + torch.rand(x.shape, generator=self.generator)


@pytest.mark.parametrize("ranks, limit", [(3, None), (2, 2)])
def test_a_part_is_a_slice_of_the_whole_collated_batch(ranks, limit):
    def both(collate, data=TEXTS):
        def make():
            return DataLoader(data, 7, collate_fn=collate())

        return zip(prepared(make()), parts(on_ranks(make, ranks, limit=limit)), strict=True)

    late_padding = [torch.ones(7)] * 49 + TEXTS
    for whole, pieces in (*both(lambda: padded), *both(lambda: padded, late_padding), *both(Masking)):
        assert torch.equal(torch.cat(pieces), whole)
    for whole, pieces in both(lambda: torch.nn.utils.rnn.pad_sequence):  # time-major, with as many steps as samples
        assert torch.equal(torch.cat(pieces, 1), whole)
    for whole, pieces in both(lambda: mixup):
        assert torch.equal(torch.cat([piece["x"] for piece in pieces]), whole["x"])
        assert [name for piece in pieces for name in piece["names"]] == whole["names"]
        assert all(piece["weight"] == whole["weight"] for piece in pieces)
    for whole, pieces in both(lambda: lambda samples: (torch.cat(samples), len(samples))):  # packed: no slice
        assert torch.equal(torch.cat([tokens for tokens, _ in pieces]), whole[0])
        assert sum(count for _, count in pieces) == 7


def test_a_rank_reads_only_its_own_samples_once_the_collate_is_seen_to_go_row_by_row():
    class Logged(Shifted):
        def __getitem__(self, index):
            read.append(index)
            return torch.tensor([index])

    read = []
    list(prepared(DataLoader(Logged(), 8, sampler=range(80), collate_fn=torch.stack), 1, 2))
    assert [index for index in read if index >= 32] == [index for index in range(32, 80) if index % 8 >= 4]


def test_a_transform_of_a_hugging_face_data_set_sees_the_whole_batch():
    from datasets import Dataset

    data = Dataset.from_dict({"x": [text.tolist() for text in TEXTS]})
    data.set_transform(lambda batch: {"x": padded([*map(torch.tensor, batch["x"])])})
    for whole, pieces in zip(DataLoader(data, 7), parts(on_ranks(lambda: DataLoader(data, 7), 3)), strict=True):
        assert torch.equal(torch.cat([piece["x"] for piece in pieces]), whole["x"])


def test_what_differs_between_ranks_is_made_equal_or_refused():
    command = [*launcher("torchrun"), ROOT / "tests/scripts/unequal_loaders.py"]
    result = subprocess.run([*map(str, command)], capture_output=True, text=True, timeout=120, check=False)
    assert result.returncode == 0, result.stderr
