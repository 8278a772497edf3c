"""Picks the backend that the launch asks for, and refuses one that it would not really get."""

import os
import sys
from pathlib import Path

import accelerate.utils.other
import psutil
import torch
from accelerate.utils import parse_flag_from_env

from shardwise.backends.base import Backend
from shardwise.config import BackendOptions
from shardwise.distributed.process_group import check_library, join_ranks
from shardwise.errors import ShardwiseError
from shardwise.launch.cluster import has_variable
from shardwise.launch.launcher import Launcher
from shardwise.launch.settings import STAGES, AgreedSettings
from shardwise.utils.host import local_ranks, usable_cores
from shardwise.utils.scaffold import STARTER

_PIPELINE_CONFIG = Path("ds_configs/pipeline.json")


def select_backend(
    launcher: Launcher, settings: AgreedSettings, options: BackendOptions, cpu: bool, can_pipeline: bool
) -> Backend:
    """Create the backend that the launch asks for, and join the ranks."""
    deepspeed_config, library = options.deepspeed_config, options.communication
    for section, key in launcher.unknown_settings:
        raise ShardwiseError(f"{launcher.config_file}: {section} has no setting called {key}.")
    gpus = torch.cuda.device_count() or torch.xpu.device_count()
    on_cpu = cpu or not gpus or parse_flag_from_env("ACCELERATE_USE_CPU")
    if on_cpu:
        os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"  # rather than Apple's GPU, which has no collectives
        os.environ["DS_ACCELERATOR"] = "cpu"  # or DeepSpeed warns, and Accelerate imports it for FSDP too
    elif local_ranks() > gpus and not (launcher.name == "srun" and gpus == 1):  # it can show each task its own
        raise ShardwiseError(f"{local_ranks()} ranks were started on a machine with {gpus} GPU(s). Start one a GPU.")
    check_library(library, on_cpu)
    # To unwrap a model, Accelerate spends seconds importing DeepSpeed, whose engine cannot exist before that.
    accelerate.utils.other.is_deepspeed_available = lambda: "deepspeed" in sys.modules

    use_fsdp = parse_flag_from_env("ACCELERATE_USE_FSDP")
    use_zero = parse_flag_from_env("ACCELERATE_USE_DEEPSPEED") or launcher.name == "deepspeed" or bool(deepspeed_config)
    if "LOCAL_RANK" not in os.environ:
        _check_alone(launcher, sharded=use_fsdp or use_zero)
        return Backend(on_cpu)
    join_ranks(library, on_cpu)
    if use_fsdp and use_zero:
        raise ShardwiseError(
            f"{launcher.config_file or 'The launcher'} asks for FSDP, and --deepspeed_config for ZeRO."
        )
    if use_fsdp:
        from shardwise.backends.fsdp import FSDP

        return FSDP(on_cpu)
    if use_zero:
        from shardwise.backends.zero import ZeRO, import_deepspeed
        from shardwise.launch.deepspeed_config import read_deepspeed_config

        import_deepspeed(on_cpu)
        if can_pipeline and launcher.name == "deepspeed" and not deepspeed_config:
            deepspeed_config = _PIPELINE_CONFIG if _PIPELINE_CONFIG.exists() else STARTER / _PIPELINE_CONFIG
        config = read_deepspeed_config(deepspeed_config, launcher, settings)
        if "pipeline" not in config:
            return ZeRO(on_cpu, config)
        if not can_pipeline:
            raise ShardwiseError("The config asks for a pipeline, and this recipe cannot run as one. GraphCast can.")
        from shardwise.backends.pipeline import Pipeline

        return Pipeline(on_cpu, config, settings)
    from shardwise.backends.ddp import DDP

    return DDP(on_cpu)


def check_processes(launcher: Launcher, processes: int) -> None:
    """Refuse a launch in which fewer or more ranks joined than were asked for."""
    asked, source = launcher.stated("num_processes") or (os.environ.get("WORLD_SIZE", 1), "WORLD_SIZE")
    if str(asked).isdigit() and int(asked) != processes:
        raise ShardwiseError(
            f"{source} asks for {asked} ranks, but {processes} started. "
            "Launch with accelerate_configs/ddp.yaml or a sharded config; they start CPU ranks too."
        )


def check_stages(backend: Backend, settings: AgreedSettings) -> None:
    """Refuse pipeline stages on a backend that is no pipeline."""
    if settings.value(STAGES) not in (None, 1) and not backend.is_pipeline:
        raise ShardwiseError(
            f"{settings.source(STAGES)} asks for {settings.value(STAGES)} stages, but the backend is {backend.name}. "
            "Launch with deepspeed or accelerate_configs/pipeline.yaml, or pass --pipeline_stages null."
        )


def check_gradient_options(backend: Backend, options: BackendOptions) -> None:
    """Refuse a sorter, a compression or a library that this backend cannot honour."""
    sorter, compression, library = options.sorter, options.compression, options.communication
    if compression != "none" and backend.name != "ddp":
        reason = (
            "one process sends nothing" if backend.name == "single" else f"{backend.name} sends gradients its own way"
        )
        raise ShardwiseError(
            f"--compression {compression} needs DDP: {reason}. "
            "Launch with accelerate_configs/ddp.yaml, torchrun or mpirun, or pass --compression none."
        )
    if sorter == "CD-GraB" and not backend.keeps_own_gradients:
        raise ShardwiseError(
            f"CD-GraB needs each worker's own gradient, and {backend.name} sums them over ranks as they are "
            "computed. Use ddp.yaml or one process, or --sorter D-RR."
        )
    if sorter == "CD-GraB" and compression != "none":
        raise ShardwiseError(
            f"CD-GraB needs each worker's own gradient, and --compression {compression} sends only an estimate of "
            "their sum. Use --compression none, or --sorter D-RR."
        )
    if library == "gloo" and not backend.on_cpu and (sorter == "CD-GraB" or not backend.keeps_own_gradients):
        raise ShardwiseError("On GPUs, gloo has only the collectives of plain DDP. Leave --communication out.")


def _check_alone(launcher: Launcher, sharded: bool) -> None:
    kind = launcher.file_settings.get("distributed_type")
    if kind in ("FSDP", "DEEPSPEED", "MULTI_GPU"):
        raise ShardwiseError(
            f"{launcher.config_file} asks for {kind}, but the launcher started one plain process. "
            "Leave --cpu out; to hide the GPUs, set CUDA_VISIBLE_DEVICES to nothing."
        )
    if sharded:
        raise ShardwiseError("FSDP and DeepSpeed need a launcher: accelerate launch --config_file, or deepspeed.")


def share_cores(launcher: Launcher) -> None:
    """Divide the cores among the ranks, unless the user chose a thread count. Launchers give each rank one."""
    chooser = launcher.outermost if launcher.sets_threads else psutil.Process()
    if has_variable(chooser, "OMP_NUM_THREADS") or launcher.stated("num_cpu_threads_per_process"):
        return
    # mpirun and srun may have bound this rank to its share already.
    torch.set_num_threads(max(1, min(usable_cores(), usable_cores(launcher.outermost.pid) // local_ranks())))
