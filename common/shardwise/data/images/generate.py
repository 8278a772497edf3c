"""Noisy plaids: a class is a pair of frequencies, so it survives crops and flips."""

import numpy as np

from shardwise.data.images.sets import Prepared
from shardwise.data.splits import Split

VERSION = 1  # stands for the pixels in the fingerprint: raise it with any change to them
WAVES = np.array([(0, 1), (1, 0), (0, 3), (3, 0), (1, 1), (3, 3), (0, 6), (6, 0), (6, 6), (1, 6)])  # down, across
NOISE = 40
BLOCK_IMAGES = 1024


def generate(train_samples: int, test_samples: int, channels: int, side: int) -> Prepared:
    """The same images for every run's seed. They are quicker to make than to cache."""
    counts: dict[Split, int] = {"train": train_samples, "validation": test_samples, "test": test_samples}
    images, labels = {}, {}
    for seed, (split, count) in enumerate(counts.items()):
        random = np.random.RandomState(seed)
        labels[split] = random.permutation(count).astype(np.int64) % len(WAVES)
        blocks = np.split(labels[split], range(BLOCK_IMAGES, count, BLOCK_IMAGES))
        images[split] = np.concatenate([_draw(random, block, channels, side) for block in blocks])
    classes = [str(label) for label in range(len(WAVES))]
    return Prepared(classes, images, labels, channels, side, f"generated {VERSION} {train_samples} {test_samples}")


def _draw(random: np.random.RandomState, labels: np.ndarray, channels: int, side: int) -> np.ndarray:
    places = (np.arange(side) + 0.5) / side - 0.5 + random.uniform(-0.03, 0.03, (len(labels), 2, 1))
    down, across = np.cos(2 * np.pi * WAVES[labels, :, None] * places).transpose(1, 0, 2)
    contrast = random.uniform(50, 127 - NOISE, (len(labels), channels, 1, 1))
    pattern = 128 + contrast * down[:, None, :, None] * across[:, None, None, :]
    return (pattern + random.uniform(-NOISE, NOISE, pattern.shape)).astype(np.uint8)
