"""The `--data.*` options for images."""

from dataclasses import dataclass
from pathlib import Path

from shardwise.errors import ShardwiseError
from shardwise.utils.files import expand_home

MAX_GENERATED_SAMPLES = 200_000
MAX_WORKERS = 256


@dataclass
class ImageConfig:
    """Labelled images. With neither a path nor generated_train_samples, the recipe's own set is downloaded."""

    path: Path | None = None
    """Folder of class folders, of Parquet files, or as torchvision leaves MNIST or CIFAR-10. It is used whole."""
    validation_fraction: float = 0.05
    """Share of each class's training images held out for validation, unless the path has validation and test images."""
    generated_train_samples: int | None = None
    """Without a path, generate this many training images."""
    generated_test_samples: int = 50
    """Generated images for testing, and as many again for validation."""
    workers: int | None = None
    """Processes that read a streamed folder, for each rank. Unset: the rank's share of the cores, 8 at most."""
    memory_gb: float = 2.0
    """A set whose decoded pixels fit in this many GB stays in each rank's memory. Larger class folders are streamed."""

    def __post_init__(self) -> None:
        if self.path is not None:
            self.path = expand_home(self.path, "data.path")
        if not 0 < self.validation_fraction < 1:
            raise ShardwiseError(f"data.validation_fraction must lie between 0 and 1, not {self.validation_fraction}.")
        if not self.memory_gb >= 0:
            raise ShardwiseError(f"data.memory_gb must be at least 0, not {self.memory_gb}.")
        for field, minimum, maximum in (
            ("generated_train_samples", 1, MAX_GENERATED_SAMPLES),
            ("generated_test_samples", 1, MAX_GENERATED_SAMPLES),
            ("workers", 0, MAX_WORKERS),
        ):
            if (value := getattr(self, field)) is not None and not minimum <= value <= maximum:
                raise ShardwiseError(f"data.{field} must be from {minimum} to {maximum:,}, not {value:,}.")
