"""One table of every speed target: each recipe beside the script that users would have written, and overheads."""

import argparse
import sys
from statistics import median

import torch

from graphcast_memory import activation_mebibytes
from measuring import accelerate, gibibytes, print_header, print_row, run, run_in_turn, spread
from shardwise.utils.host import usable_cores
from workloads import WORKLOADS, Workload

BACKENDS = ["single", "ddp", "fsdp", "fsdp_offload", "zero1", "zero2", "zero3", "zero3_offload"]


def print_rates(title: str, ranks: int, rates: list[list[float]], target: float, *costs: str) -> None:
    ratios = [ours / stock for stock, ours in zip(*rates, strict=True)]
    verdict = f"at least {target:.2g}" + ("" if median(ratios) >= target else ": **missed**")
    print_row(title, ranks, *(f"{median(side):.4g}" for side in rates), spread(ratios), verdict, *costs)


def time_workload(name: str, workload: Workload, ranks: int, repeats: int) -> None:
    threads = 1 if name == "pipeline" else max(1, usable_cores() // ranks)
    sides = run_in_turn([workload.baseline, workload.recipe], repeats, threads)

    def measured(key: str) -> list[list[float]]:
        return [[result[key] for result in side] for side in sides]

    start_up = " / ".join(f"{median(side):.1f}" for side in measured("seconds_to_first_step"))
    memory = " / ".join(gibibytes(max(side)) for side in measured("peak_memory_bytes"))
    print_rates(workload.title, ranks, measured("samples_per_second"), workload.target, start_up, memory)
    if name == "sorters":
        plain, sorting = map(max, measured("bytes_sent_per_step"))
        cells = f"{plain:,}", f"{sorting:,}", f"{sorting / plain:.5f}", "at most 1.05", "", ""
        print_row("the same, in bytes a step", ranks, *cells)


def time_overhead(backend: str, repeats: int) -> None:
    ranks = 1 if backend == "single" else 2
    result = run([*accelerate(backend, ranks), "benchmarks/overhead.py", f"--rounds={3 * repeats}"]) or sys.exit(1)
    print_rates(f"{backend} against bare Accelerate", ranks, [result["bare"], result["recipe"]], 0.97, "", "")


def main() -> None:
    names = [*WORKLOADS, "activations", "overhead"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--ranks", type=int, nargs="+", help="by default, those that each row has a target for")
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS, help="for the overhead")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()

    print_header("workload", "ranks", "baseline", "recipe", "ratio", "target", "first step, s", "peak GiB a rank")
    for name in (name for name in options.only if name in WORKLOADS):
        workload, counts = WORKLOADS[name]
        for ranks in options.ranks or counts:
            if not 0 < torch.cuda.device_count() < ranks:
                time_workload(name, workload(ranks), ranks, options.repeats)
    if "activations" in options.only:
        stock, ours = activation_mebibytes()
        cells = f"{stock:.0f}", f"{ours:.0f}", f"{ours / stock:.2f}", "at most 0.5", "", ""
        print_row("that GraphCast's activations with recomputation, in MiB", 1, *cells)
    for backend in options.backends if "overhead" in options.only else ():
        if backend == "single" or torch.cuda.device_count() != 1:
            time_overhead(backend, options.repeats)


if __name__ == "__main__":
    main()
