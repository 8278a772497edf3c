"""What the baselines share: their flags, stock DDP under torchrun, the tuned form, and the timed loop."""

import argparse
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from check.stopwatch import Stopwatch
from shardwise.run.summary import peak_memory_bytes

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
DEVICE = torch.device("cuda", RANK) if torch.cuda.is_available() else torch.device("cpu")


def parse_options(description: str | None, *sizes: str, **defaults: Any) -> argparse.Namespace:
    """Read a baseline's own sizes and the flags that all have, and set the precision and cuDNN's autotuner."""
    parser = argparse.ArgumentParser(description=description)
    for name in sizes:
        parser.add_argument(f"--{name}", type=int, required=True)
    for name, value in defaults.items():
        parser.add_argument(f"--{name}", type=type(value), default=value)
    parser.add_argument("--precision", choices=["fp32", "tf32", "bf16"], default="fp32")
    parser.add_argument("--tuned", metavar="MODE", help="use all that stock parts offer, with this torch.compile mode")
    parser.add_argument("--take_turns", action="store_true", help="as gpu_check.py asks")
    parser.add_argument("--output", type=Path, required=True)
    options = parser.parse_args()
    options.fused = True if options.tuned else None
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = options.precision == "tf32"
    torch.backends.cudnn.benchmark = bool(options.tuned)
    return options


def autocast(options: argparse.Namespace) -> torch.autocast:
    return torch.autocast(DEVICE.type, torch.bfloat16, enabled=options.precision == "bf16")


def compiled[F: Callable](function: F, options: argparse.Namespace) -> F:
    """Compile the tuned form's function, unless its mode is `eager`."""
    return function if options.tuned in (None, "eager") else torch.compile(function, mode=options.tuned, dynamic=False)


class OnDevice:
    """The tuned form's loader: it keeps the tensors on the device, and indexes them a whole batch at a time."""

    def __init__(self, global_batch: int, *tensors: Tensor) -> None:
        self._batch, self._tensors = global_batch // RANKS, [tensor[RANK::RANKS].to(DEVICE) for tensor in tensors]

    def __iter__(self) -> Iterator[list[Tensor]]:
        for rows in torch.randperm(len(self._tensors[0]), device=DEVICE).split(self._batch):
            yield [tensor[rows] for tensor in self._tensors]


def replicated(model: nn.Module, **options: bool) -> nn.Module:
    if RANKS == 1:
        return model.to(DEVICE)
    torch.get_device_module(DEVICE).set_device(DEVICE)
    dist.init_process_group("gloo" if DEVICE.type == "cpu" else "nccl")
    return DistributedDataParallel(model.to(DEVICE), gradient_as_bucket_view=True, **options)


def shuffled(samples: Dataset, global_batch: int, gpu_workers: int = 0) -> DataLoader:
    is_fed = DEVICE.type == "cuda"
    workers: dict = {"num_workers": gpu_workers, "persistent_workers": True} if is_fed and gpu_workers else {}
    sampler = DistributedSampler(samples, RANKS, RANK)
    return DataLoader(samples, global_batch // RANKS, sampler=sampler, pin_memory=is_fed, **workers)


def time_training(step: Callable[..., None], loader: Iterable, options: argparse.Namespace) -> None:
    """Run a baseline's steps and write its summary.json. The first step is left out, as a recipe leaves it out."""
    samples, steps, output, batches = 0, options.steps, options.output, chain.from_iterable(repeat(loader))
    if options.take_turns:
        watch = Stopwatch(output)
        for batch in batches:  # until the stopwatch ends the process
            step(*(tensor.to(DEVICE, non_blocking=True) for tensor in batch))
            watch.step(len(batch[0]))
    for number, batch in enumerate(islice(batches, steps)):
        step(*(tensor.to(DEVICE, non_blocking=True) for tensor in batch))
        if number in (0, steps - 1):
            torch.get_device_module(DEVICE).synchronize()
        if number == 0:
            (output / "metrics.jsonl").write_text(json.dumps({"step": 1}) + "\n")
            started = time.perf_counter()
        else:
            samples += RANKS * len(batch[0])
    result = {
        "samples_per_second": samples / (time.perf_counter() - started),
        "peak_memory_bytes": peak_memory_bytes(DEVICE),
    }
    if RANK == 0:
        (output / "summary.json").write_text(json.dumps(result))
    if RANKS > 1:
        dist.destroy_process_group()
