"""The baseline: the ResNet-50 training that one would write with stock torchvision, on CIFAR-sized images at 224."""

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import Dataset
from torchvision import models, transforms

from stock_training import OnDevice, autocast, compiled, parse_options, replicated, shuffled, time_training

CLASSES = 10


class GeneratedImages(Dataset):
    """Holds and serves random images as torchvision's CIFAR10 does its own."""

    def __init__(self, samples: int, side: int) -> None:
        self.data = torch.randint(256, (samples, 32, 32, 3), dtype=torch.uint8).numpy()
        self.targets = torch.randint(CLASSES, (samples,)).tolist()
        self.transform = transforms.Compose(
            [transforms.Resize(side), transforms.ToTensor(), transforms.Normalize(0.5, 0.5)]
        )

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(Image.fromarray(self.data[index])), self.targets[index]


def main() -> None:
    size = parse_options(__doc__, "batch", "steps", model="resnet50", side=224)

    torch.manual_seed(0)
    images = GeneratedImages(size.batch * size.steps, size.side)
    tensors = torch.from_numpy(images.data), torch.tensor(images.targets)
    loader = OnDevice(size.batch, *tensors) if size.tuned else shuffled(images, size.batch, 8)
    network = models.get_model(size.model, num_classes=CLASSES)
    if size.tuned:
        network.to(memory_format=torch.channels_last)
    model = replicated(network)
    forward = compiled(model, size)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9, fused=size.fused)

    def step(images: Tensor, labels: Tensor) -> None:
        if size.tuned:
            images = F.interpolate(images.permute(0, 3, 1, 2) / 127.5 - 1, size.side, mode="bilinear")
        with autocast(size):
            loss = F.cross_entropy(forward(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    time_training(step, loader, size)


if __name__ == "__main__":
    main()
