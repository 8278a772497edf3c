"""What CD-GraB costs beside D-RR, in time and in bytes: the LSTM recipe under DDP, with 8 streams a rank."""

import argparse
import statistics

from measuring import accelerate, print_header, print_row, run_in_turn, spread


def lstm_recipe(streams: int, steps: int) -> list:
    """On generated text with as many words as WikiText-2."""
    data = [f"--data.generated_tokens={2 * streams * 35 * steps}", "--data.generated_words=33278"]
    return ["recipes/lstm.py", *data, f"--batch_size={streams}", f"--stop_at_step={steps}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--workers", type=int, help="by default one a rank")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()

    print_header("ranks", "workers", "D-RR, ms a step", "CD-GraB", "time ratio", "target", "bytes ratio", "target")
    for ranks in options.ranks:
        workers = options.workers or ranks
        command = [*accelerate("ddp", ranks), *lstm_recipe(8 * ranks, steps=200), f"--sorter_workers={workers}"]
        sides = run_in_turn([[*command, f"--sorter={name}"] for name in ("D-RR", "CD-GraB")], options.repeats)
        times = [[1000 * 8 * ranks / result["samples_per_second"] for result in side] for side in sides]
        print_row(
            ranks,
            workers,
            *(f"{statistics.median(side):.1f}" for side in times),
            spread([grab / drr for drr, grab in zip(*times, strict=True)]),
            1.1,
            f"{sides[1][0]['bytes_sent_per_step'] / sides[0][0]['bytes_sent_per_step']:.5f}",
            1.05,
        )


if __name__ == "__main__":
    main()
