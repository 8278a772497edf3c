"""Which changes leave a run the same experiment."""

from pathlib import Path
from typing import Any

from shardwise.errors import ShardwiseError
from shardwise.run.settings import flatten, pinpoint

# Files may move between machines: their contents are compared instead, through the run's identity.
_MAY_CHANGE = {
    *("output", "micro_batch_size", "activation_checkpointing", "deepspeed_config", "pipeline_stages"),
    *("stop_at_step", "time_limit", "log_every", "checkpoint_every", "checkpoint_minutes", "keep_checkpoints"),
    *("mixed_precision", "communication", "compression", "powersgd_rank", "powersgd_start_step"),
    *("trial_steps", "profile_steps", "log_with", "data.path", "data.download", "data.workers"),
}


def check_same_experiment(folder: Path, stored: dict[str, Any], given: dict[str, Any]) -> None:
    """Refuse, by name, whatever differs. A key that the stored run lacks was added by a later release."""
    before, now = dict(flatten(stored)), dict(flatten(given))
    differences = [
        "{} was {} and is now {}".format(*pinpoint(key, before[key], now.get(key, "absent")))
        for key in before
        if key not in _MAY_CHANGE and not _continues(key, before[key], now.get(key, "absent"))
    ]
    if differences:
        raise ShardwiseError(
            f"{folder} holds another experiment: {'; '.join(differences)}. Use the same settings to resume it, "
            "or another --output; --init_from starts a new run from its weights."
        )


def _continues(key: str, before: Any, now: Any) -> bool:
    if key == "epochs":
        return now >= before
    if key == "init_from" and before and now:  # not read again, and it lies elsewhere on another machine
        return _last_folders(before) == _last_folders(now)
    if key == "model.weights" and before and now:  # likewise
        return Path(before).name == Path(now).name
    return before == now


def _last_folders(path: str) -> tuple[str, ...]:
    """Enough of a path to name a run, down to one of its checkpoints."""
    parts = tuple(part for part in Path(path).parts if part not in ("checkpoints", "model.safetensors"))
    return parts[-2:]
