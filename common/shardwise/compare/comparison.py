"""Compares runs: finds the settings in which they differ, and groups those that differ only in seed."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from shardwise.compare.record import Record, find_runs, read_record
from shardwise.compare.verdicts import Verdict, judge
from shardwise.run.experiment import flatten, with_later_options
from shardwise.utils.formatting import setting

# What the run really got, from its summary. This stands in for what the config and the launcher asked for.
_GOT = ("backend", "processes", "pipeline_stages", "device", "threads", "precision", "compiled")
_GOT_ON_GPUS = ("tf32", "cuda_graphs")  # older summaries lack them
_ASKED_FOR = {
    "backend": ("launcher.distributed_type",),
    "processes": ("launcher.num_processes",),
    "compiled": ("compile",),
    "precision": ("mixed_precision", "launcher.mixed_precision", "deepspeed.bf16.enabled", "deepspeed.fp16.enabled"),
}
_NOISE = {
    *("output", "launcher.main_process_port", "launcher.main_process_ip", "launcher.machine_rank"),
    *("launcher.rdzv_conf", "launcher.log_dir", "launcher.quiet", "launcher.mpirun_config.quiet"),
    # Names of files whose contents are compared.
    *("deepspeed_config", "launcher.config_file", "launcher.deepspeed_config_file"),
    "launcher.deepspeed_config.deepspeed_config_file",
    # Derived from batch_size, micro_batch_size and the process count.
    *("deepspeed.train_batch_size", "deepspeed.train_micro_batch_size_per_gpu"),
    "deepspeed.gradient_accumulation_steps",
}


class Spread(NamedTuple):
    """The mean and standard deviation of a value over seeds."""

    mean: float
    std: float | None
    """The sample standard deviation; None for a single value."""
    n: int


@dataclass(frozen=True, eq=False)
class Group:
    """One run, or several with different seeds."""

    name: str
    runs: list[Record]

    @property
    def status(self) -> str:
        statuses = Counter(run.status for run in self.runs)
        return ", ".join(status if len(self.runs) == 1 else f"{n} {status}" for status, n in statuses.items())

    @property
    def counted(self) -> list[Record]:
        """The runs in the mean: the complete ones, if any, since a seed that ended early would distort it."""
        return [run for run in self.runs if run.is_complete] or self.runs

    def spread(self, measure: Callable[[Record], float | None]) -> Spread | None:
        """Return the mean and standard deviation of a measure, or None if no run has it."""
        values = [value for run in self.counted if (value := measure(run)) is not None]
        if not values:
            return None
        if len(set(values)) == 1:
            return Spread(values[0], 0.0 if len(values) > 1 else None, len(values))
        mean = sum(values) / len(values)  # not statistics.stdev, which raises on NaN
        return Spread(mean, math.hypot(*(v - mean for v in values)) / math.sqrt(len(values) - 1), len(values))


def group_by_seed(settings: dict[Record, dict[str, Any]]) -> list[Group]:
    """Group the runs that differ only in seed. A repeat of a seed is no new sample, so it starts another group."""
    others = {run: _all_but_seed(run, values) for run, values in settings.items()}
    groups: list[list[Record]] = []
    for run in settings:
        for group in groups:
            seeds = [member.seed for member in group]
            if others[group[0]] == others[run] and run.seed not in seeds and None not in (run.seed, *seeds):
                group.append(run)
                break
        else:
            groups.append([run])
    names = [_name(runs) for runs in groups]
    return [
        Group(name if names.count(name) == 1 or len(runs) == 1 else _name_by_first(runs), runs)
        for name, runs in zip(names, groups, strict=True)
    ]


def _all_but_seed(run: Record, settings: dict[str, Any]) -> str:
    """Return a key of all but the seed. Data and weights count by their contents, not their paths."""
    moot = {"seed", *("data.path" if key == "data" else key for key in run.inputs)}
    contents = {key: found.fingerprint for key, found in run.inputs.items()}
    return setting([contents, {key: value for key, value in settings.items() if key not in moot}])


def _name(runs: list[Record]) -> str:
    if len(runs) == 1:
        return runs[0].name
    stems = {
        re.sub(rf"[-_,./ ]*(seed[-_=]?|(?<![a-z])s|(?<![a-z\d])){re.escape(str(run.seed))}$", "", run.name)
        for run in runs
    }
    return f"{stems.pop()} ({len(runs)} seeds)".lstrip() if len(stems) == 1 else _name_by_first(runs)


def _name_by_first(runs: list[Record]) -> str:
    return f"{runs[0].name} +{len(runs) - 1} ({len(runs)} seeds)"


@dataclass(frozen=True)
class Comparison:
    """The result of comparing runs, before it is formatted."""

    runs: list[Record]
    settings: dict[Record, dict[str, Any]]
    """Only those that differ."""
    groups: list[Group]
    verdicts: dict[Record, Verdict]
    tolerance: float

    @property
    def setting_keys(self) -> list[str]:
        return list(dict.fromkeys(key for values in self.settings.values() for key in values))

    @property
    def metric_keys(self) -> list[str]:
        return list(dict.fromkeys(key for run in self.runs for key in run.metrics))

    @property
    def phases(self) -> list[str]:
        """The timed phases in the order of a step, with what is left over at the end."""
        found = dict.fromkeys(phase for run in self.runs for phase in run.seconds)
        order = {"data": -4, "forward_backward": -3, "communication": -2, "optimizer": -1, "loading": 1, "other": 2}
        return sorted(found, key=lambda phase: order.get(phase, 0))

    @property
    def agrees(self) -> bool:
        return all(verdict.passes for verdict in self.verdicts.values())

    @property
    def conclusion(self) -> str:
        """One sentence, which names the earliest parting if there is one."""
        failures = [(run, verdict) for run, verdict in self.verdicts.items() if not verdict.passes]
        if not failures:
            where = " on the steps that they share" if any(v.partial for v in self.verdicts.values()) else ""
            inputs = dict.fromkeys(words for verdict in self.verdicts.values() for words in verdict.inputs)
            return "; ".join([f"The loss curves agree within {self.tolerance:g}{where}", *inputs]) + "."
        run, verdict = min(failures, key=lambda failure: (failure[1].step is None, failure[1].step))
        if verdict.reference and verdict.step is not None:
            parting = f"The loss curves part at step {verdict.step}: {run.label} from {verdict.reference.label}"
            return "; ".join([parting, *verdict.inputs]) + "."
        return f"Agreement cannot be confirmed: {run.label} {verdict.words}."


def compare(paths: Sequence[Path], tolerance: float) -> Comparison:
    """Read and compare the runs at or under the paths."""
    runs = [read_record(name, path) for name, path in find_runs(paths).items()]
    settings = differing_settings(runs)
    return Comparison(runs, settings, group_by_seed(settings), judge(runs, tolerance), tolerance)


def differing_settings(runs: Sequence[Record]) -> dict[Record, dict[str, Any]]:
    """Return each run's values of the settings that differ, without those that it does not have."""
    options = {key for run in runs for key in run.config}
    settings = {run: _settings(run, options) for run in runs}
    keys = list(dict.fromkeys(key for values in settings.values() for key in values))
    differing = [key for key in keys if _differs(key, settings)]
    contents = {run: _differing_contents(run, runs) for run in runs}
    return {run: contents[run] | {key: settings[run][key] for key in differing if key in settings[run]} for run in runs}


def _differing_contents(run: Record, runs: Sequence[Record]) -> dict[str, str]:
    shown = {}
    for key, ours in run.inputs.items():
        held = {other.inputs[key] for other in runs if key in other.inputs}
        if len(held) > len({one.method for one in held}):  # one method gave two values
            shown[f"{key}.fingerprint"] = ours.fingerprint + f" ({ours.method})" * bool(ours.method)
    return shown


def _settings(run: Record, options: set[str]) -> dict[str, Any]:
    launch, config = run.launch, with_later_options(run.config, options) if run.config else {}
    got = {key: run.summary[key] for key in _GOT if key in run.summary}
    got |= {key: run.summary.get(key, False) for key in _GOT_ON_GPUS if run.summary}
    values = ({"recipe": run.recipe} if run.recipe else {}) | got
    values |= {key: value for key, value in flatten(config) if key not in got}
    values |= {key: launch[key] for key in ("launcher", "git_commit") if key in launch}
    for prefix, section in (
        ("launcher.", "launcher_config"),
        ("launcher.", "launcher_flags"),  # a flag beats the file
        ("deepspeed.", "deepspeed_config"),
        ("versions.", "versions"),
    ):
        if isinstance(launch.get(section), dict):
            values.update(flatten(launch[section], prefix, depth=8))
    left_out = _NOISE.union(*(_ASKED_FOR.get(key, ()) for key in got))
    return {key: value for key, value in values.items() if key not in left_out}


def _differs(key: str, settings: dict[Record, dict[str, Any]]) -> bool:
    holders = [run for run, values in settings.items() if key in values]
    first = settings[holders[0]][key]
    if any(settings[run][key] != first and setting(settings[run][key]) != setting(first) for run in holders):
        return True
    # That a run lacks a key is news only if a run of its own kind has it, as with ZeRO-3 with and without offload.
    kinds = {_kind(run, key) for run in holders} - {None}
    return any(key not in values and _kind(run, key) in kinds for run, values in settings.items())


def _kind(run: Record, key: str) -> tuple[str, ...] | None:
    backend = str(run.summary.get("backend")).removesuffix("_offload")
    if key.startswith("deepspeed.") and run.launch:
        return (backend,)
    if key.startswith("launcher.") and run.launch:
        return backend, str(run.launch.get("launcher"))
    return None
