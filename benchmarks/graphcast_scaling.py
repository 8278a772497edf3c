"""GraphCast's pipeline speed-up and activation memory or, with --one-degree, a step of the published 1-degree size."""

import argparse
import statistics
import sys
from itertools import accumulate

import numpy as np
import torch
from torch import nn

from measuring import BIN, gibibytes, print_header, print_row, run, spread
from shardwise.backends.blocks import recompute_blocks
from shardwise.models.graphcast import GraphCastConfig, cached_graphs, graphcast_layers
from shardwise.models.layers import LayerStack
from stock_graphcast import StockGraphCast
from weather_sizes import MEDIUM_MODEL, medium_recipe, noise_file


def pipeline_speed_up(repeats: int) -> None:
    print_header("8 micro-batches, one thread a rank", "1 rank, samples/s", "2 stages, samples/s", "ratio", "target")
    for width, steps in ((128, 11), (512, 4)):  # the speed table's size, and the published models' width
        recipe = medium_recipe(batch=8, steps=steps, latent_size=width)
        results = [
            run([BIN / "deepspeed", "--num_gpus", n, *recipe], threads=1) or sys.exit(1) for n in (1, 2) * repeats
        ]
        one, two = ([result["samples_per_second"] for result in results[start::2]] for start in (0, 1))
        medians = (f"{statistics.median(side):.4g}" for side in (one, two))
        print_row(f"GraphCast, width {width}", *medians, spread([b / a for a, b in zip(one, two, strict=True)]), 1.6)


def peak_tensor_bytes(model: nn.Module, x: torch.Tensor) -> int:
    """The most that a forward and backward pass allocate at once, gradients of the weights included."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        model(x).square().mean().backward()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def activation_memory() -> None:
    config, lat, lon = GraphCastConfig(**MEDIUM_MODEL), np.linspace(-90, 90, 37), np.arange(72) * 5.0
    stock = StockGraphCast(config, cached_graphs(config, lat, lon), 183, 83)
    ours, recomputing = (LayerStack(graphcast_layers(config, lat, lon, 183, 83), seed=0) for _ in range(2))
    recompute_blocks(recomputing)
    peaks = [peak_tensor_bytes(model, torch.randn(1, 37 * 72, 183)) for model in (stock, ours, recomputing)]
    print_header("activation memory", "baseline, MiB", "recipe, MiB", "with recomputation, MiB", "ratio", "target")
    print_row("GraphCast, batch 1", *(round(peak / 2**20) for peak in peaks), f"{peaks[2] / peaks[0]:.2f}", 0.5)


def one_degree() -> None:
    recipe = [
        "recipes/graphcast.py",
        "--config=recipes/configs/graphcast/1deg.yaml",
        f"--data.path={noise_file(181, 8)}",
    ]
    result = run([sys.executable, *recipe, "--batch_size=1", "--data.workers=0", "--stop_at_step=1"]) or sys.exit(1)
    print_header("one step of 1deg.yaml", "parameters", "seconds", "peak GiB")
    seconds = f"{1 / result['samples_per_second']:.0f}"
    print_row("batch 1", f"{result['parameters']:,}", seconds, gibibytes(result["peak_memory_bytes"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--one-degree", action="store_true")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if options.one_degree:
        one_degree()
    else:
        pipeline_speed_up(options.repeats)
        activation_memory()


if __name__ == "__main__":
    main()
