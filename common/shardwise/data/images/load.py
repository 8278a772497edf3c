"""Load the training, validation and test images that the options describe, or unlabelled images to classify."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from torch.utils.data import TensorDataset

from shardwise.data.images.idx import image_blocks, is_idx
from shardwise.data.images.layout import find_source
from shardwise.data.images.parquet import Rows
from shardwise.data.images.pixels import (
    Encoded,
    WhiteLevels,
    decode,
    fit_arrays,
    is_image,
    prediction_whites,
    stored_side,
)
from shardwise.data.images.stock import STANDARD_SETS, download, generate
from shardwise.data.images.store import StreamedImages, prepare
from shardwise.data.images.transform import ImageFormat
from shardwise.data.listing import report_ignored_option, report_unused, unused, walk
from shardwise.data.reading import is_parquet
from shardwise.data.splits import SPLITS, Split
from shardwise.errors import ShardwiseError
from shardwise.options.data import ImageConfig
from shardwise.utils.fingerprint import Fingerprint, fingerprint
from shardwise.utils.host import local_ranks, usable_cores

MOST_DEFAULT_WORKERS = 8
TEST_FRACTION = 0.1


@dataclass(frozen=True)
class Images:
    """Three data sets of (uint8 image [C,H,W], int64 label, int64 index of the sample in its set)."""

    train: TensorDataset | StreamedImages
    validation: TensorDataset | StreamedImages
    test: TensorDataset | StreamedImages
    classes: list[str]
    workers: int
    """For the DataLoader: 0 when the images are in memory."""
    description: str
    """One line for the log."""
    fingerprint: str
    """Equal for the same pixels, labels and splits under any path. Streamed files count by their bytes."""


def load_images(config: ImageConfig, stock: Literal["mnist", "cifar10"], format: ImageFormat) -> Images:
    """Read, download or generate images. Every rank calls this.

    Without a path, `stock` names the set to download, or whose size to imitate. The white level of images of more than
    8 bits is written into `format.whites`, so that it is exported with the model.
    """
    own = STANDARD_SETS[stock]
    if config.path is None and config.generated_train_samples is not None:
        origin, side = "Images generated from patterns", min(own.side, format.size)
        prepared = generate(config.generated_train_samples, config.generated_test_samples, format.channels, side)
        report_ignored_option(config, "memory_gb", "generated images are always in memory")
    else:
        if config.path is None:
            report_ignored_option(config, "generated_test_samples", "data.generated_train_samples is not set")
        origin = f"Images from {config.path}" if config.path else own.name
        prepared = prepare(find_source(config.path or download(own), own), format, config.memory_gb)

    format.whites.update(prepared.whites)
    chosen = choose_rows(prepared.labels, config.validation_fraction)
    train, validation, test = (prepared.dataset(*chosen[split]) for split in SPLITS)
    workers = 0 if not prepared.streamed else _default_workers() if config.workers is None else config.workers
    notes = [
        f"{len(train):,} training, {len(validation):,} validation and {len(test):,} test images",
        f"{len(prepared.classes):,} classes",
        f"{prepared.side}x{prepared.side}, " + (f"streamed (workers: {workers})" if prepared.streamed else "in memory"),
    ]
    if held := [split for split in SPLITS[1:] if chosen[split][0] == "train"]:
        notes.append(f"{' and '.join(held)} images held out of the training set")
    if chosen["test"][0] == "validation":
        notes.append("the given validation split is the test set")
    if chosen["validation"][0] != "train":
        report_ignored_option(config, "validation_fraction", "the data have validation and test images of their own")
    if config.workers and not prepared.streamed:
        report_ignored_option(config, "workers", "the images are in memory")
    notes += [f"{white:g} is white in {kind} images" for kind, white in prepared.whites.items()]

    def identity(digest: str) -> str:
        return fingerprint([f"{digest} {prepared.channels} {prepared.side} {len(validation)} {len(test)}"])

    current, digest = identity(prepared.digest), prepared.digest
    if isinstance(digest, Fingerprint):
        current = Fingerprint(current, in_format_1=lambda: identity(digest.in_format_1()))
    return Images(
        train=train,
        validation=validation,
        test=test,
        classes=prepared.classes,
        workers=workers,
        description=f"{origin}: {'; '.join(notes)}",
        fingerprint=current,
    )


def _default_workers() -> int:
    return max(1, min(usable_cores() // local_ranks(), MOST_DEFAULT_WORKERS))


def choose_rows(labels: dict[Split, np.ndarray], validation_fraction: float) -> dict[Split, tuple[Split, np.ndarray]]:
    """Return each split's origin among the source's splits, and its rows there. Missing splits are held out."""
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
    """Return a mask that selects the same share of each class, and never a class's last image."""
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


def read_images(path: Path, format: ImageFormat) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the name and uint8 [C,H,W] of an image, a folder's images, or a Parquet or IDX file's rows."""
    images: Iterable[Encoded]
    if path.is_dir():
        files = list(walk(path))
        if found := list(filter(is_image, files)):
            report_unused(unused(files, found, path), "not images. To classify a Parquet or IDX file, give the file")
        images = list(map(Encoded, found))
    elif not path.is_file():
        raise ShardwiseError(f"The input {path} is a device or a pipe: give a file or a folder.")
    elif is_idx(path):
        return _idx_images(path, format)
    else:
        images = Rows([path]) if is_parquet(path) else [Encoded(str(path))]
    whites = WhiteLevels(lambda: prediction_whites(images, format.whites))
    return ((image.name, decode(image, format.channels, format.size, whites, enlarge=False)) for image in images)


def _idx_images(path: Path, format: ImageFormat) -> Iterator[tuple[str, np.ndarray]]:
    for row, image in enumerate(image for block in image_blocks(path) for image in block):
        side = stored_side(image.shape[2], image.shape[1], format.size)
        yield f"{path}#{row}", fit_arrays(image[None], format.channels, side)[0]
