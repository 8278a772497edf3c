"""Joins the ranks, in the cases where Accelerate would not do it as needed."""

import os

import torch
import torch.distributed as dist

from shardwise.errors import ShardwiseError

_LIBRARIES = {"cpu": "gloo", "cuda": "nccl", "xpu": "xccl"}


def check_library(library: str | None, on_cpu: bool) -> None:
    device = _device(on_cpu)
    if library not in (None, "gloo", _LIBRARIES[device]):
        raise ShardwiseError(
            f"--communication {library} cannot serve ranks on {device}. They use {_LIBRARIES[device]}."
        )


def join_ranks(library: str | None, on_cpu: bool) -> None:
    """torchrun keeps its store across restarts, so new ranks would read the dead ranks' addresses from it."""
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    if dist.is_initialized() or (attempt == "0" and library is None):
        return
    store, rank, ranks = next(dist.rendezvous("env://"))
    device = _device(on_cpu)
    libraries = "gloo" if on_cpu or library == "gloo" else f"cpu:gloo,{device}:{_LIBRARIES[device]}"
    dist.init_process_group(libraries, store=dist.PrefixStore(f"attempt{attempt}", store), rank=rank, world_size=ranks)


def _device(on_cpu: bool) -> str:
    return "cpu" if on_cpu else "cuda" if torch.cuda.is_available() else "xpu"
