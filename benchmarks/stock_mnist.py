"""The baseline: the MNIST training that one would write with stock torch and torchvision."""

import struct
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision import datasets, transforms

from stock_training import RANK, OnDevice, autocast, compiled, parse_options, replicated, shuffled, time_training


class StockModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(1, 32, 3)
        self.bn1 = nn.BatchNorm2d(32)
        self.conv2 = nn.Conv2d(32, 64, 3)
        self.bn2 = nn.BatchNorm2d(64)
        self.dropout1 = nn.Dropout(0.25)
        self.fc1 = nn.Linear(9216, 128)
        self.dropout2 = nn.Dropout(0.5)
        self.fc2 = nn.Linear(128, 10)

    def forward(self, images: Tensor) -> Tensor:
        x = F.relu(self.bn1(self.conv1(images)))
        x = F.max_pool2d(F.relu(self.bn2(self.conv2(x))), 2)
        x = F.relu(self.fc1(self.dropout1(x).flatten(1)))
        return self.fc2(self.dropout2(x))


def write_idx_files(root: Path, samples: int) -> None:
    """Random images and labels, where and how torchvision expects MNIST's."""
    folder = root / "MNIST/raw"
    folder.mkdir(parents=True, exist_ok=True)
    for split, count in (("train", samples), ("t10k", 1)):
        for kind, shape, limit in (("images", (count, 28, 28), 256), ("labels", (count,), 10)):
            header = struct.pack(f">HBB{len(shape)}I", 0, 8, len(shape), *shape)
            values = torch.randint(limit, shape, dtype=torch.uint8)
            (folder / f"{split}-{kind}-idx{len(shape)}-ubyte").write_bytes(header + values.numpy().tobytes())


def main() -> None:
    size = parse_options(__doc__, "batch", "steps")

    torch.manual_seed(0)
    folder = size.output / f"rank{RANK}"
    write_idx_files(folder, size.batch * size.steps)
    transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.1307, 0.3081)])
    images = datasets.MNIST(folder, transform=transform)
    loader = OnDevice(size.batch, images.data, images.targets) if size.tuned else shuffled(images, size.batch, 4)
    model = replicated(StockModel().to(memory_format=torch.channels_last) if size.tuned else StockModel())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=5e-4, fused=size.fused)

    def forward(images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(model((images[:, None] / 255 - 0.1307) / 0.3081 if size.tuned else images), labels)

    loss_of = compiled(forward, size)

    def step(images: Tensor, labels: Tensor) -> None:
        with autocast(size):
            loss = loss_of(images, labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    time_training(step, loader, size)


if __name__ == "__main__":
    main()
