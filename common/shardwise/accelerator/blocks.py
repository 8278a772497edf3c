"""Compiles and recomputes a model block by block. Blocks are also the units that FSDP shards."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from accelerate.utils import DynamoBackend, TorchDynamoPlugin
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.utils.checkpoint import checkpoint

from shardwise.errors import ShardwiseError
from shardwise.launch.launcher import Launcher

_DYNAMO_SETTINGS = {
    "backend": "dynamo_backend",
    "mode": "dynamo_mode",
    "fullgraph": "dynamo_use_fullgraph",
    "dynamic": "dynamo_use_dynamic",
}


def compile_options(
    launcher: Launcher, wanted: bool | None, plugin: TorchDynamoPlugin | None, backend: str | None
) -> dict[str, Any] | None:
    """Return the arguments for torch.compile, or None. Under DeepSpeed, `accelerate launch` does not pass them on."""
    stated = {key: found[0] for key, name in _DYNAMO_SETTINGS.items() if (found := launcher.stated(name))}
    is_stated = bool(plugin or backend) or "backend" in stated
    plugin = plugin or TorchDynamoPlugin(**stated | {"backend": backend or stated.get("backend") or None})
    if wanted and not is_stated and plugin.backend == DynamoBackend.NO:
        plugin.backend = DynamoBackend.INDUCTOR
    compiles = plugin.backend != DynamoBackend.NO
    if wanted not in (None, compiles):
        raise ShardwiseError(
            f"--compile is {str(wanted).lower()}, but the dynamo_backend of the launcher or the script is "
            f"{plugin.backend.value.lower()}. Leave one of them out."
        )
    if not compiles:
        return None
    return {key: value for key, value in plugin.to_kwargs().items() if key != "use_regional_compilation"}


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """Return the modules whose class the model names in `_no_split_modules`, as Transformers' models do."""
    names = getattr(model, "_no_split_modules", None) or ()
    return [module for module in model.modules() if type(module).__name__ in names]


# Both replace `forward` rather than wrap the module, which keeps parameter names and the backends' hooks as they are.


def compile_blocks(model: nn.Module, options: dict[str, Any]) -> None:
    """Compile each block, or the whole model if it names none."""
    for block in find_blocks(model) or [model]:
        if not getattr(block.forward, "_torchdynamo_disable", False):  # it opts out, which fullgraph would refuse
            block.forward = torch.compile(block.forward, **options)


def recompute_blocks(model: nn.Module) -> None:
    """Apply activation checkpointing to each block."""
    blocks = find_blocks(model)
    if not blocks:
        raise ShardwiseError(
            f"Activation checkpointing works per block, and {type(model).__name__} names none. "
            "List their class names in its _no_split_modules attribute."
        )
    for block in blocks:
        norms = [module for module in block.modules() if isinstance(module, _NormBase) and module.track_running_stats]
        options = {"context_fn": partial(_pass_contexts, norms)} if norms else {}
        block.forward = partial(checkpoint, block.forward, use_reentrant=False, **options)


def _pass_contexts(norms: list[_NormBase]) -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    """Return the contexts of the first pass and of the recomputation."""
    return nullcontext(), _scratch_statistics(norms)


@contextmanager
def _scratch_statistics(norms: list[_NormBase]) -> Iterator[None]:
    """Swap in copies of the running statistics, so that the recomputation does not count a batch twice."""
    buffers = [(norm, name, buffer) for norm in norms for name, buffer in norm.named_buffers(recurse=False)]
    for norm, name, buffer in buffers:
        norm._buffers[name] = buffer.clone()
    try:
        yield
    finally:  # torch ends a recomputation early, with an exception
        for norm, name, buffer in buffers:
            norm._buffers[name] = buffer
