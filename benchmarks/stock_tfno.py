"""The baseline: the TFNO script that one would write with stock neuraloperator and torch."""

import torch
from neuralop import H1Loss
from neuralop.models import TFNO
from torch.utils.data import TensorDataset

from shardwise.data.darcy import DarcyConfig, load_darcy
from stock_training import OnDevice, autocast, compiled, parse_options, replicated, shuffled, time_training


def main() -> None:
    size = parse_options(__doc__, "modes", "width", "batch", "grid", "samples", steps=100)

    tests: dict = {"test_resolutions": [size.grid], "generated_test_samples": 1}
    data = load_darcy(
        DarcyConfig(train_resolution=size.grid, generated_train_samples=size.samples, **tests), dimensions=2
    )
    x, y = data.train.tensors
    encoded = TensorDataset(data.normalizer.encode_input(x), data.normalizer.encode_target(y))
    loader = OnDevice(size.batch, *encoded.tensors) if size.tuned else shuffled(encoded, size.batch)
    model = replicated(TFNO((size.modes, size.modes), 1, 1, hidden_channels=size.width, rank=0.42))
    # Fused Adam takes no complex parameters.
    optimizer = torch.optim.Adam(model.parameters(), 8e-3, weight_decay=1e-4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 60 * len(x) // size.batch)
    h1 = H1Loss(d=2, reduction="mean")
    loss_of = compiled(lambda x, y: h1(model(x), y), size)

    def step(x: torch.Tensor, y: torch.Tensor) -> None:
        with autocast(size):
            loss = loss_of(x, y)
        loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()

    time_training(step, loader, size)


if __name__ == "__main__":
    main()
