"""Making up the splits that a source lacks."""

import numpy as np

from shardwise.data.splits import Split
from shardwise.errors import ShardwiseError

TEST_FRACTION = 0.1


def choose_rows(labels: dict[Split, np.ndarray], validation_fraction: float) -> dict[Split, tuple[Split, np.ndarray]]:
    """For each of the three splits: the source's split that its images come from, and their rows there."""
    chosen = {split: (split, np.arange(len(values))) for split, values in labels.items()}
    if "test" not in chosen and "validation" in chosen:  # ImageNet's custom: results are reported on val/
        chosen["test"] = chosen.pop("validation")
    rows = chosen["train"][1]
    fractions: dict[Split, float] = {"test": TEST_FRACTION, "validation": validation_fraction}
    for split, fraction in fractions.items():
        if split not in chosen:
            held = _hold_out(labels["train"][rows], fraction)
            if not held.any():
                raise ShardwiseError(f"data.path has too few training images in each class to spare a {split} image.")
            chosen[split], rows = ("train", rows[held]), rows[~held]
    chosen["train"] = "train", rows
    return chosen


def _hold_out(labels: np.ndarray, fraction: float) -> np.ndarray:
    """A mask over the same share of each class, which never takes a class's last image."""
    # NumPy keeps RandomState's streams the same in every release.
    shuffled = np.random.RandomState(0).permutation(len(labels))
    order = shuffled[np.argsort(labels[shuffled], kind="stable")]
    counts = np.bincount(labels)
    sizes = counts[labels[order]]
    places = np.arange(len(labels)) - (counts.cumsum() - counts)[labels[order]]
    spare = places < sizes - 1
    by_turn = order[spare][np.argsort(((places + 0.5) / sizes)[spare], kind="stable")]
    held = np.zeros(len(labels), bool)
    held[by_turn[: max(1, round(fraction * len(labels)))]] = True
    return held
