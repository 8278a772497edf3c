"""Training speed of each recipe, as users launch it, beside the script that they would have written."""

import argparse
import statistics
import sys
from dataclasses import dataclass

from measuring import gibibytes, print_header, print_row, run_in_turn, spread
from sorter_cost import lstm_recipe
from weather_sizes import medium_recipe


@dataclass
class Workload:
    title: str
    target: float
    baseline: list
    recipe: list


def tfno(modes: int, width: int, batch: int, grid: int, samples: int, steps: int, target: float) -> Workload:
    sizes = {"modes": modes, "width": width, "batch": batch, "grid": grid, "samples": samples, "steps": steps}
    return Workload(
        f"TFNO, {modes}x{modes} modes, width {width}, batch {batch}, grid {grid}",
        target,
        ["benchmarks/stock_tfno.py", *(f"--{name}={value}" for name, value in sizes.items())],
        [
            *("recipes/tfno.py", f"--model.n_modes=[{modes},{modes}]", f"--model.hidden_channels={width}"),
            *(f"--batch_size={batch}", f"--stop_at_step={steps}"),
            *(f"--data.train_resolution={grid}", f"--data.generated_train_samples={samples}"),
        ],
    )


WORKLOADS = {
    "tfno-small": tfno(modes=16, width=32, batch=32, grid=16, samples=1000, steps=140, target=2.5),
    "tfno-grid64": tfno(modes=16, width=64, batch=16, grid=64, samples=400, steps=16, target=2.5),
    "tfno-large": tfno(modes=64, width=256, batch=10, grid=16, samples=1000, steps=5, target=3),
    "lstm": Workload(
        "LSTM, 8 streams of 35 tokens, 33,278 words",
        4,
        ["benchmarks/stock_lstm.py", "--streams=8", "--words=33278", "--steps=80"],
        lstm_recipe(streams=8, steps=300),
    ),
    "mnist": Workload(
        "MNIST CNN, batch 32",
        2.2,
        ["benchmarks/stock_mnist.py", "--batch=32", "--steps=200"],
        ["recipes/mnist.py", "--data.generated_train_samples=16000", "--batch_size=32", "--stop_at_step=400"],
    ),
    "resnet": Workload(
        "ResNet-50 at 224, batch 16",
        1.4,
        ["benchmarks/stock_resnet.py", "--batch=16", "--steps=5"],
        [
            *("recipes/resnet.py", "--config=recipes/configs/resnet/imagenet_size.yaml"),
            *("--data.generated_train_samples=160", "--batch_size=16", "--stop_at_step=7"),
        ],
    ),
    "graphcast": Workload(
        "GraphCast, grid 37x72, mesh 3, width 128, 8 steps, 186 -> 83 channels, batch 1",
        1.8,
        ["benchmarks/stock_graphcast_training.py", "--steps=40"],
        medium_recipe(batch=1, steps=40),
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--threads", type=int, help="for both sides; by default all cores")
    options = parser.parse_args()

    print_header(
        "workload", "baseline, samples/s", "recipe, samples/s", "ratio", "target", "peak GiB, baseline / recipe"
    )
    for workload in map(WORKLOADS.__getitem__, options.only):
        commands = [[sys.executable, *script] for script in (workload.baseline, workload.recipe)]
        sides = run_in_turn(commands, options.repeats, options.threads)
        print_row(
            workload.title,
            *(f"{statistics.median(result['samples_per_second'] for result in side):.4g}" for side in sides),
            spread(
                [ours["samples_per_second"] / stock["samples_per_second"] for stock, ours in zip(*sides, strict=True)]
            ),
            workload.target,
            " / ".join(gibibytes(max(result["peak_memory_bytes"] for result in side)) for side in sides),
        )


if __name__ == "__main__":
    main()
