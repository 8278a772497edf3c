"""Times each recipe against its stock script, plain and tuned. They warm up side by side, and are timed alone."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from threading import Lock

from check.jobs import Check, Job
from check.rows import ROWS, Row

SIDES = ("recipe", "tuned", "plain")


class Race:
    """The processes of some rows, from their start to their results."""

    def __init__(self, check: Check, names: list[str], sides: list[str], recipe_flags: list[str]) -> None:
        self._check, self._names, self._sides, self._recipe_flags = check, names, sides, recipe_flags
        self._rows: dict[str, Row] = {}
        self._ready: dict[tuple[str, str], Job] = {}
        self._large = Lock()

    def warm_up(self, spare_seconds: float) -> None:
        """Start every side, and return when all wait for their turn."""

        def start(name: str) -> None:
            self._rows[name] = ROWS[name](self._check.on_cpu)
            list(pool.map(lambda side: self._warm_up(name, side, spare_seconds), self._sides))

        with ThreadPoolExecutor(4 * len(self._names)) as pool:
            list(pool.map(start, self._names))

    def _warm_up(self, name: str, side: str, spare_seconds: float) -> None:
        row, folder = self._rows[name], self._check.folder / f"speed/{name}-{side}"
        folder.mkdir(parents=True)
        if side == "recipe":
            command = ["benchmarks/check/stopwatch.py", folder, *row.command(side), *self._recipe_flags]
        else:
            command = [*row.command(side), "--take_turns", f"--output={folder}"]
        job = self._check.start(folder.name, command, spare_seconds)
        fault = job.wait(folder / "warm_up.waiting")
        if not fault and side != "plain":  # which compiles nothing, and needs the most memory
            with self._large if row.is_large else nullcontext():
                (folder / "warm_up.go").touch()
                fault = job.wait(folder / "timing.waiting")
        if fault:
            self._check.report("speed", folder.name, "FAILED", fault)
        else:
            self._ready[name, side] = job

    def time(self) -> None:
        """Give each side the card in turn. Large rows come last, when the others have given their memory back."""
        for name in sorted(self._names, key=lambda name: self._rows[name].is_large):
            results = {}
            for side in (side for side in SIDES if (name, side) in self._ready):
                folder, job = self._check.folder / f"speed/{name}-{side}", self._ready[name, side]
                job.deadline = self._check.deadline
                (folder / "warm_up.go").touch()
                (folder / "timing.go").touch()
                if fault := job.wait(folder / "speed.json") or job.wait():
                    self._check.report("speed", folder.name, "FAILED", fault)
                else:
                    results[side] = json.loads((folder / "speed.json").read_text())
            if results:
                self._report(name, results)

    def _report(self, name: str, results: dict[str, dict]) -> None:
        row, rates = self._rows[name], {side: result["samples_per_second"] for side, result in results.items()}
        words = [
            f"{side} {rates[side]:,.1f}/s ({result['peak_memory_bytes'] / 2**30:.1f} GiB, "
            f"{result['warm_up_seconds']:.0f} s to warm up)"
            for side, result in results.items()
        ]
        missed = []
        if "recipe" in rates:
            words += self._check.fallbacks(f"{name}-recipe")
            goals = {"samples/s": (rates["recipe"], row.samples_per_second)}
            for side, target in (("tuned", row.over_tuned), ("plain", row.over_plain)):
                if side in rates:
                    words.append(f"{rates['recipe'] / rates[side]:.2f}x {side}")
                    goals[f"times {side}"] = rates["recipe"] / rates[side], target
            missed = [f"{target:.4g} {unit}" for unit, (reached, target) in goals.items() if reached < target]
        details = "; ".join(words) + (f". The target is {' and '.join(missed)}" if missed else "")
        self._check.report("speed", f"{name} {row.precision}", "missed" if missed else "ok", details, **results)
