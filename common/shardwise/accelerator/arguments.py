"""Reads the arguments of Accelerate's constructor, and refuses those that cannot give one process's result."""

import os
from typing import Any

from accelerate.utils import DDPCommunicationHookType, DistributedDataParallelKwargs, GradientAccumulationPlugin

from shardwise.config import BackendOptions
from shardwise.errors import ShardwiseError
from shardwise.launch.launcher import Launcher
from shardwise.launch.settings import ACCUMULATION, CLIPPING, MICRO_BATCH, MICRO_BATCH_FLAG, PRECISION, AgreedSettings

_LAUNCHER_SETTINGS = {
    "mixed_precision": PRECISION,
    "gradient_accumulation_steps": ACCUMULATION,
    "gradient_clipping": CLIPPING,
}
_IN_THE_CONFIG = "The launcher's config file chooses the backend: see accelerate_configs/."
_REFUSED = {
    "deepspeed_plugin": _IN_THE_CONFIG,
    "deepspeed_plugins": _IN_THE_CONFIG,
    "fsdp_plugin": _IN_THE_CONFIG,
    "megatron_lm_plugin": "Megatron-LM is not a backend of Shardwise.",
    "torch_tp_plugin": "Tensor parallelism is not supported.",
    "parallelism_config": f"Tensor and context parallelism are not supported. {_IN_THE_CONFIG}",
}


def refuse_unsupported(arguments: dict[str, Any]) -> None:
    for name, reason in _REFUSED.items():
        if arguments.pop(name, None) is not None:
            raise ShardwiseError(f"Accelerator({name}=...) is refused. {reason}")
    if os.environ.get("ACCELERATE_USE_PARALLELISM_CONFIG", "false").lower() == "true":
        raise ShardwiseError(f"The launcher's parallelism_config is refused. {_REFUSED['parallelism_config']}")
    is_distributed = int(os.environ.get("WORLD_SIZE", "1")) > 1
    for handler in (is_distributed and arguments.get("kwargs_handlers")) or ():
        if isinstance(handler, DistributedDataParallelKwargs) and handler.comm_hook != DDPCommunicationHookType.NO:
            raise ShardwiseError(
                "DistributedDataParallelKwargs(comm_hook=...) is refused. Use Accelerator(compression=...)."
            )


def stated_settings(launcher: Launcher, options: BackendOptions) -> AgreedSettings:
    """Collect what the script and the launcher say of the settings that both can give."""
    settings = AgreedSettings()
    settings.add(MICRO_BATCH, options.micro_batch_size, MICRO_BATCH_FLAG)
    settings.add(CLIPPING, options.clip_norm or 0, "--clip_norm")
    settings.add(PRECISION, options.mixed_precision, "the script's mixed_precision")
    for key, setting in _LAUNCHER_SETTINGS.items():
        if stated := launcher.stated(key):
            settings.add(setting, "no" if stated[0] is False else stated[0], stated[1])  # YAML reads a bare no so
    if os.environ.get("ACCELERATE_MIXED_PRECISION", "no") != "no":  # its default says nothing of what was asked for
        settings.add(PRECISION, os.environ["ACCELERATE_MIXED_PRECISION"], "ACCELERATE_MIXED_PRECISION")
    return settings


def take_accumulation(
    arguments: dict[str, Any], options: BackendOptions, is_pipeline: bool
) -> GradientAccumulationPlugin:
    """Remove the script's accumulation from `arguments`, and return it as a plugin, which no launcher overrides."""
    steps, plugin = arguments.pop("gradient_accumulation_steps", 1), arguments.pop("gradient_accumulation_plugin", None)
    if plugin and steps != 1:
        raise ShardwiseError("Give gradient_accumulation_steps or gradient_accumulation_plugin, not both.")
    plugin = plugin or GradientAccumulationPlugin(num_steps=steps)
    if plugin.num_steps > 1 and (is_pipeline or options.sorter == "CD-GraB"):
        raise ShardwiseError(
            f"{'A pipeline' if is_pipeline else 'CD-GraB'} steps after every batch. In place of "
            "gradient_accumulation_steps, give a larger batch and a micro_batch_size."
        )
    return plugin
