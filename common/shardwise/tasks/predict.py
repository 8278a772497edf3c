"""What the predictors share: where they may write, and where they compute."""

from pathlib import Path

import torch

from shardwise.errors import ShardwiseError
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
    """Call it before the first tensor is made."""
    tune_allocator()
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def input_path(source: str) -> Path:
    try:
        path = Path(source).expanduser()
    except RuntimeError as error:
        raise ShardwiseError(f"The input {source} starts with an unknown home folder.") from error
    if not path.exists():
        raise ShardwiseError(f"The input {path} does not exist.")
    return path


def check_output(output: Path, source: Path, run: Path) -> None:
    """Refuse an output file that would harm the input or the run. Call it before the work."""
    written = output.resolve()
    if written.is_relative_to(source.resolve()):
        raise ShardwiseError(f"--output {output} would replace or join the input {source}. Write it somewhere else.")
    for name in RUN_FILES:
        if written.is_relative_to((run / name).resolve()):
            raise ShardwiseError(f"--output {output} would change the run's own {name}. Write it somewhere else.")
    if output.exists() and not output.is_file():
        kind = "a folder" if output.is_dir() else "a device or a pipe"
        raise ShardwiseError(f"--output {output} is {kind}: give the name of a file.")
    nearest = next(folder for folder in written.parents if folder.exists())
    if not nearest.is_dir():
        raise ShardwiseError(f"--output {output} cannot be written: {nearest} is not a folder.")
