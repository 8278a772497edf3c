"""The options that every recipe has, and how flags and YAML layers become a typed config."""

import json
import math
import re
import sys
from collections.abc import Sequence, Sized
from dataclasses import MISSING, asdict, dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any, Literal

from shardwise.errors import ShardwiseError
from shardwise.utils.files import expand_home

CHECK_FLAG = "--check_runs_from_stdin"
"""With it, a recipe only checks the flags of each run in a JSON object, so that a sweep starts Python once for all."""

Tracker = Literal["tensorboard", "wandb", "mlflow"]


@dataclass(kw_only=True)
class BackendOptions:
    """How a model is trained across ranks. Each field is an argument of `Accelerator` and an option of every recipe."""

    micro_batch_size: int | None = None
    """The most samples that a rank works on at once. Of the result, it changes only BatchNorm."""
    clip_norm: float | None = None
    """Clip the gradient's global norm to this; by default nothing is clipped."""
    sorter: Literal["D-RR", "CD-GraB"] | None = None
    """Each worker keeps its own data, and orders them at random (D-RR) or by the last epoch's gradients (CD-GraB)."""
    sorter_workers: int = 4
    """The sorter's workers. The result depends on their number, and not on the number of ranks."""
    sorter_unit: Literal["batch", "example"] = "batch"
    """What the sorter orders: a worker's part of a batch, or single examples, which CD-GraB then runs one by one."""
    activation_checkpointing: bool = False
    """Recompute each block's activations in the backward pass, to save memory."""
    mixed_precision: Literal["bf16", "fp16"] | None = None
    """Compute in this precision. Unset: what the launcher's config says, or else float32."""
    tf32: bool | None = None
    """Let a GPU compute float32 products and convolutions in TF32, which is faster and less exact. Unset: no."""
    compile: bool | None = None
    """Compile each block with torch.compile. Unset: as the launcher's dynamo_backend says."""
    cuda_graphs: bool | None = None
    """Replay the passes of `train_step` as a CUDA graph, where the backend allows it. Unset: no."""
    compression: Literal["none", "fp16", "bf16", "powersgd", "powersgd_fp16", "batched_powersgd_fp16"] = "none"
    """How DDP compresses the gradients that it sends. All but none change the result a little."""
    powersgd_rank: int = 2
    """The rank of PowerSGD's factors."""
    powersgd_start_step: int = 5
    """The first step that PowerSGD compresses."""
    communication: Literal["gloo", "nccl", "xccl"] | None = None
    """The library of the collectives. Unset: the one for the device."""
    deepspeed_config: Path | None = None
    """A DeepSpeed JSON file, for the deepspeed and torchrun launchers."""

    def __post_init__(self) -> None:
        self.require_positive("micro_batch_size", "sorter_workers", "powersgd_rank", "powersgd_start_step")
        self.require_positive("clip_norm", or_zero=True)

    def require_positive(self, *names: str, or_zero: bool = False) -> None:
        """Refuse the named fields unless each is unset, or finite and above zero."""
        for name in names:
            value = getattr(self, name)
            if value is not None and not (0 < value < math.inf or (or_zero and value == 0)):
                raise ShardwiseError(f"{name} must be {'zero or ' if or_zero else ''}positive, not {value}.")


BACKEND_OPTIONS = tuple(option.name for option in fields(BackendOptions))


@dataclass
class RunConfig(BackendOptions):
    """The options of every recipe. A recipe subclasses it, to add its own fields and change defaults."""

    output: Path | None = None
    """The run folder; by default a new one under runs/. The same folder again resumes."""
    seed: int = 0
    """Decides the initial weights, the data order and dropout."""
    epochs: int = 1
    """Passes over the training data."""
    max_steps: int | None = field(default=None, kw_only=True)
    """Train for this many optimizer steps, whatever `epochs` says."""
    epoch_steps: int | None = field(default=None, kw_only=True)
    """Make an epoch this many optimizer steps, and not a pass over the data. The next goes on where it ended."""
    batch_size: int = 32
    """Samples in one optimizer step, over all ranks."""
    lr: float = 1e-3
    """The peak learning rate."""
    ema_decay: float | None = field(default=None, kw_only=True)
    """Keep a moving average of the weights with this decay, such as 0.999, and validate and export that."""
    patience: int | None = None
    """End training after this many epochs without a better validation score."""
    init_from: Path | None = None
    """Start from the weights of another run: its folder, one of its checkpoints, or a safetensors file."""
    stop_at_step: int | None = None
    """Save a checkpoint and exit 0 after this step. The schedule is not shortened."""
    trial_steps: int | None = None
    """Exit 0 after this step without saving it, to measure speed and memory. A run in --output is left as it is."""
    time_limit: float | str | None = None
    """Save and exit before the launch has lasted this long: seconds, or [D-]HH:MM:SS."""
    log_every: int = 1
    """Optimizer steps between rows of metrics.jsonl."""
    log_with: Tracker | list[Tracker] | None = None
    """Send the rows of metrics.jsonl to these trackers too."""
    profile_steps: int | None = None
    """Write a torch.profiler trace of this many steps, after the launch's first two."""
    checkpoint_every: int | None = None
    """Optimizer steps between checkpoints, besides one after each epoch."""
    checkpoint_minutes: float = 10.0
    """The longest time between checkpoints."""
    keep_checkpoints: int = 3
    """How many of the latest checkpoints stay, besides the best."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive(
            *("epochs", "batch_size", "lr", "patience", "stop_at_step", "trial_steps", "profile_steps"),
            *("log_every", "checkpoint_every", "checkpoint_minutes", "keep_checkpoints"),
            *("max_steps", "epoch_steps"),
        )
        if self.ema_decay is not None:
            self.require_fraction("ema_decay", or_zero=True)
        if not 0 <= self.seed < 2**32:
            raise ShardwiseError(f"seed must be from 0 to {2**32 - 1}, not {self.seed}.")
        if isinstance(self.time_limit, str):
            self.time_limit = _seconds(self.time_limit)
        self.require_positive("time_limit")
        for name in ("output", "init_from", "deepspeed_config"):
            if path := getattr(self, name):
                setattr(self, name, expand_home(path, name))

    def require_fraction(self, *names: str, or_zero: bool = False) -> None:
        """Refuse the named fields unless each is above zero and below one."""
        self.require_positive(*names, or_zero=or_zero)
        for name in names:
            if getattr(self, name) >= 1:
                raise ShardwiseError(f"{name} must be below 1, not {getattr(self, name)}.")

    def steps_per_epoch(self, loader: Sized, accumulation: int = 1) -> int:
        """Return the optimizer steps in an epoch, given the training loader and its `gradient_accumulation_steps`."""
        try:
            return self.epoch_steps or math.ceil(len(loader) / accumulation)
        except TypeError:
            raise ShardwiseError("The training loader has no length. Give --max_steps or --epoch_steps.") from None

    def total_steps(self, loader: Sized, accumulation: int = 1) -> int:
        """Return the optimizer steps in the whole run, which a schedule should span."""
        return self.max_steps or self.epochs * self.steps_per_epoch(loader, accumulation)

    @property
    def trackers(self) -> list[Tracker]:
        return [self.log_with] if isinstance(self.log_with, str) else self.log_with or []

    def accelerator_arguments(self) -> dict[str, Any]:
        """Return the keyword arguments for `Accelerator`."""
        names = ("seed", *BACKEND_OPTIONS)
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def resolved(self) -> dict[str, Any]:
        """Return plain values that reproduce the run from any working folder, into a new run folder."""
        values = asdict(self) | {"output": None}
        return _plain(dict(sorted(values.items(), key=lambda item: item[0] in BACKEND_OPTIONS)))


def default_values(config: Any) -> dict[str, Any]:
    """Return a config's defaults in the form of `RunConfig.resolved`. Options without one are left out."""
    values = {}
    for option in fields(config):
        default = option.default if option.default_factory is MISSING else option.default_factory()
        if default is not MISSING:
            values[option.name] = asdict(default) if is_dataclass(default) else default  # type: ignore[arg-type]
    return _plain(values)


def inherit_options(config: Any, trained_with: dict[str, Any]) -> None:
    """Fill each unset option that has `inherited` in its metadata with the value that the weights were trained with."""
    for option in fields(config):
        value, stored = getattr(config, option.name), trained_with.get(option.name)
        if is_dataclass(value) and isinstance(stored, dict):
            inherit_options(value, stored)
        elif value is None and option.metadata.get("inherited"):
            setattr(config, option.name, stored)


def parse_config[Config: RunConfig](
    config_type: type[Config], arguments: Sequence[str], description: str | None = None
) -> Config:
    """Read `--config` files and flags from left to right; later values win."""
    from shardwise.options.parsing import OptionParser  # slow to import, and `shardwise compare` needs none of it

    parser = OptionParser(config_type, description)
    if list(arguments) == [CHECK_FLAG]:
        for name, flags in json.load(sys.stdin).items():
            try:
                config_type(**parser.values(flags))
            except ShardwiseError as error:
                raise ShardwiseError(f"{name}: {error}") from error
        sys.exit()
    return config_type(**parser.values(arguments))


def _seconds(duration: str) -> float:
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", duration)):
        raise ShardwiseError(f"time_limit must be a number of seconds or [D-]HH:MM:SS, not {duration!r}.")
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return float(((days * 24 + hours) * 60 + minutes) * 60 + seconds)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return str(value.expanduser().resolve()) if isinstance(value, Path) else value
