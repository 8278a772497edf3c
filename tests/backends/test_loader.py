"""The prepared loader gives the same samples on any number of ranks."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Dataset

from properties import quick
from shardwise.backends.loader import ShardedLoader
from shardwise.distributed.batching import BatchPlan, Placement


class Augmented(Dataset):
    def __len__(self):
        return 13

    def __getitem__(self, index):
        return index, torch.rand(()) + np.random.rand()


def one_epoch(processes, limit, epoch, first_batch=0, seed=0, workers=0):
    """Every sample with its augmentation, in the order that the ranks meet them."""
    by_rank = []
    for rank in range(processes):
        announced = []
        loader = ShardedLoader(
            DataLoader(Augmented(), 4, shuffle=True, num_workers=workers),
            BatchPlan(4, processes, limit),
            placement=Placement(rank, processes),
            seed=seed,
            device=torch.device("cpu"),
            announce=announced.append,
        )
        loader.set_epoch(epoch, first_batch)
        by_rank.append([torch.stack(batch, 1).tolist()[: announced[-1].samples] for batch in loader])
    return [sample for round_ in zip(*by_rank, strict=True) for micro in round_ for sample in micro]


@quick
@given(st.integers(1, 5), st.integers(1, 4), st.integers(0, 50), st.integers(0, 4))
def test_order_and_augmentation_depend_on_seed_and_epoch_alone(processes, limit, epoch, first_batch):
    stream = torch.get_rng_state()
    whole = one_epoch(1, 4, epoch)
    assert one_epoch(processes, limit, epoch, first_batch) == whole[4 * first_batch :]
    assert sorted(whole) != sorted(one_epoch(1, 4, epoch + 1))
    assert whole != one_epoch(1, 4, epoch, seed=1)
    assert torch.equal(stream, torch.get_rng_state())


def test_worker_processes_change_nothing():
    assert one_epoch(2, 1, 3, workers=2) == one_epoch(1, 4, 3)
