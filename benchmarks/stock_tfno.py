"""The baseline: the TFNO script that one would write with stock neuraloperator and torch."""

import argparse
import json
import time
from pathlib import Path

import torch
from neuralop import H1Loss
from neuralop.models import TFNO
from torch.utils.data import DataLoader, TensorDataset

from shardwise.backends.host import peak_memory_bytes
from shardwise.data.darcy import DarcyConfig, load_darcy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("modes", "width", "batch", "grid", "samples", "steps"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--output", type=Path, required=True)
    size = parser.parse_args()

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    data = load_darcy(DarcyConfig(train_resolution=size.grid, generated_train_samples=size.samples), dimensions=2)
    x, y = data.train.tensors
    encoded = TensorDataset(data.normalizer.encode_input(x), data.normalizer.encode_target(y))
    loader = DataLoader(encoded, size.batch, shuffle=True, pin_memory=device.type == "cuda")
    model = TFNO((size.modes, size.modes), 1, 1, hidden_channels=size.width, rank=0.42).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 8e-3, weight_decay=1e-4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 60 * len(loader))
    h1 = H1Loss(d=2, reduction="mean")

    samples = 0
    batches = (batch for _ in range(60) for batch in loader)
    for step, (x, y) in zip(range(size.steps), batches, strict=False):
        h1(model(x.to(device, non_blocking=True)), y.to(device, non_blocking=True)).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        if step in (0, size.steps - 1):
            torch.get_device_module(device).synchronize()
        if step == 0:  # left out, as the recipe leaves it out
            started = time.perf_counter()
        else:
            samples += len(x)
    seconds = time.perf_counter() - started
    result = {"samples_per_second": samples / seconds, "peak_memory_bytes": peak_memory_bytes(device)}
    (size.output / "summary.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
