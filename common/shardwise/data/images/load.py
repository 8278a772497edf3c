"""From the options to the training, validation and test images."""

from dataclasses import dataclass
from typing import Literal

from torch.utils.data import TensorDataset

from shardwise.data.idle_options import report_idle
from shardwise.data.images.download import download
from shardwise.data.images.format import ImageFormat
from shardwise.data.images.generate import generate
from shardwise.data.images.holdout import choose_rows
from shardwise.data.images.layout import find_source
from shardwise.data.images.sets import Streamed
from shardwise.data.images.stock import STOCKS
from shardwise.data.images.store import prepare
from shardwise.data.splits import SPLITS
from shardwise.options.images import ImageConfig
from shardwise.utils.fingerprint import Fingerprint, fingerprint
from shardwise.utils.host import local_ranks, usable_cores

MOST_DEFAULT_WORKERS = 8


@dataclass(frozen=True)
class Images:
    """Three sets of (uint8 image [C,H,W], int64 label, int64 number of the sample within its set)."""

    train: TensorDataset | Streamed
    validation: TensorDataset | Streamed
    test: TensorDataset | Streamed
    classes: list[str]
    workers: int
    """For the DataLoader: 0 when the images are in memory."""
    description: str
    """One line for the log."""
    fingerprint: str
    """Equal for the same pixels, labels and splits under any path. Streamed files count by their bytes."""


def load_images(config: ImageConfig, stock: Literal["mnist", "cifar10"], format: ImageFormat) -> Images:
    """Every rank calls this. `stock` is what to download, or to imitate, when there is no path.

    The scale of images of more than 8 bits is written into `format.whites`, so that it is exported with the model.
    """
    own = STOCKS[stock]
    if config.path is None and config.generated_train_samples is not None:
        origin, side = "Images generated from patterns", min(own.side, format.size)
        prepared = generate(config.generated_train_samples, config.generated_test_samples, format.channels, side)
        report_idle(config, "memory_gb", "generated images are always in memory")
    else:
        if config.path is None:
            report_idle(config, "generated_test_samples", "data.generated_train_samples is not set")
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
        report_idle(config, "validation_fraction", "the data have validation and test images of their own")
    if config.workers and not prepared.streamed:
        report_idle(config, "workers", "the images are in memory")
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
