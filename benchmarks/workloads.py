"""The pairs of commands that speed.py times: a baseline, and a recipe as users launch it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from measuring import BIN, accelerate, python
from weather_sizes import medium_recipe


@dataclass
class Workload:
    title: str
    target: float
    """The least ratio of the recipe's samples a second to the baseline's."""
    baseline: list
    recipe: list


def against_stock(title: str, target: float, ranks: int, baseline: list, recipe: list) -> Workload:
    launcher = python(1) if ranks == 1 else accelerate("ddp", ranks)
    return Workload(title, target, [*python(ranks), *baseline], [*launcher, *recipe])


def tfno(ranks: int, modes: int, width: int, batch: int, grid: int, steps: int, target: float) -> Workload:
    samples = 400 if grid > 16 else 1000
    sizes = {"modes": modes, "width": width, "batch": batch, "grid": grid, "samples": samples, "steps": steps}
    return against_stock(
        f"TFNO, {modes}x{modes} modes, width {width}, batch {batch}, grid {grid}",
        target,
        ranks,
        ["benchmarks/stock_tfno.py", *(f"--{name}={value}" for name, value in sizes.items())],
        [
            *("recipes/tfno.py", f"--model.n_modes=[{modes},{modes}]", f"--model.hidden_channels={width}"),
            *(f"--batch_size={batch}", f"--trial_steps={steps}"),
            *(f"--data.train_resolution={grid}", f"--data.generated_train_samples={samples}"),
        ],
    )


def lstm_recipe(streams: int, steps: int) -> list:
    """On generated text with as many words as WikiText-2."""
    data = [f"--data.generated_tokens={2 * streams * 35 * steps}", "--data.generated_words=33278"]
    return ["recipes/lstm.py", *data, f"--batch_size={streams}", f"--trial_steps={steps}"]


def lstm(ranks: int) -> Workload:
    baseline = ["benchmarks/stock_lstm.py", f"--streams={8 * ranks}", "--words=33278", "--steps=50"]
    title = "LSTM, 8 streams of 35 tokens a rank, 33,278 words"
    return against_stock(title, 4, ranks, baseline, lstm_recipe(8 * ranks, steps=250))


def mnist(ranks: int) -> Workload:
    recipe = ["recipes/mnist.py", "--data.generated_train_samples=16000", "--batch_size=32", "--trial_steps=400"]
    baseline = ["benchmarks/stock_mnist.py", "--batch=32", "--steps=200"]
    return against_stock("MNIST CNN, batch 32", 2.2, ranks, baseline, recipe)


def resnet(ranks: int) -> Workload:
    recipe = ["recipes/resnet.py", "--config=recipes/configs/resnet/imagenet_size.yaml"]
    recipe += ["--data.generated_train_samples=320", "--batch_size=16", "--trial_steps=12", "--mixed_precision=null"]
    baseline = ["benchmarks/stock_resnet.py", "--batch=16", "--steps=12"]
    return against_stock("ResNet-50 at 224, batch 16", 1.4, ranks, baseline, recipe)


def graphcast(ranks: int) -> Workload:
    title = "GraphCast, grid 37x72, mesh 3, width 128, 8 steps, 186 -> 83 channels, batch 1 a rank"
    baseline = ["benchmarks/stock_graphcast_training.py", "--steps=20"]
    return against_stock(title, 1.8, ranks, baseline, medium_recipe(batch=ranks, steps=40))


def sorters(ranks: int) -> Workload:
    command = [*accelerate("ddp", ranks), *lstm_recipe(8 * ranks, steps=200), f"--sorter_workers={ranks}"]
    sides = ([*command, f"--sorter={name}"] for name in ("D-RR", "CD-GraB"))
    return Workload("CD-GraB against D-RR, on that LSTM", 1 / 1.1, *sides)


def pipeline(ranks: int) -> Workload:
    sides = ([BIN / "deepspeed", "--num_gpus", count, *medium_recipe(batch=8, steps=11)] for count in (1, ranks))
    return Workload("that GraphCast as a pipeline, against one rank; 8 micro-batches", 1.6, *sides)


WORKLOADS: dict[str, tuple[Callable[[int], Workload], tuple[int, ...]]] = {
    "tfno-small": (partial(tfno, modes=16, width=32, batch=32, grid=16, steps=100, target=2.5), (1, 2)),
    "tfno-grid64": (partial(tfno, modes=16, width=64, batch=16, grid=64, steps=14, target=2.5), (1, 2)),
    "tfno-large": (partial(tfno, modes=64, width=256, batch=10, grid=16, steps=4, target=3), (1, 2)),
    "lstm": (lstm, (1, 2)),
    "mnist": (mnist, (1, 2)),
    "resnet": (resnet, (1, 2)),
    "graphcast": (graphcast, (1, 2)),
    "sorters": (sorters, (2, 4)),
    "pipeline": (pipeline, (2,)),
}
"""Each with the numbers of ranks that it is timed on."""
