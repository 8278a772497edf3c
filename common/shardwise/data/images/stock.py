"""The sets that the recipes train on when they are given no path."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Stock:
    name: str
    recipe: str
    repository: str
    """On the Hugging Face hub."""
    side: int


STOCKS = {
    "mnist": Stock("MNIST", "mnist", "ylecun/mnist", side=28),
    "cifar10": Stock("CIFAR-10", "resnet", "uoft-cs/cifar10", side=32),
}
