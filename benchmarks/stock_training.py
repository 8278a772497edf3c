"""What the baselines share: stock DDP under torchrun, and the timed loop."""

import json
import os
import time
from collections.abc import Callable, Iterable
from itertools import chain, islice, repeat
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from shardwise.utils.host import peak_memory_bytes

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
DEVICE = torch.device("cuda", RANK) if torch.cuda.is_available() else torch.device("cpu")


def replicated(model: nn.Module, **options: bool) -> nn.Module:
    if RANKS == 1:
        return model.to(DEVICE)
    torch.get_device_module(DEVICE).set_device(DEVICE)
    dist.init_process_group("gloo" if DEVICE.type == "cpu" else "nccl")
    return DistributedDataParallel(model.to(DEVICE), gradient_as_bucket_view=True, **options)


def shuffled(samples: Dataset, global_batch: int) -> DataLoader:
    sampler = DistributedSampler(samples, RANKS, RANK)
    return DataLoader(samples, global_batch // RANKS, sampler=sampler, pin_memory=DEVICE.type == "cuda")


def time_training(step: Callable[..., None], loader: Iterable, steps: int, output: Path) -> None:
    """Run a baseline's steps and write its summary.json. The first step is left out, as a recipe leaves it out."""
    samples = 0
    for number, batch in enumerate(islice(chain.from_iterable(repeat(loader)), steps)):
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
