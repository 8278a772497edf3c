"""Check this machine's GPU: the gpu tests, every backend and precision, resuming on the CPU, and speed.

It exits with 1 if anything fails or disagrees. A missed speed target is only marked.
"""

import argparse
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PARTS = ["tests", "backends", "resume", "speed"]
_MEMORY_FOR_ALL_ROWS = 70 * 2**30
_SECONDS_TO_TIME_A_ROW = 10


def main() -> None:
    os.environ |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "4"}
    # Imported here, since every job's process imports this file.
    import torch

    from check.agreement import BACKENDS, OPTIONS, check_backends, check_resuming
    from check.jobs import ROOT, Check
    from check.rows import ROWS
    from check.speed import SIDES, Race
    from check.tests import check_tests

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--backends", nargs="+", choices=[*BACKENDS, *OPTIONS], help="by default all but compile")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--recipe_flags", default="", help="added to each timed recipe's, as in '--compile=false'")
    parser.add_argument("--cpu", action="store_true", help="rehearse without a GPU, at tiny sizes and uncompiled")
    parser.add_argument("--minutes", type=float, default=8, help="what has not ended by then has failed")
    parser.add_argument("--output", type=Path, default=ROOT / f"runs/gpu-check-{time.strftime('%Y%m%d-%H%M%S')}")
    options = parser.parse_args()
    if options.cpu:
        os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TORCHDYNAMO_DISABLE": "1"}
    elif not torch.cuda.is_available():
        sys.exit("error: torch finds no CUDA device. To rehearse the check without one, add --cpu.")
    if (options.output / "logs").exists():
        sys.exit(f"error: {options.output} holds an earlier check. Give another --output.")

    check = Check(options.output.resolve(), options.cpu, 60 * options.minutes)
    card = None if options.cpu else torch.cuda.get_device_properties(0)
    check.report("machine", card.name if card else "cpu", "ok", f"{os.cpu_count()} cores, torch {torch.__version__}")
    rows = options.rows if "speed" in options.only else []
    groups = [[row] for row in rows] if card and card.total_memory < _MEMORY_FOR_ALL_ROWS else [rows]
    races = [Race(check, group, options.sides, options.recipe_flags.split()) for group in groups if group]
    spare = _SECONDS_TO_TIME_A_ROW * len(rows) * len(options.sides) / len(SIDES)
    backends = options.backends or (["fsdp"] if options.cpu else [*BACKENDS, "cuda_graphs"])
    untimed = {
        "tests": lambda: check_tests(check, spare),
        "backends": lambda: check_backends(check, backends, spare),
        "resume": lambda: check_resuming(check, spare),
    }
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the jobs are ended too
    with ThreadPoolExecutor(len(PARTS)) as pool:
        try:
            others = [pool.submit(part) for name, part in untimed.items() if name in options.only]
            for race in races:
                pool.submit(race.warm_up, spare).result()
                for part in others:
                    part.result()
                race.time()
            for part in others:
                part.result()
        finally:
            check.end_jobs()
    print(f"{check.failures} failure(s). The results and logs are in {check.folder}.")
    sys.exit(bool(check.failures))


if __name__ == "__main__":
    main()
