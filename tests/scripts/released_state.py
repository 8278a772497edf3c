"""Trains for two epochs. `save FOLDER` saves after the first; `load FOLDER` loads that and checks the second.

The release wrote tests/stored/format1-state-* with it.
"""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import shardwise


class Tally:
    seen = 0

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


def build(seed):
    torch.manual_seed(0)
    loader = DataLoader(TensorDataset(torch.randn(12, 3), torch.randn(12, 1)), batch_size=4)
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 3), nn.Linear(3, 1))
    model[2].bias.requires_grad_(False)
    model.register_buffer("mark", torch.randn(2))
    groups = [[p for p in model.parameters() if p.ndim == ndim] for ndim in (2, 1)]
    optimizer = torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0}], lr=0.05)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5), loader


def epoch(backward, model, optimizer, scheduler, loader):
    for x, y in loader:
        backward(nn.functional.mse_loss(model(x), y))
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()


def check_load(accelerator, folder):
    plain = build(1)
    for _ in range(2):
        epoch(torch.Tensor.backward, *plain)
    prepared, tally = accelerator.prepare(*build(2)), Tally()
    accelerator.register_for_checkpointing(tally)
    accelerator.load_state(folder)
    epoch(accelerator.backward, *prepared)
    assert tally.seen == 12
    torch.testing.assert_close(dict(accelerator.get_state_dict(prepared[0])), dict(plain[0].state_dict()))


if __name__ == "__main__":
    accelerator = shardwise.Accelerator()
    if sys.argv[1] == "load":
        check_load(accelerator, sys.argv[2])
    else:
        prepared, tally = accelerator.prepare(*build(1)), Tally()
        accelerator.register_for_checkpointing(tally)
        epoch(accelerator.backward, *prepared)
        tally.seen = 12
        accelerator.save_state(sys.argv[2])
