"""Holds every recipe's tiny preset to one process in float32: on each backend, in each precision, and resumed."""

import json
import math
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from check.jobs import ROOT, Check
from shardwise.utils.metrics_log import read_rows

BACKENDS = ["single", "ddp", "fsdp", "fsdp_offload", "zero1", "zero2", "zero3", "zero3_offload", "pipeline"]
OPTIONS = ["cuda_graphs", "compile"]
"""Each is checked as a backend is: as one process with that option on."""
RECIPES = {
    # An odd width, accumulation, clipping that bites, and a last batch of one sample.
    "tfno": [
        "--model.hidden_channels=7",
        "--micro_batch_size=3",
        "--clip_norm=0.01",
        "--data.generated_train_samples=37",
    ],
    "lstm": [],
    "mnist": [],
    "resnet": ["--lr=1e-4"],  # at its own rate, a rounding error grows a thousandfold in 15 steps
    "graphcast": ["--loss=mse"],  # with the weighted loss, fp16 skips steps until its scale has come down
}
TOLERANCES = {"fp32": 1e-4, "bf16": 0.02, "fp16": 0.02}
"""Of each step's loss, relative to that of one process in float32."""
_RUNS = ROOT / "benchmarks/check/runs.py"
_NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def check_backends(check: Check, backends: list[str], spare_seconds: float) -> None:
    """Run the recipes on each backend, stopping and resuming in float32. One process is itself held to the CPU."""

    def launch(backend: str) -> str | None:
        commands = []
        for precision, recipe in _cases(check, backend):
            command = _command(check, backend, recipe, precision)
            is_resumed = precision == "fp32" and backend not in ("cpu", "single", *OPTIONS)
            commands += [[*command, "--stop_at_step=7"], command] if is_resumed else [command]
        words = [*_launcher(backend), _RUNS, json.dumps(commands)]
        return check.start(backend, words, spare_seconds, **_NO_GPU if backend == "cpu" else {}).wait()

    with ThreadPoolExecutor(len(backends) + 2) as pool:
        launches = {name: pool.submit(launch, name) for name in dict.fromkeys(["cpu", "single", *backends])}
        for backend, launched in launches.items():
            if fault := launched.result():
                check.report("backends", backend, "FAILED", fault)
            elif notices := check.fallbacks(backend):
                check.report("backends", backend, "missed", "; ".join(notices))
            for precision in dict(_cases(check, backend)) if backend != "cpu" else ():
                reference = "cpu" if (backend, precision) == ("single", "fp32") else "single"
                _compare(check, "backends", backend, precision, reference)


def check_resuming(check: Check, spare_seconds: float) -> None:
    """Start each recipe on the GPU, go on with it on the CPU, and finish it on the GPU."""

    def launch(name: str, runs: str, *flags: str, **environment: str) -> None:
        commands = json.dumps([[*_command(check, runs, recipe, "fp32"), *flags] for recipe in RECIPES])
        if fault := check.start(f"resume-{name}", [_RUNS, commands], spare_seconds, **environment).wait():
            check.report("resume", name, "FAILED", fault)

    launch("unbroken", "unbroken")
    for name, stop, environment in (("gpu", 4, {}), ("cpu", 9, _NO_GPU)):
        launch(name, "gpu-cpu-gpu", f"--stop_at_step={stop}", **environment)
        reached = {recipe: len(_losses(_folder(check, "gpu-cpu-gpu", recipe, "fp32"))) for recipe in RECIPES}
        if set(reached.values()) != {stop}:  # or the last launch would take these steps, and hide it
            check.report("resume", name, "FAILED", f"not all reached step {stop}: {reached}")
    launch("gpu-again", "gpu-cpu-gpu")
    _compare(check, "resume", "gpu-cpu-gpu", "fp32", "unbroken")


def _recipes(backend: str) -> list[str]:
    return ["graphcast"] if backend == "pipeline" else list(RECIPES)


def _cases(check: Check, backend: str) -> list[tuple[str, str]]:
    """Return a backend's precisions and recipes. Most CPUs are very slow in fp16."""
    is_plain = backend in ("cpu", "compile") or (check.on_cpu and backend != "single")
    precisions = ["fp32"] if is_plain else ["fp32", "bf16"] if check.on_cpu or backend == "cuda_graphs" else TOLERANCES
    return [(precision, recipe) for precision in precisions for recipe in _recipes(backend)]


def _folder(check: Check, runs: str, recipe: str, precision: str) -> Path:
    return check.folder / "runs" / runs / f"{recipe}-{precision}"


def _command(check: Check, runs: str, recipe: str, precision: str) -> list[str]:
    return [
        *(f"{ROOT}/recipes/{recipe}.py", f"--config={ROOT}/recipes/configs/{recipe}/tiny.yaml", *RECIPES[recipe]),
        *([] if precision == "fp32" else [f"--mixed_precision={precision}"]),
        *([f"--{runs}=true"] if runs in OPTIONS else []),
        f"--output={_folder(check, runs, recipe, precision)}",
    ]


def _launcher(backend: str) -> list:
    if backend in ("cpu", "single", *OPTIONS):
        return []
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return [
        *(sys.executable, "-m", "accelerate.commands.launch", f"--config_file=accelerate_configs/{backend}.yaml"),
        *(f"--num_processes={max(1, torch.cuda.device_count())}", f"--main_process_port={port}"),
    ]


def _losses(run: Path) -> list[float]:
    return [row["loss"] for row in read_rows(run / "metrics.jsonl") if "loss" in row]


def distance(run: Path, reference: Path) -> float:
    """Return the largest relative difference between two runs' losses; infinite unless both finished alike."""
    summaries = [folder / "summary.json" for folder in (run, reference)]
    if not all(path.exists() and json.loads(path.read_text())["status"] == "finished" for path in summaries):
        return math.inf
    ours, theirs = _losses(run), _losses(reference)
    if len(ours) != len(theirs):
        return math.inf
    return max(abs(loss / other - 1) for loss, other in zip(ours, theirs, strict=True))


def _compare(check: Check, part: str, runs: str, precision: str, reference: str) -> None:
    apart = {
        recipe: distance(_folder(check, runs, recipe, precision), _folder(check, reference, recipe, "fp32"))
        for recipe in _recipes(runs)
    }
    shown = ", ".join(f"{name} {'unfinished' if gap == math.inf else f'{gap:.0e}'}" for name, gap in apart.items())
    verdict = "ok" if all(gap <= TOLERANCES[precision] for gap in apart.values()) else "FAILED"
    check.report(part, f"{runs} {precision}", verdict, f"from {reference}: {shown}")
