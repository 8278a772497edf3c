"""The `--data.*` options of each recipe."""

import math
from dataclasses import dataclass
from pathlib import Path

from shardwise.errors import ShardwiseError
from shardwise.options.checks import Section
from shardwise.utils.files import expand_home

# One-sided differences at the boundary, as in the H1 error, take four points.
MIN_RESOLUTION = 4

MIN_WORDS = 3  # <eos>, <unk> and one more
MAX_GENERATED_TOKENS = 50_000_000
MAX_GENERATED_WORDS = 1_000_000
MAX_WINDOW = 100_000

MAX_GENERATED_SAMPLES = 200_000
MAX_WORKERS = 256


class _DataOptions(Section):
    _prefix = "data"


@dataclass
class DarcyConfig(_DataOptions):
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
        self._require_range("train_resolution", MIN_RESOLUTION)
        self._require_entries("test_resolutions")
        coarsest = min(self.test_resolutions or [MIN_RESOLUTION])
        self._require("test_resolutions", coarsest >= MIN_RESOLUTION, f"at least {MIN_RESOLUTION}")
        self._require("validation_fraction", 0 < self.validation_fraction < 1, "above 0 and below 1")
        self._require_range("generated_train_samples", 2)
        self._require_range("generated_test_samples", 1)


@dataclass
class WeatherConfig(_DataOptions):
    """Global weather data. Without a path, a small atmosphere is simulated and cached."""

    path: str | None = None
    """A NetCDF or GRIB file, a Zarr store or its URL, or a folder of them."""
    variables: list[str] | None = None
    """The variables to use, statics included. Unset: all that the data has."""
    levels: list[int] | None = None
    """Pressure levels in hPa. Unset: all that the data has."""
    member: int | None = None
    """The member to use, when the data is an ensemble."""
    step_hours: int = 6
    """Hours from one state to the next."""
    validation_start: str | int | None = None
    """First time of the validation part, such as 2018 or 2018-06-01. Unset: a tenth of the times before the test."""
    test_start: str | int | None = None
    """First time of the test part. Unset: the last tenth of the times."""
    variable_weights: dict[str, float] | None = None
    """Variables' weights in the weighted loss. Unlisted: 0.1 for surface wind, pressure and precipitation, else 1."""
    workers: int = 0
    """Processes a rank that read samples ahead. With 0, the rank reads them itself."""
    generated_lat_points: int = 37
    """Latitudes of the simulated atmosphere, poles included."""
    generated_steps: int = 400
    """Times in the simulated atmosphere's record."""

    def __post_init__(self) -> None:
        if self.path is not None and "://" not in str(self.path):
            self.path = str(expand_home(self.path, "data.path").resolve())
        self._require_entries("variables", "levels")
        for name, minimum in {"step_hours": 1, "workers": 0, "generated_lat_points": 5, "generated_steps": 5}.items():
            self._require_range(name, minimum)
        for name, weight in (self.variable_weights or {}).items():
            if not 0 <= weight < math.inf:
                raise ShardwiseError(f"data.variable_weights gives {name} {weight}; it must be zero or positive.")
        starts = []
        for name in ("validation_start", "test_start"):
            if (value := getattr(self, name)) is not None:
                from shardwise.utils.times import parse_time

                setattr(self, name, str(value))  # YAML reads a bare year as a number
                starts.append(parse_time(str(value), f"data.{name}"))
        if len(starts) == 2 and starts[0] >= starts[1]:
            raise ShardwiseError(
                f"data.validation_start ({self.validation_start}) must be before data.test_start ({self.test_start})."
            )


@dataclass
class TextConfig(_DataOptions):
    """Word-level text. With neither a path nor generated_tokens, WikiText-2 is downloaded and cached."""

    path: Path | None = None
    """Folder of train, valid and test text, as UTF-8 or Parquet files. They are always used whole."""
    generated_tokens: int | None = None
    """Without a path, generate this many training tokens, and a tenth as many each for validation and testing."""
    generated_words: int = 200
    """Size of the generated text's vocabulary, <eos> and <unk> included."""
    max_words: int | None = None
    """Largest vocabulary, <eos> and <unk> included: the rarest training words become <unk>. Unset: keep all."""
    window: int = 35
    """Tokens of a stream in one step, which is as far back as gradients reach."""

    def __post_init__(self) -> None:
        if self.path is not None:
            self.path = expand_home(self.path, "data.path")
        self._require_range("generated_tokens", 1, MAX_GENERATED_TOKENS)
        self._require_range("generated_words", MIN_WORDS, MAX_GENERATED_WORDS)
        self._require_range("max_words", MIN_WORDS)
        self._require_range("window", 1, MAX_WINDOW)


@dataclass
class ImageConfig(_DataOptions):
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
        self._require("validation_fraction", 0 < self.validation_fraction < 1, "above 0 and below 1")
        self._require_range("memory_gb", 0)
        self._require_range("generated_train_samples", 1, MAX_GENERATED_SAMPLES)
        self._require_range("generated_test_samples", 1, MAX_GENERATED_SAMPLES)
        self._require_range("workers", 0, MAX_WORKERS)
