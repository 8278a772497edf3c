"""The settings in which runs differ."""

from collections.abc import Sequence
from typing import Any

from shardwise.compare.record import Record
from shardwise.compare.wording import setting
from shardwise.run.experiment import flatten, with_later_options

# What the run really got, from its summary. This stands in for what the config and the launcher asked for.
_GOT = ("backend", "processes", "pipeline_stages", "device", "threads", "precision", "compiled")
_ASKED_FOR = {
    "backend": ("launcher.distributed_type",),
    "processes": ("launcher.num_processes",),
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


def differing_settings(runs: Sequence[Record]) -> dict[Record, dict[str, Any]]:
    """Each run's values of the settings that differ. A run lacks those that it does not have."""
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
