"""Batches reach a GPU with the values that a CPU reads, and without a wait."""

import pytest
import torch
from torch.utils.data import TensorDataset

from shardwise.accelerator.loading.transfer import _is_trusted, read_rows, to_device

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
BATCHES = [[3, 1], [0, -1], [2, 2], [5]]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("change", [None, "in place", "replaced"])
def test_a_pass_reads_what_the_data_set_holds_at_the_time(device, change):
    data = TensorDataset(torch.randn(6, 3), torch.arange(6))
    for _ in range(2):
        for number, batch in enumerate(read_rows(data, BATCHES, torch.device(device))):
            torch.testing.assert_close([part.cpu() for part in batch], [t[BATCHES[number]] for t in data.tensors])
            assert batch[0].device.type == (device if number == 1 or (number and not change) else "cpu")
            batch[0].zero_()  # the batch is the script's own
            if change == "in place":
                data.tensors[0].add_(1)
            elif change:
                data.tensors = (data.tensors[0] + 1, data.tensors[1])
        data.tensors[0].numpy()[:] += 1


def test_a_way_that_changes_its_first_batch_is_never_used_again(tmp_path):
    batch = [torch.tensor([1.0, torch.nan])]
    assert _is_trusted(f"{tmp_path} right", batch, lambda: [batch[0].clone()])
    assert not _is_trusted(f"{tmp_path} wrong", batch, lambda: [batch[0] + 1])
    assert not _is_trusted(f"{tmp_path} wrong", batch, lambda: batch)


@pytest.mark.gpu
def test_copies_that_run_ahead_of_a_busy_gpu_neither_wait_nor_overwrite_a_batch():
    gpu, sums = torch.device("cuda"), []
    busy = torch.randn(4096, 4096, device=gpu)
    to_device(torch.ones(2**21), gpu)  # each way's first batch is read back and checked
    list(read_rows(TensorDataset(torch.randn(6, 3)), BATCHES, gpu))
    torch.cuda.set_sync_debug_mode("error")
    try:
        for number in range(20):
            batch = to_device({"x": torch.full((2**21,), number).pin_memory()}, gpu)
            busy @ busy
            sums.append(batch["x"].sum())
        list(read_rows(TensorDataset(torch.randn(6, 3)), BATCHES, gpu))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.stack(sums).tolist() == [number * 2**21 for number in range(20)]
