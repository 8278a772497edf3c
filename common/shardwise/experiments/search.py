"""Which configurations `tune` tries, and which one it picks."""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil
from typing import Any, Literal

Verdict = Literal["fits", "too large", "refused"]


@dataclass(frozen=True)
class Choice:
    backend: str
    processes: int
    micro_batch_size: int

    def __str__(self) -> str:
        return f"{self.backend} on {self.processes} rank(s) with micro-batches of {self.micro_batch_size}"


@dataclass(frozen=True)
class Trial:
    choice: Choice
    verdict: Verdict
    note: str = ""
    peak_memory_bytes: int | None = None
    """Only of a trial that took all its steps, as is the speed."""
    samples_per_second: float | None = None
    accumulation: int | None = None
    batchnorm: bool = False

    @property
    def changes_result(self) -> bool:
        return self.batchnorm and self.accumulation != 1


def usable_backends(config: dict[str, Any], ranks: int, on_gpu: bool) -> list[str]:
    """Those that take the recipe's options, and can gain something on this machine."""
    if (config.get("pipeline_stages") or 1) > 1:
        return ["pipeline"]
    if config.get("compression", "none") != "none":
        return ["ddp"]
    backends = ["single", "ddp"] if ranks > 1 else ["single"]
    if config.get("sorter") == "CD-GraB":
        return backends
    if ranks > 1:
        can_pipeline = "pipeline_stages" in config and config.get("rollout_steps", 1) == 1
        backends += ["pipeline"] * can_pipeline + ["zero1", "zero2", "fsdp", "zero3"]
    return backends + ["fsdp_offload", "zero3_offload"] * on_gpu  # a CPU rank has nowhere to offload to


def fastest(trials: list[Trial]) -> Trial | None:
    fitting = [trial for trial in trials if trial.verdict == "fits"]
    return max(fitting, key=lambda trial: (not trial.changes_result, trial.samples_per_second or 0), default=None)


class Search:
    """Assumes that sharding more, or accumulating more, saves memory and costs time."""

    def __init__(self, backends: list[str], ranks: int, batch_size: int, attempt: Callable[[Choice], Trial]) -> None:
        self._backends, self._ranks, self._batch_size, self._attempt = backends, ranks, batch_size, attempt
        self._trials: dict[Choice, Trial] = {}

    def run(self) -> list[Trial]:
        self._whole("single")
        ddp_fits = self._whole("ddp")
        self._whole("pipeline")
        if not ddp_fits:
            zero_fits = self._whole("zero1") or self._whole("zero2")
            shards_fit = self._whole("fsdp") or zero_fits or self._whole("zero3")
            if not fastest(self._all()):
                shards_fit = self._whole("fsdp_offload") or self._whole("zero3_offload")
            if not ((best := fastest(self._all())) and best.batchnorm):
                self._shrink("single")
                self._shrink("pipeline")
                # A sharded backend communicates for each micro-batch, so it is cut only as a last resort.
                if not self._shrink("ddp") and not shards_fit:
                    any(map(self._shrink, ("zero1", "fsdp", "fsdp_offload", "zero3_offload")))
        return self._all()

    def _all(self) -> list[Trial]:
        return list(self._trials.values())

    def _choices(self, backend: str) -> list[Choice]:
        """From a rank's whole share of the batch down to one sample, by halves."""
        processes = 1 if backend == "single" else self._ranks
        # A pipeline needs several micro-batches a stage to keep its stages busy.
        sizes = [ceil(self._batch_size / (processes * (4 if backend == "pipeline" else 1)))]
        while sizes[-1] > 1:
            sizes.append(ceil(sizes[-1] / 2))
        return [Choice(backend, processes, size) for size in sizes]

    def _verdict(self, choice: Choice) -> Verdict:
        if choice.backend not in self._backends:
            return "refused"
        if choice not in self._trials:
            self._trials[choice] = self._attempt(choice)
        return self._trials[choice].verdict

    def _whole(self, backend: str) -> bool:
        return self._verdict(self._choices(backend)[0]) == "fits"

    def _shrink(self, backend: str) -> bool:
        """Find its largest micro-batch that fits. One sample goes first: if that is too large, all are."""
        choices = self._choices(backend)
        if self._verdict(choices[0]) != "too large":
            return self._whole(backend)
        too_large, fits = 0, len(choices) - 1
        if self._verdict(choices[fits]) != "fits":
            return False
        while fits - too_large > 1:
            middle = (too_large + fits) // 2
            too_large, fits = (too_large, middle) if self._verdict(choices[middle]) == "fits" else (middle, fits)
        return True
