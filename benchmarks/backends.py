"""Speed and peak memory of the large TFNO on each backend."""

import argparse

from measuring import accelerate, gibibytes, print_header, print_row, run

BACKENDS = ["single", "ddp", "fsdp", "fsdp_offload", "zero1", "zero2", "zero3", "zero3_offload"]
RECIPE = [
    "recipes/tfno.py",
    "--config",
    "recipes/configs/tfno/large.yaml",
    "--mixed_precision=null",
    "--stop_at_step",
    3,
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--ranks", type=int, default=2)
    options = parser.parse_args()

    print_header("backend", "parameters on rank 0", "samples/s", "peak GiB a rank")
    for backend in options.only:
        launch = accelerate(backend, 1 if backend == "single" else options.ranks)
        if not (result := run([*launch, *RECIPE])):
            print_row(backend, "failed", "", "")
            continue
        print_row(
            backend,
            f"{result['local_parameters']:,}",
            f"{result['samples_per_second']:.4g}",
            gibibytes(result["peak_memory_bytes"]),
        )


if __name__ == "__main__":
    main()
