"""Time and extra host memory to save and load the large TFNO. Linux only."""

import argparse
import ctypes
import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil
import torch

from measuring import ROOT, accelerate, gibibytes, print_header, print_row, run
from shardwise import Accelerator
from shardwise.config import parse_config
from shardwise.distributed.collectives import from_each_rank
from shardwise.models.tfno import TFNO
from shardwise.run.summary import peak_memory_bytes


def measure(action: Callable[[], object]) -> tuple[float, int]:
    """The slowest rank's seconds, and the largest rise of any rank's resident memory."""
    ctypes.CDLL(None).malloc_trim(0)  # or the action would find room in the heap that training left
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    torch.distributed.barrier()
    before, started = psutil.Process().memory_info().rss, time.perf_counter()
    action()
    figures = from_each_rank((time.perf_counter() - started, peak_memory_bytes(torch.device("cpu")) - before))
    return max(seconds for seconds, _ in figures), max(extra for _, extra in figures)


def on_each_rank(output: Path) -> None:
    sys.path.append(str(ROOT / "recipes"))
    from tfno import Config

    config = parse_config(Config, ["--config", str(ROOT / "recipes/configs/tfno/large.yaml"), "--mixed_precision=null"])
    accelerator = Accelerator(seed=0)
    model = TFNO(config.model, 1, 1)
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), fused=True))
    accelerator.backward(model(torch.randn(1, 1, 16, 16, device=accelerator.device)).square().mean())
    optimizer.step()
    optimizer.zero_grad()

    figures = [
        measure(partial(action, output / "state")) for action in (accelerator.save_state, accelerator.load_state)
    ]
    if accelerator.is_main_process:
        (output / "summary.json").write_text(json.dumps({"figures": figures}))
    accelerator.end_training()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=["fsdp", "zero3"])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--output", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.output:
        on_each_rank(options.output)
        return
    print_header("backend", "save, s", "extra GiB a rank", "load, s", "extra GiB a rank")
    for backend in options.only:
        result = run([*accelerate(backend, options.ranks), __file__]) or sys.exit(1)
        print_row(backend, *(cell for s, extra in result["figures"] for cell in (f"{s:.1f}", gibibytes(extra))))


if __name__ == "__main__":
    main()
