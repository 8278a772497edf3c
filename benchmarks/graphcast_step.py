"""GraphCast's forward and backward pass for one sample in bf16, at the presets' sizes, with plain and fused kernels.

With a GPU it is timed under autocast. Without one, or with --count, it is counted on the meta device with bf16 weights
and priced for an H100: a kernel costs the longer of its products and its bytes, and there is no cache.
"""

import argparse
import contextlib
import time
import weakref
from itertools import chain

import numpy as np
import torch
import yaml
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from measuring import ROOT, gibibytes, print_header, print_row
from shardwise.accelerator.blocks import recompute_blocks
from shardwise.kernels import plain_kernels
from shardwise.models.graphcast import GraphCastConfig, graphcast_layers
from shardwise.models.layers import LayerStack

BYTES_A_SECOND, FLOP_A_SECOND = 3e12, 700e12
# Latitudes, input channels and output channels.
SIZES = {"1deg": (181, 183, 83), "0.25deg": (721, 471, 227)}


class StepCounter(TorchDispatchMode):
    """Counts and prices the operators that run, and follows the memory that is alive."""

    def __init__(self, resident: list[Tensor]) -> None:
        super().__init__()
        self.kernels, self.product_seconds, self.other_seconds = 0, 0.0, 0.0
        self.alive: dict[int, int] = {}
        self.bytes = self.peak_bytes = 0
        self._follow(resident)

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        options = options or {}
        result = operator(*arguments, **options)
        tensors = [leaf for leaf in tree_leaves((arguments, options, result)) if isinstance(leaf, Tensor)]
        self._follow(tensors)
        if operator.is_view or any(word in operator.name() for word in ("empty", "_unsafe_view")):
            return result
        self.kernels += 1
        seconds = sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors) / BYTES_A_SECOND
        if flop := flop_registry.get(operator.overloadpacket):
            self.product_seconds += max(seconds, flop(*arguments, **options, out_val=result) / FLOP_A_SECOND)
        else:
            self.other_seconds += seconds
        return result

    def _follow(self, tensors: list[Tensor]) -> None:
        for storage in (tensor.untyped_storage() for tensor in tensors):
            if id(storage) not in self.alive:
                self.alive[id(storage)] = storage.nbytes()
                self.bytes += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage))
        self.peak_bytes = max(self.peak_bytes, self.bytes)

    def _free(self, key: int) -> None:
        self.bytes -= self.alive.pop(key)


def build(preset: str) -> tuple[nn.Module, tuple[int, ...]]:
    """Return the preset's model, and the shape of a sample."""
    config = GraphCastConfig(**yaml.safe_load((ROOT / f"recipes/configs/graphcast/{preset}.yaml").read_text())["model"])
    lat, *channels = SIZES[preset]
    lon = np.linspace(0, 360, 2 * (lat - 1), endpoint=False)
    model = LayerStack(graphcast_layers(config, np.linspace(-90, 90, lat), lon, *channels), seed=0)
    return model, (1, lat * len(lon), channels[0])


def counted(model: nn.Module, shape: tuple[int, ...]) -> list:
    model.to("meta", torch.bfloat16).zero_grad()
    inputs = torch.empty(shape, device="meta", dtype=torch.bfloat16)
    with StepCounter(list(chain([inputs], model.parameters(), model.buffers()))) as count:
        model(inputs).float().square().mean().backward()
    seconds = count.product_seconds + count.other_seconds
    return [f"{seconds * 1e3:.1f}", gibibytes(count.peak_bytes), count.kernels, f"{count.product_seconds * 1e3:.1f}"]


def timed(model: nn.Module, shape: tuple[int, ...], seconds: float = 0.5) -> list:
    model.cuda()
    inputs = torch.randn(shape, device="cuda")

    def step() -> None:
        model.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(inputs).float().square().mean()
        loss.backward()

    def time_steps(steps: int) -> float:
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(steps):
            step()
        torch.cuda.synchronize()
        return (time.perf_counter() - started) / steps

    try:
        step()  # compiles the kernels
        torch.cuda.reset_peak_memory_stats()
        each = time_steps(max(2, round(seconds / time_steps(1))))
    except torch.OutOfMemoryError:
        return ["out of memory", ""]
    return [f"{each * 1e3:.1f}", gibibytes(torch.cuda.max_memory_allocated())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--presets", nargs="+", choices=list(SIZES), default=list(SIZES))
    parser.add_argument("--count", action="store_true", help="count even where there is a GPU")
    options = parser.parse_args()
    counts = options.count or not torch.cuda.is_available()
    figures = ["counted ms", "peak GiB", "kernels", "ms in products"] if counts else ["ms", "peak GiB"]
    print_header("preset", "kernels", "activation checkpointing", *figures)
    for preset in options.presets:
        model, shape = build(preset)
        for recomputes in (False, True):
            if recomputes:
                recompute_blocks(model)
            for name, context in {"fused": contextlib.nullcontext, "plain": plain_kernels}.items():
                with context():
                    row = (counted if counts else timed)(model, shape)
                print_row(preset, name, "on" if recomputes else "off", *row)


if __name__ == "__main__":
    main()
