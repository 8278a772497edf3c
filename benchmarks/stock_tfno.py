"""The baseline: the TFNO script that one would write with stock neuraloperator and torch."""

import argparse
from pathlib import Path

import torch
from neuralop import H1Loss
from neuralop.models import TFNO
from torch.utils.data import TensorDataset

from shardwise.data.darcy import DarcyConfig, load_darcy
from stock_training import replicated, shuffled, time_training


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("modes", "width", "batch", "grid", "samples", "steps"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--output", type=Path, required=True)
    size = parser.parse_args()

    data = load_darcy(DarcyConfig(train_resolution=size.grid, generated_train_samples=size.samples), dimensions=2)
    x, y = data.train.tensors
    encoded = TensorDataset(data.normalizer.encode_input(x), data.normalizer.encode_target(y))
    loader = shuffled(encoded, size.batch)
    model = replicated(TFNO((size.modes, size.modes), 1, 1, hidden_channels=size.width, rank=0.42))
    optimizer = torch.optim.Adam(model.parameters(), 8e-3, weight_decay=1e-4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 60 * len(loader))
    h1 = H1Loss(d=2, reduction="mean")

    def step(x: torch.Tensor, y: torch.Tensor) -> None:
        h1(model(x), y).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()

    time_training(step, loader, size.steps, size.output)


if __name__ == "__main__":
    main()
