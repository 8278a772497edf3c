"""The `--data.*` options for Darcy flow data."""

from dataclasses import dataclass
from pathlib import Path

from shardwise.errors import ShardwiseError
from shardwise.utils.files import expand_home

# One-sided differences at the boundary, as in the H1 error, take four points.
MIN_RESOLUTION = 4


@dataclass
class DarcyConfig:
    """Darcy flow data. With neither a path nor a download, they are generated and cached."""

    path: Path | None = None
    """Folder of neuraloperator's darcy_train_<resolution>.pt and darcy_test_<resolution>.pt files."""
    download: bool = False
    """Download neuraloperator's 2-D data from Zenodo into the cache."""
    train_resolution: int | None = None
    """Grid points a side for training. Unset: 16, or with a path the coarsest training file."""
    test_resolutions: list[int] | None = None
    """Grid points a side for testing. Unset: the training resolution and twice it, or with a path every test file."""
    validation_fraction: float = 0.1
    """Share of the training samples held out for validation; the same ones for every seed."""
    generated_train_samples: int = 1000
    """Training samples to generate, validation included. Files are always used whole."""
    generated_test_samples: int = 100
    """Test samples to generate at each resolution. Files are always used whole."""

    def __post_init__(self) -> None:
        if self.path is not None:
            if self.download:
                raise ShardwiseError("data.path and data.download contradict each other: give only one of them.")
            self.path = expand_home(self.path, "data.path")
        if self.train_resolution is not None:
            _require_at_least("train_resolution", self.train_resolution, MIN_RESOLUTION)
        if self.test_resolutions == []:
            raise ShardwiseError("data.test_resolutions is empty: list at least one resolution, or leave it unset.")
        for resolution in self.test_resolutions or []:
            _require_at_least("test_resolutions", resolution, MIN_RESOLUTION)
        if not 0 < self.validation_fraction < 1:
            raise ShardwiseError(
                f"data.validation_fraction must be above 0 and below 1, not {self.validation_fraction}."
            )
        _require_at_least("generated_train_samples", self.generated_train_samples, 2)
        _require_at_least("generated_test_samples", self.generated_test_samples, 1)


def _require_at_least(field: str, value: int, minimum: int) -> None:
    if value < minimum:
        raise ShardwiseError(f"data.{field} must be at least {minimum}, not {value}.")
