"""The Accelerator's arguments, properties and small helpers."""

from pathlib import Path

import torch
from accelerate import utils

from idioms import idiom
from idioms.parts import (
    batches,
    fit,
    net,
    prepared,
    train,
)


@idiom
def loader_configuration(Accelerator):
    config = utils.DataLoaderConfiguration(
        split_batches=True, even_batches=False, non_blocking=True, dispatch_batches=False
    )
    accelerator = Accelerator(split_batches=True, dataloader_config=config, cpu=True, rng_types=["generator"])
    return (
        fit(accelerator),
        accelerator.split_batches,
        accelerator.even_batches,
        accelerator.non_blocking,
        accelerator.dispatch_batches,
        accelerator.use_stateful_dataloader,
    )


@idiom
def seedable_sampler(Accelerator):
    accelerator = Accelerator(dataloader_config=utils.DataLoaderConfiguration(use_seedable_sampler=True, data_seed=7))
    return fit(accelerator, loader=batches(shuffle=True), epochs=2), accelerator.use_seedable_sampler


@idiom
def dynamo_plugin(Accelerator):
    accelerator = Accelerator(dynamo_plugin=utils.TorchDynamoPlugin(backend="eager"))
    model, optimizer, loader = prepared(accelerator)
    train(accelerator, model, optimizer, loader)
    return accelerator.unwrap_model(model, keep_torch_compile=False).state_dict()


@idiom
def autocast(Accelerator):
    accelerator = Accelerator(mixed_precision="bf16")
    with accelerator.autocast():
        outer = (torch.eye(2) @ torch.eye(2)).dtype
        with accelerator.autocast(utils.AutocastKwargs(enabled=False)):
            return str(outer), str((torch.eye(2) @ torch.eye(2)).dtype), accelerator.mixed_precision


@idiom
def once_for_all_ranks(Accelerator):
    accelerator = Accelerator()

    def note(word):
        with Path("notes").open("a") as file:
            print(word, file=file)

    accelerator.on_main_process(note)("main")
    accelerator.on_local_main_process(note)("local_main")
    accelerator.on_last_process(note)("last")
    accelerator.on_process(note, process_index=0)("first")
    accelerator.on_local_process(note, local_process_index=0)("local_first")
    with Path("notes").open("a") as file:
        accelerator.print("printed", file=file)
    accelerator.wait_for_everyone()
    return sorted(Path("notes").read_text().split())


@idiom
def main_process_first(Accelerator):
    accelerator, seen = Accelerator(), []
    for name, turn in [("all", accelerator.main_process_first), ("local", accelerator.local_main_process_first)]:
        with turn():
            if not Path(name).exists():
                Path(name).write_text(f"{accelerator.local_process_index} {accelerator.is_local_main_process}")
            seen.append(Path(name).read_text())
    return seen


@idiom
def profile(Accelerator):
    accelerator = Accelerator()
    with accelerator.profile(utils.ProfileKwargs(activities=["cpu"])) as profiler, accelerator.maybe_context_parallel():
        result = fit(accelerator, loader=batches(5))
    return result, any(event.key == "aten::tanh" for event in profiler.key_averages())


@idiom
def properties(Accelerator):
    accelerator = Accelerator(project_dir="project")
    several = accelerator.num_processes > 1
    return {
        "folders": [accelerator.project_dir, accelerator.logging_dir],
        "distributed": [accelerator.use_distributed == several, (accelerator.distributed_type != "NO") == several],
        "devices": [accelerator.device.type, accelerator.verify_device_map(net())],
        "other parallelism": [accelerator.parallelism_config, accelerator.torch_device_mesh, accelerator.fp8_backend],
        "saves": accelerator.should_save_model == accelerator.is_main_process,
        "gpus": accelerator.multi_device,
        "fsdp2": accelerator.is_composable_parallelism_enabled == accelerator.is_fsdp2,
        "plugin": accelerator.deepspeed_plugin is None or accelerator.distributed_type == "DEEPSPEED",
        "sequences": len(accelerator.deepspeed_ulysses_dl_adapter(batches(), net())),
    }


@idiom
def logger(Accelerator):
    import logging

    from accelerate.logging import get_logger

    accelerator = Accelerator()
    logging.basicConfig(filename="log", format="%(message)s", force=True)
    log = get_logger("script", "INFO")
    log.info("started")
    log.warning("careful")
    accelerator.wait_for_everyone()
    return Path("log").read_text()


@idiom
def communication_hook(Accelerator):
    handler = utils.DistributedDataParallelKwargs(comm_hook=utils.DDPCommunicationHookType.FP16)
    return fit(Accelerator(kwargs_handlers=[handler]))
