"""`shardwise tune`: find the fastest backend and micro-batch size within a memory budget, and write them down."""

import os
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count
from math import ceil
from pathlib import Path
from typing import Any

import yaml

from shardwise.errors import ShardwiseError
from shardwise.experiments.child import say
from shardwise.experiments.launcher import (
    as_flags,
    backend_file,
    deepspeed_file,
    existing_file,
    launch_command,
    pasteable,
    read_backend,
    read_flags,
)
from shardwise.experiments.trials import Choice, Interrupted, Trial, Trials, Verdict, cpu_ranks
from shardwise.run.stopping import SignalWatch
from shardwise.utils.cache import cache_folder

_ROW = "{:<14}{:>5}{:>13}{:>11}{:>10}  {}"


def tune(
    recipe: Path, flags: Sequence[str], memory: int | None, output: Path | None, ranks: int | None, steps: int | None
) -> int:
    """Run the trials, write the best configuration, and return the exit status."""
    existing_file(recipe, "recipe")
    options = read_flags(flags)
    if any(key == "micro_batch_size" for key, _ in options):
        raise ShardwiseError("tune chooses --micro_batch_size. Leave it out.")
    flags, output = as_flags(options), free_output(output)
    with SignalWatch(interrupts=False) as signals, _scratch_folder(output) as folder:
        try:
            best = _find_best(Trials(recipe, flags, memory, steps, Path(folder), signals), ranks)
        except Interrupted:
            say("Interrupted. Nothing was written.")
            return 128 + signals.first
    say(f"\nThe fastest that fits is {best.choice}.")
    if best.changes_result:
        say("It accumulates, as all that fit do. That changes this model's result: BatchNorm sees smaller batches.")
    layer = write_choice(best.choice, output)
    say(f"It is written to {output} and {layer}. To train:")
    say(f"  {pasteable(launch_command(output, None, recipe, [*flags, '--config', str(layer)], own_port=False))}")
    return 0


def _find_best(trials: Trials, ranks: int | None) -> Trial:
    def attempt(choice: Choice, to_the_end: bool = False) -> Trial:
        trial = trials.attempt(choice, to_the_end)
        speed = f"{trial.samples_per_second:,.2f}" if trial.samples_per_second else "-"
        peak = f"{trial.peak_memory_bytes / 2**30:.2f}" if trial.peak_memory_bytes else "-"
        result = f"refused: {trial.note}" if trial.verdict == "refused" else trial.note or trial.verdict
        say(_ROW.format(choice.backend, choice.processes, choice.micro_batch_size, speed, peak, result))
        return trial

    ranks = ranks or len(trials.gpus) or trials.config.get("pipeline_stages") or cpu_ranks()
    kind = "GPU" if trials.gpus else "resident"
    say(f"The budget is {_size(trials.budget(ranks))} of {kind} memory for each of {ranks} rank(s).\n")
    say(_ROW.format("backend", "ranks", "micro-batch", "samples/s", "peak GiB", "result"))
    if trials.config.get("sorter") == "CD-GraB":  # further ranks would idle
        ranks = min(ranks, trials.config["sorter_workers"])
    backends = usable_backends(trials.config, ranks, bool(trials.gpus))
    results = Search(backends, ranks, trials.config["batch_size"], attempt).run()
    if not fastest(results):
        # A trial that was ended shows no peak, so the likeliest to need least are measured: of small and large models.
        ended = {t.choice.backend: t.choice for t in results if t.note.startswith("passed the budget")}
        frugal = [ended[name] for name in ("single", "fsdp") if name in ended] or list(ended.values())[:1]
        results += [attempt(choice, to_the_end=True) for choice in frugal]
    if best := fastest(results):
        return best
    measured = [(trial.peak_memory_bytes, str(trial.choice)) for trial in results if trial.peak_memory_bytes]
    closest = "No trial took all its steps."
    if measured:
        closest = f"The closest is {min(measured)[1]}, which needs {_size(min(measured)[0])} a rank."
    raise ShardwiseError(f"Nothing fits. {closest} Try --activation_checkpointing true, or a smaller model.")


def free_output(wanted: Path | None) -> Path:
    """Return a launcher file name that is free and can be written. Call it before the trials."""
    if wanted is None:
        names = (Path(f"tuned{f'-{number}' if number > 1 else ''}.yaml") for number in count(1))
        wanted = next(path for path in names if not os.path.lexists(path) and not os.path.lexists(_layer(path)))
    if wanted.suffix not in (".yaml", ".yml"):
        raise ShardwiseError(f"--output must be a .yaml file for the launcher, not {wanted}.")
    for path in (wanted, _layer(wanted)):
        if os.path.lexists(path):
            raise ShardwiseError(f"{path} exists. Remove it, or give another --output.")
    nearest = next(folder for folder in wanted.absolute().parents if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise ShardwiseError(f"{wanted} cannot be written in {nearest}.")
    return wanted


def write_choice(choice: Choice, output: Path) -> Path:
    """Write the launcher's file, and return the recipe's config layer beside it."""
    source = backend_file(choice.backend)
    launcher = read_backend(source)
    launcher["num_processes"] = choice.processes
    if file := deepspeed_file(source):
        launcher["deepspeed_config"]["deepspeed_config_file"] = str(file)
    output.parent.mkdir(parents=True, exist_ok=True)
    for path, values in ((output, launcher), (_layer(output), {"micro_batch_size": choice.micro_batch_size})):
        with path.open("x", encoding="utf-8") as stream:
            stream.write(f"# From shardwise tune: {choice}.\n{yaml.safe_dump(values, sort_keys=False)}")
    return _layer(output)


def _layer(output: Path) -> Path:
    return output.with_suffix(f".recipe{output.suffix}")


def _scratch_folder(output: Path) -> tempfile.TemporaryDirectory[str]:
    """Create a folder on disk for trials: one that ends an epoch saves a checkpoint, and /tmp may be memory."""
    with suppress(OSError):  # a filled cache may be read-only
        cache_folder().mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(prefix=".tune-", dir=cache_folder())
    output.parent.mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryDirectory(prefix=".tune-", dir=output.parent)


def _size(size: int) -> str:
    return f"{size / 1e9:.2f} GB ({size / 2**30:.2f} GiB)"


def usable_backends(config: dict[str, Any], ranks: int, on_gpu: bool) -> list[str]:
    """Return the backends that take the recipe's options, and can gain something on this machine."""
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
    """Return the fastest trial that fits, preferring those that leave the result unchanged."""
    fitting = [trial for trial in trials if trial.verdict == "fits"]
    return max(fitting, key=lambda trial: (not trial.changes_result, trial.samples_per_second or 0), default=None)


class Search:
    """Chooses the trials, assuming that sharding more, or accumulating more, saves memory and costs time."""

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
        """List micro-batches from a rank's whole share of the batch down to one sample, by halves."""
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
