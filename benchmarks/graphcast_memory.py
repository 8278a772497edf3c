"""GraphCast's activation memory, for speed.py. As a script, it takes one step at the published 1-degree size."""

import sys
from itertools import accumulate

import numpy as np
import torch
from torch import nn

from measuring import gibibytes, print_header, print_row, run
from shardwise.accelerator.blocks import recompute_blocks
from shardwise.models.graphcast import GraphCastConfig, graphcast_layers
from shardwise.models.graphcast.graphs import cached_graphs
from shardwise.models.layers import LayerStack
from stock_graphcast import StockGraphCast
from weather_sizes import MEDIUM_MODEL, noise_file


def peak_tensor_bytes(model: nn.Module, x: torch.Tensor) -> int:
    """The most that a forward and backward pass allocate at once, gradients of the weights included."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        model(x).square().mean().backward()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def activation_mebibytes() -> tuple[float, float]:
    """The baseline's, and the recipe's with recomputation."""
    config, lat, lon = GraphCastConfig(**MEDIUM_MODEL), np.linspace(-90, 90, 37), np.arange(72) * 5.0
    stock = StockGraphCast(config, cached_graphs(config, lat, lon), 183, 83)
    ours = LayerStack(graphcast_layers(config, lat, lon, 183, 83), seed=0)
    recompute_blocks(ours)
    x = torch.randn(1, 37 * 72, 183)
    return peak_tensor_bytes(stock, x) / 2**20, peak_tensor_bytes(ours, x) / 2**20


def one_degree() -> None:
    recipe = [
        "recipes/graphcast.py",
        "--config=recipes/configs/graphcast/1deg.yaml",
        *("--activation_checkpointing=true", "--mixed_precision=null"),
        f"--data.path={noise_file(181, 8)}",
    ]
    result = run([sys.executable, *recipe, "--batch_size=1", "--data.workers=0", "--stop_at_step=1"]) or sys.exit(1)
    print_header("one step of 1deg.yaml", "parameters", "seconds", "peak GiB")
    seconds = f"{1 / result['samples_per_second']:.0f}"
    print_row("batch 1", f"{result['parameters']:,}", seconds, gibibytes(result["peak_memory_bytes"]))


if __name__ == "__main__":
    one_degree()
