"""How far ResNet-50's losses drift from one process's on each backend, beside the drift of a second thread."""

import argparse
import sys

from measuring import accelerate, print_header, print_row, run

STEPS = (1, 2, 4, 6, 8)
RECIPE = ["recipes/resnet.py", "--data.generated_train_samples=160", "--batch_size=16", f"--trial_steps={STEPS[-1]}"]
RECIPE += ["--schedule=constant", "--lr=0.01"]


def losses(launcher: list, threads: int) -> list[float]:
    return [row["loss"] for row in (run([*launcher, *RECIPE], threads) or sys.exit(1))["rows"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", default=["ddp", "fsdp", "zero3"])
    launches = {"one process, two threads": ([sys.executable], 2)}
    launches |= {f"{name}, two ranks": (accelerate(name, 2), 1) for name in parser.parse_args().backends}
    reference = losses([sys.executable], 1)
    print_header("against one process with one thread", *(f"step {step}" for step in STEPS))
    for title, launch in launches.items():
        other = losses(*launch)
        print_row(title, *(f"{abs(other[step - 1] / reference[step - 1] - 1):.0e}" for step in STEPS))


if __name__ == "__main__":
    main()
