"""What the benchmarks share: starting processes, reading their figures, and printing tables."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from shardwise.utils.metrics_log import read_rows

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent


def accelerate(backend: str, ranks: int) -> list:
    config = ROOT / f"accelerate_configs/{backend}.yaml"
    return [BIN / "accelerate", "launch", "--config_file", config, "--num_processes", ranks]


def python(ranks: int) -> list:
    return [sys.executable] if ranks == 1 else [BIN / "torchrun", "--standalone", "--nproc_per_node", ranks]


def run(command: list, threads: int | None = None) -> dict | None:
    """Give the command an --output folder, and return the summary.json that it leaves; None if it fails."""
    environment = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    # Not the system's temporary folder, which may lie in memory.
    (ROOT / "runs").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ROOT / "runs") as folder, tempfile.TemporaryFile("w+") as log:
        words, metrics = [*map(str, command), "--output", folder], Path(folder, "metrics.jsonl")
        started = time.perf_counter()
        process = subprocess.Popen(words, env=environment, cwd=ROOT, stdout=log, stderr=log)
        while process.poll() is None and not read_rows(metrics):
            time.sleep(0.05)
        start_up = time.perf_counter() - started
        if process.wait():
            log.seek(0)
            print(f"failed: {' '.join(words)}\n{log.read()[-2000:]}", file=sys.stderr)
            return None
        summary = json.loads(Path(folder, "summary.json").read_text())
        return summary | {"rows": read_rows(metrics), "seconds_to_first_step": start_up}


def run_in_turn(commands: list[list], repeats: int, threads: int | None = None) -> list[list[dict]]:
    """Each command's summaries. They take turns, so that a change in the machine's speed falls on all alike."""
    rounds = [[run(command, threads) or sys.exit(1) for command in commands] for _ in range(repeats)]
    return [list(results) for results in zip(*rounds, strict=True)]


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
