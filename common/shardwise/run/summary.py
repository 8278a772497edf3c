"""Describes a run's set-up and cost, for its opening lines, launch.yaml and summary.json."""

import logging
import platform
import resource
import subprocess
import sys
import warnings
from importlib.metadata import version
from math import prod
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_leaves

from shardwise.accelerator.accelerator import Accelerator
from shardwise.accelerator.copying import left_out_of_copies
from shardwise.accelerator.tracking import tensors_in
from shardwise.distributed.batching import MicroBatch
from shardwise.kernels import plain_kernels
from shardwise.utils.flops import count_flops, on_meta
from shardwise.utils.seeding import forked_rng

_LIBRARIES = ("shardwise", "torch", "accelerate", "deepspeed", "neuraloperator", "numpy")
_EXTRAS = {
    "tf32": "TF32",
    "activation_checkpointing": "activation checkpointing",
    "compiled": "compiled",
    "cuda_graphs": "CUDA graphs",
}

logger = logging.getLogger(__name__)


def describe_setup(accelerator: Accelerator) -> dict[str, Any]:
    """Describe the backend, precision and sizes, read from the prepared objects and not from the config."""
    device, backend, plan = accelerator.device, accelerator.backend, accelerator.loaders[0].plan
    pieces = accelerator.sorting.accumulation(plan) if accelerator.sorting else plan.accumulation
    return {
        "backend": backend.name,
        "processes": accelerator.num_processes,
        "pipeline_stages": backend.placement.stages,
        "device": "cpu" if device.type == "cpu" else torch.get_device_module(device).get_device_name(device),
        "communication": str(dist.get_backend()) if dist.is_initialized() else None,
        "threads": torch.get_num_threads(),
        "precision": "fp32" if accelerator.mixed_precision == "no" else accelerator.mixed_precision,
        "tf32": accelerator.uses_tf32,
        "activation_checkpointing": accelerator.recomputes,
        "compiled": accelerator.compiles,
        "cuda_graphs": accelerator.captures,
        "micro_batch_size": plan.micro_batch_size,
        "accumulation": pieces * accelerator.gradient_accumulation_steps,
        "batchnorm": any(isinstance(module, _BatchNorm) for model in accelerator.models for module in model.modules()),
        "parameters": sum(map(prod, backend.shapes.values())),
        "local_parameters": backend.local_parameters(),
    }


def opening_lines(accelerator: Accelerator, setup: dict[str, Any], length: str, data: str, output: Path) -> list[str]:
    """Return the lines that a run prints as it starts."""
    loader, batches = accelerator.loaders[0], accelerator.gradient_accumulation_steps
    extras = [words for name, words in _EXTRAS.items() if setup[name]]
    stages = f" of {setup['pipeline_stages']} stage(s)" if accelerator.backend.is_pipeline else ""
    fields = {
        "backend": f"{setup['backend']}{stages}, {setup['processes']} rank(s) on {setup['device']}, "
        f"{setup['threads']} thread(s) each",
        "precision": ", ".join([setup["precision"], *extras]),
        "batch": f"{loader.plan}{f', {batches} to a step' if batches > 1 else ''}; {length}",
        "sorter": accelerator.sorting,
        "parameters": f"{setup['parameters']:,} in all, {setup['local_parameters']:,} on rank 0",
        "data": data,
        "output": output,
    }
    return [f"{name:<11}{value!s}" for name, value in fields.items() if value]


def describe_launch(accelerator: Accelerator) -> dict[str, Any]:
    """Return the contents of launch.yaml."""
    launcher = accelerator.launcher
    return {
        "launcher": launcher.name,
        "launcher_config_file": launcher.config_file and str(launcher.config_file),
        "launcher_config": launcher.file_settings,
        "launcher_flags": launcher.flags,
        "deepspeed_config": accelerator.backend.settings(),
        "versions": {"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES},
        "git_commit": _git_commit(Path(sys.argv[0]).resolve().parent),
    }


def measure_rank(accelerator: Accelerator) -> dict[str, Any]:
    """Return this rank's peak memory, and its seconds in each phase."""
    seconds = {phase: round(spent, 4) for phase, spent in accelerator.clock.seconds.items()}
    return {"peak_memory_bytes": peak_memory_bytes(accelerator.device), "seconds": seconds}


class ModelFlops:
    """Notes how the models are called on a launch's first micro-batch, and later counts what a sample costs."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self._calls: dict[nn.Module, list[tuple[tuple, dict, bool]]] = {}
        self._batch: MicroBatch | None = None
        self._shapes: list[torch.Size] | None = None
        if not accelerator.backend.is_pipeline:  # where no rank has the whole model
            with left_out_of_copies(*accelerator.models):
                self._hooks = [m.register_forward_pre_hook(self._note, with_kwargs=True) for m in accelerator.models]
            accelerator.stepper.after_step.append(self._after_step)

    def _note(self, model: nn.Module, args: tuple, kwargs: dict) -> None:
        if torch.compiler.is_compiling() or not (batch := self._accelerator.micro_batch) or batch.key[0]:
            return
        if self._batch is None:
            self._batch, self._shapes = batch, self._sample_shapes()
        if not all(map(_is_dense_or_plain, tree_leaves((args, kwargs)))):
            self._shapes = None
        elif batch is self._batch:
            self._calls.setdefault(model, []).append((on_meta(args), on_meta(kwargs), torch.is_grad_enabled()))

    def _after_step(self, _: object) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        if self._shapes != self._sample_shapes():  # the first batch then says little about the others
            self._shapes = None

    def _sample_shapes(self) -> list[torch.Size]:
        return [
            tensor.shape[1:] for tensor in tensors_in(self._accelerator.tracker.latest_data) if not tensor.is_nested
        ]

    def per_sample(self) -> float | None:
        """Return the count, or None if it is unknown. All ranks call this, since a model may talk to the others."""
        if self._batch is None:
            return None
        try:
            with plain_kernels(), forked_rng(), warnings.catch_warnings(action="ignore"):
                flops = sum(count_flops(model, calls, (self._accelerator,)) for model, calls in self._calls.items())
        except Exception as error:  # a script's model can need values in any number of ways
            logger.debug("The model's FLOPs cannot be counted: %r", error)
            return None
        return None if self._shapes is None else flops / len(self._batch.indices) or None


def _is_dense_or_plain(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.layout == torch.strided and not value.is_nested
    return isinstance(value, int | float | str | None)


def cost_line(summary: dict[str, Any]) -> str:
    """Format a summary's speed, memory, traffic and time by phase."""
    phases = ", ".join(f"{phase.replace('_', ' and ')} {spent:.1f} s" for phase, spent in summary["seconds"].items())
    memory = " / ".join(f"{rank['peak_memory_bytes'] / 2**30:.2f}" for rank in summary["ranks"][:8])
    sent = f"; {summary['bytes_sent_per_step']:,} bytes sent a step" if summary["bytes_sent_per_step"] else ""
    flops = f", {format_flops(rate)}" if (rate := summary["model_flops_per_second"]) else ""
    return (
        f"{summary['samples_per_second'] or 0:,.1f} samples/s{flops}; peak memory per rank {memory} GiB{sent}\n{phases}"
    )


def format_flops(rate: float) -> str:
    unit, size = ("T", 1e12) if rate >= 1e12 else ("G", 1e9)
    return f"{rate / size:,.2f} model {unit}FLOP/s"


def format_metrics(metrics: dict[str, float]) -> str:
    pairs = [f"{key} {value if isinstance(value, int) else f'{value:.4g}'}" for key, value in metrics.items()]
    return "  ".join(pairs) if len(pairs) <= 6 else "\n".join(pairs)


def _git_commit(folder: Path) -> str | None:
    command = ["git", "-C", str(folder), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip() or None
    except FileNotFoundError:
        return None


def peak_memory_bytes(device: torch.device) -> int:
    """Return the most that this rank has allocated on its GPU or, on a CPU, held resident."""
    if device.type != "cpu":
        return torch.accelerator.max_memory_allocated(device)
    if sys.platform == "linux":  # where getrusage would count the parent's peak too
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
