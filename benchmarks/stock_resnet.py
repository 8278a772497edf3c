"""The baseline: the ResNet-50 training that one would write with stock torchvision, on CIFAR-sized images at 224."""

import argparse
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import Dataset
from torchvision import models, transforms

from stock_training import replicated, shuffled, time_training

CLASSES = 10


class GeneratedImages(Dataset):
    """Holds and serves random images as torchvision's CIFAR10 does its own."""

    def __init__(self, samples: int) -> None:
        self.data = torch.randint(256, (samples, 32, 32, 3), dtype=torch.uint8).numpy()
        self.targets = torch.randint(CLASSES, (samples,)).tolist()
        self.transform = transforms.Compose(
            [transforms.Resize(224), transforms.ToTensor(), transforms.Normalize(0.5, 0.5)]
        )

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(Image.fromarray(self.data[index])), self.targets[index]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("batch", "steps"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--output", type=Path, required=True)
    size = parser.parse_args()

    torch.manual_seed(0)
    images = GeneratedImages(size.batch * size.steps)
    loader = shuffled(images, size.batch)
    model = replicated(models.resnet50(num_classes=CLASSES))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)

    def step(images: Tensor, labels: Tensor) -> None:
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    time_training(step, loader, size.steps, size.output)


if __name__ == "__main__":
    main()
