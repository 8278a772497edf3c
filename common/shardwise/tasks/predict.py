"""What the predictors share: where they may write, and where they compute."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from shardwise.errors import ShardwiseError
from shardwise.utils.files import expand_home
from shardwise.utils.host import tune_allocator

# Not the whole folder: it is a natural place for predictions, and a second one may replace the first.
RUN_FILES = (
    ".lock",
    "checkpoints",
    "config.yaml",
    "curves.png",
    "launch.yaml",
    "metrics.jsonl",
    "model.safetensors",
    "run.json",
    "summary.json",
    "times.jsonl",
    "trackers.json",
    "train.log",
)


def start_device() -> torch.device:
    """Tune the allocator, and return the device to predict on. Call it before the first tensor is made."""
    tune_allocator()
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def input_path(source: str) -> Path:
    """Return the path of the input, and refuse one that does not exist."""
    path = expand_home(source, "The input")
    if not path.exists():
        raise ShardwiseError(f"The input {path} does not exist.")
    return path


def check_output(output: Path, source: Path, run: Path) -> None:
    """Refuse an output that `check_location` refuses, or that exists and is no file. Call it before the work."""
    if output.exists() and not output.is_file():
        kind = "a folder" if output.is_dir() else "a device or a pipe"
        raise ShardwiseError(f"--output {output} is {kind}: give the name of a file.")
    check_location(output, source, run)


def check_location(output: Path, source: Path, run: Path) -> None:
    """Refuse an output file or folder that would harm the input or the run, or that cannot be created."""
    written, given = output.resolve(), source.resolve()
    if written.is_relative_to(given) or given.is_relative_to(written):
        raise ShardwiseError(f"--output {output} would replace or join the input {source}. Write it somewhere else.")
    for name in RUN_FILES:
        if written.is_relative_to((run / name).resolve()):
            raise ShardwiseError(f"--output {output} would change the run's own {name}. Write it somewhere else.")
    nearest = next(folder for folder in written.parents if folder.exists())
    if not nearest.is_dir():
        raise ShardwiseError(f"--output {output} cannot be written: {nearest} is not a folder.")


@contextmanager
def writing(output: Path) -> Iterator[None]:
    """Create the output's folder, and turn the system's errors into one that names --output."""
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise ShardwiseError(f"--output {output} cannot be written: {error.strerror or error}.") from error
