"""What each kernel gains: the training step of each of speed.py's workloads, with that kernel on and off.

The forms take turns on one thread and are timed by the process's CPU time, so a busy machine does little harm.
"""

import argparse
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from measuring import print_header, print_row, spread
from shardwise.kernels import (
    cross_entropy,
    fourier,
    image_layers,
    linear,
    pointwise,
    spectral_product,
    winograd,
)
from shardwise.kernels.norms import squared_norm
from shardwise.models import mnist as mnist_model
from shardwise.models.graphcast import GraphCastConfig, graphcast_layers
from shardwise.models.layers import LayerStack
from shardwise.models.lstm import LanguageModel, LSTMConfig
from shardwise.models.resnet import ResNetConfig, build_classifier
from shardwise.models.tfno import TFNO, TFNOConfig, relative_h1
from shardwise.models.tfno import model as tfno_model
from shardwise.utils.host import tune_allocator
from weather_sizes import MEDIUM_MODEL
from workloads import WORKLOADS

TURN_SECONDS = 0.15
Step = Callable[[], None]


def never(*_: object) -> bool:
    return False


# For each kernel, the attribute that turns it off, and its value then.
OFF = {
    "oneDNN products": (linear, "is_faster_and_exact", never),
    "DFT matrices": (fourier, "MAX_MATRIX_MODES", 0),
    "Tucker product": (tfno_model, "tucker_product", spectral_product.plain_tucker_product),
    "tiled pointwise layers": (pointwise, "use_tuned_float32", never),
    "fused cross-entropy": (cross_entropy, "is_worth_fusing", never),
    "powers of two": (cross_entropy, "_suits_bits", never),
    "Winograd": (winograd, "use_tuned_float32", never),
    "flatten": (mnist_model, "flatten", nn.Flatten()),
    "average pool": (image_layers.GlobalAveragePool, "forward", nn.AdaptiveAvgPool2d.forward),
}


def training_step(model: nn.Module, loss: Callable[[], torch.Tensor], optimizer: Callable, clips: bool = False) -> Step:
    stepper = optimizer(model.parameters(), lr=1e-4, fused=True)

    def step() -> None:
        loss().backward()
        if clips:
            gradients = [p.grad for p in model.parameters() if p.grad is not None]
            torch.nn.utils.clip_grads_with_norm_(model.parameters(), 0.25, squared_norm(gradients, "cpu").sqrt())
        stepper.step()
        stepper.zero_grad()

    return step


def tfno(modes: int, width: int, batch: int, grid: int, **_: float) -> Step:
    layers = 1 if width >= 256 else 4  # all four of the large model's would need 10 GiB
    model = TFNO(TFNOConfig(n_modes=[modes, modes], hidden_channels=width, n_layers=layers), 1, 1)
    x, y = torch.randn(2, batch, 1, grid, grid)
    return training_step(model, lambda: relative_h1(model(x), y), torch.optim.Adam)


def lstm() -> Step:
    model, (tokens, targets) = LanguageModel(LSTMConfig(), 33_278), torch.randint(33_278, (2, 8, 35))
    return training_step(model, lambda: model(tokens, None, targets)[0], partial(torch.optim.SGD, momentum=0.9), True)


def classifier(model: nn.Module, *shape: int) -> Step:
    x, y = torch.randn(shape).contiguous(memory_format=torch.channels_last), torch.randint(10, shape[:1])
    return training_step(model, lambda: F.cross_entropy(model(x), y), partial(torch.optim.SGD, momentum=0.9))


def graphcast() -> Step:
    plans = graphcast_layers(GraphCastConfig(**MEDIUM_MODEL), np.linspace(-90, 90, 37), np.arange(72) * 5.0, 186, 83)
    model, x, y = LayerStack(plans, seed=0), torch.randn(1, 37 * 72, 186), torch.randn(1, 37 * 72, 83)
    return training_step(model, lambda: F.mse_loss(model(x), y), torch.optim.AdamW, clips=True)


ROWS: dict[str, tuple[Callable[[], Step], list[str]]] = {
    **{
        name: (partial(tfno, **workload.keywords), ["DFT matrices", "Tucker product", "tiled pointwise layers"])
        for name, (workload, _) in WORKLOADS.items()
        if isinstance(workload, partial) and name.startswith("tfno")
    },
    "lstm": (lstm, ["fused cross-entropy", "powers of two"]),
    "mnist": (
        lambda: classifier(mnist_model.MNISTNet(mnist_model.MNISTConfig(), 10), 32, 1, 28, 28),
        ["Winograd", "flatten"],
    ),
    "resnet": (
        lambda: classifier(build_classifier(ResNetConfig(zero_init_residual=False), 10, 224), 16, 3, 224, 224),
        ["Winograd", "average pool"],
    ),
    "graphcast": (graphcast, []),
}


def seconds_a_step(step: Step, off: list[str], steps: int) -> float:
    with ExitStack() as stack:
        for kernel in off:
            stack.enter_context(patch.object(*OFF[kernel]))
        started = time.process_time()
        for _ in range(steps):
            step()
        return (time.process_time() - started) / steps


def time_row(name: str, step: Step, kernels: list[str], seconds: float) -> None:
    forms = [[], *(kernel.split("+") for kernel in kernels)]
    warm_up = [seconds_a_step(step, off, 1) for off in forms]
    steps = max(1, round(TURN_SECONDS / min(warm_up)))
    turns: list[list[float]] = []
    started = time.process_time()
    while len(turns) < 3 or time.process_time() - started < seconds:
        turns.append([seconds_a_step(step, off, steps) for off in forms])
    on, *others = zip(*turns, strict=True)
    for kernel, off in zip(kernels, others, strict=True):
        ratios = np.divide(off, on).tolist()
        print_row(name, kernel, *(f"{1000 * np.median(side):.4g}" for side in (on, off)), spread(ratios), len(turns))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--kernels", nargs="+", help="by default, each that the workload uses; A+B turns both off")
    parser.add_argument("--seconds", type=float, default=12, help="for each workload, which gets at least three turns")
    options = parser.parse_args()
    tune_allocator()
    torch.set_num_threads(1)
    print_header("workload", "kernel", "on, ms", "off, ms", "off / on", "turns")
    for name in options.only:
        build, kernels = ROWS[name]
        if kernels := options.kernels or kernels + ["oneDNN products"] * linear.is_faster_and_exact():
            time_row(name, build(), kernels, options.seconds)


if __name__ == "__main__":
    main()
