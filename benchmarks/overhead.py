"""The TFNO recipe, and the same model and loop on bare Accelerate, in turn. speed.py launches it on each backend.

They share one launch, and so its allocator and threads: separate launches differ by more than the overhead.
"""

import argparse
import json
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import accelerate
import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState, GradientState
from torch.utils.data import DataLoader

from measuring import ROOT
from shardwise import warmup_cosine
from shardwise.config import parse_config
from shardwise.data.darcy import load_darcy
from shardwise.models.tfno import TFNO, relative_h1
from shardwise.run.entry import leave_process_group
from shardwise.run.stopping import Stop

sys.path.append(str(ROOT / "recipes"))
import tfno as recipe

STEPS = 28  # the whole batches of one epoch


def bare_accelerator() -> accelerate.Accelerator:
    """With the least that makes Accelerate wrap a model on CPU ranks."""
    on_cpu = not torch.cuda.is_available()
    if os.environ.get("ACCELERATE_USE_FSDP") == "true":
        accelerate.PartialState().distributed_type = accelerate.DistributedType.MULTI_GPU
        offload = os.environ["FSDP_OFFLOAD_PARAMS"] == "true"
        plugin = accelerate.FullyShardedDataParallelPlugin(
            auto_wrap_policy="transformer_based_wrap",
            cpu_offload=offload and torch.distributed.fsdp.CPUOffloadPolicy(pin_memory=not on_cpu),
            cpu_ram_efficient_loading=False,
        )
        return accelerate.Accelerator(fsdp_plugin=plugin)
    if path := os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE"):
        config = json.loads(Path(path).read_text()) | {"zero_force_ds_cpu_optimizer": False, "gradient_clipping": 0.0}
        for section in config["zero_optimization"].values():
            if on_cpu and isinstance(section, dict):
                section["pin_memory"] = False
        return accelerate.Accelerator(deepspeed_plugin=accelerate.DeepSpeedPlugin(config, zero3_init_flag=False))
    return accelerate.Accelerator(cpu=on_cpu)


def bare_rate(config: recipe.Config) -> float:
    accelerator = bare_accelerator()
    data = load_darcy(config.data, dimensions=2)
    normalizer = data.normalizer
    train = DataLoader(data.train, config.batch_size // accelerator.num_processes, shuffle=True)
    model = TFNO(config.model, data.in_channels, data.out_channels)
    optimizer = torch.optim.Adam(model.parameters(), config.lr, weight_decay=config.weight_decay, fused=True)
    scheduler = warmup_cosine(optimizer, config.epochs * len(train))
    model, optimizer, scheduler, train = accelerator.prepare(model, optimizer, scheduler, train)
    for number, (x, y) in enumerate(train, start=1):
        with accelerator.accumulate(model):
            accelerator.backward(relative_h1(model(normalizer.encode_input(x)), normalizer.encode_target(y)))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        if number in (1, STEPS):
            torch.get_device_module(accelerator.device).synchronize()
        if number == 1:
            started = time.perf_counter()
        elif number == STEPS:
            break
    return (STEPS - 1) * config.batch_size / (time.perf_counter() - started)


def recipe_rate(config: recipe.Config) -> float:
    with suppress(Stop):
        recipe.main(config)
    return json.loads((config.output / "summary.json").read_text())["samples_per_second"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, required=True)
    parser.add_argument("--output", type=Path, required=True)
    options = parser.parse_args()

    rates: dict[str, list[float]] = {"recipe": [], "bare": []}
    for number in range(1 + options.rounds):  # the first warms up
        config = parse_config(recipe.Config, [f"--output={options.output / str(number)}", f"--trial_steps={STEPS}"])
        for name, measure in (("recipe", recipe_rate), ("bare", bare_rate)):
            AcceleratorState._reset_state()
            GradientState._reset_state()
            rates[name].append(measure(config))
    if os.environ.get("RANK", "0") == "0":
        (options.output / "summary.json").write_text(json.dumps({name: side[1:] for name, side in rates.items()}))
    if dist.is_initialized():
        dist.barrier()
        leave_process_group(0)


if __name__ == "__main__":
    main()
