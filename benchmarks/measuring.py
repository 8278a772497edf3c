"""What the benchmarks share: starting processes, reading their figures, and printing tables."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from itertools import chain, islice, repeat
from pathlib import Path

import torch

from shardwise.backends.host import peak_memory_bytes
from shardwise.run.metrics_log import read_rows

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def accelerate(backend: str, ranks: int) -> list:
    config = ROOT / f"accelerate_configs/{backend}.yaml"
    return [BIN / "accelerate", "launch", "--config_file", config, "--num_processes", ranks]


def run(command: list, threads: int | None = None) -> dict | None:
    """Give the command an --output folder, and return the summary.json that it leaves; None if it fails."""
    environment = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    # Not the system's temporary folder, which may lie in memory.
    (ROOT / "runs").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ROOT / "runs") as folder:
        words = [*map(str, command), "--output", folder]
        result = subprocess.run(words, env=environment, cwd=ROOT, capture_output=True, text=True, check=False)
        if result.returncode:
            print(f"failed: {' '.join(words)}\n{result.stderr[-2000:]}", file=sys.stderr)
            return None
        rows = read_rows(Path(folder, "metrics.jsonl"))
        return json.loads(Path(folder, "summary.json").read_text()) | {"rows": rows}


def run_in_turn(commands: list[list], repeats: int, threads: int | None = None) -> list[list[dict]]:
    """Each command's summaries. They take turns, so that a change in the machine's speed falls on all alike."""
    rounds = [[run(command, threads) or sys.exit(1) for command in commands] for _ in range(repeats)]
    return [list(results) for results in zip(*rounds, strict=True)]


def time_training(step: Callable[..., None], loader: Iterable, steps: int, output: Path) -> None:
    """Run a baseline's steps and write its summary.json. The first step is left out, as a recipe leaves it out."""
    samples = 0
    for number, batch in enumerate(islice(chain.from_iterable(repeat(loader)), steps)):
        step(*(tensor.to(DEVICE, non_blocking=True) for tensor in batch))
        if number in (0, steps - 1):
            torch.get_device_module(DEVICE).synchronize()
        if number == 0:
            started = time.perf_counter()
        else:
            samples += len(batch[0])
    result = {
        "samples_per_second": samples / (time.perf_counter() - started),
        "peak_memory_bytes": peak_memory_bytes(DEVICE),
    }
    (output / "summary.json").write_text(json.dumps(result))


def spread(values: list[float], digits: int = 2) -> str:
    """The median, with the lowest and the highest."""
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f}-{max(values):.{digits}f})"


def gibibytes(count: float) -> str:
    return f"{count / 2**30:.2f}"


def print_header(*columns: str) -> None:
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    processor = getattr(torch.cpu, "get_capabilities", dict)().get("cpu_name", "CPU")
    print(f"\n{processor}, {os.cpu_count()} cores, {device}, torch {torch.__version__}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
