"""The images that a recipe trains on without a path: MNIST or CIFAR-10, downloaded, or generated patterns."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from shardwise.data.download import cached_download
from shardwise.data.images.store import PreparedImages
from shardwise.data.splits import Split

VERSION = 1  # stands for the pixels in the fingerprint: raise it with any change to them
WAVES = np.array([(0, 1), (1, 0), (0, 3), (3, 0), (1, 1), (3, 3), (0, 6), (6, 0), (6, 6), (1, 6)])  # down, across
NOISE = 40
BLOCK_IMAGES = 1024


@dataclass(frozen=True)
class StandardSet:
    """A standard data set, and where to download it."""

    name: str
    recipe: str
    repository: str
    """On the Hugging Face hub."""
    side: int


STANDARD_SETS = {
    "mnist": StandardSet("MNIST", "mnist", "ylecun/mnist", side=28),
    "cifar10": StandardSet("CIFAR-10", "resnet", "uoft-cs/cifar10", side=32),
}


def download(stock: StandardSet) -> Path:
    """Return a cached folder with a set's Parquet files, downloading them the first time."""

    def fetch(folder: Path) -> None:
        import datasets

        tables = datasets.load_dataset(stock.repository)
        for split in ("train", "test"):
            tables[split].to_parquet(folder / f"{split}.parquet")

    advice = (
        f"Fetch the train and test Parquet files at https://huggingface.co/datasets/{stock.repository}/tree/main into "
        "one folder, and give that as --data.path; a folder that torchvision has downloaded it into works too. "
        f"To run offline on generated images, give --config recipes/configs/{stock.recipe}/tiny.yaml."
    )
    entry = f"images/{stock.repository.replace('/', '-')}"
    return cached_download(entry, fetch, stock.name, f"({stock.repository})", advice)


def generate(train_samples: int, test_samples: int, channels: int, side: int) -> PreparedImages:
    """Return noisy plaid patterns, the same for every seed. They are quicker to make than to cache.

    A class is a pair of frequencies, so it survives crops and flips.
    """
    counts: dict[Split, int] = {"train": train_samples, "validation": test_samples, "test": test_samples}
    images, labels = {}, {}
    for seed, (split, count) in enumerate(counts.items()):
        random = np.random.RandomState(seed)
        labels[split] = random.permutation(count).astype(np.int64) % len(WAVES)
        blocks = np.split(labels[split], range(BLOCK_IMAGES, count, BLOCK_IMAGES))
        images[split] = np.concatenate([_draw(random, block, channels, side) for block in blocks])
    classes = [str(label) for label in range(len(WAVES))]
    return PreparedImages(
        classes, images, labels, channels, side, f"generated {VERSION} {train_samples} {test_samples}"
    )


def _draw(random: np.random.RandomState, labels: np.ndarray, channels: int, side: int) -> np.ndarray:
    places = (np.arange(side) + 0.5) / side - 0.5 + random.uniform(-0.03, 0.03, (len(labels), 2, 1))
    down, across = np.cos(2 * np.pi * WAVES[labels, :, None] * places).transpose(1, 0, 2)
    contrast = random.uniform(50, 127 - NOISE, (len(labels), channels, 1, 1))
    pattern = 128 + contrast * down[:, None, :, None] * across[:, None, None, :]
    return (pattern + random.uniform(-NOISE, NOISE, pattern.shape)).astype(np.uint8)
