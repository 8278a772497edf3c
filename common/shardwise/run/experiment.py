"""Compares run records, to tell whether a launch continues the same experiment, and names what differs."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from shardwise.config import BACKEND_OPTIONS, RunConfig
from shardwise.errors import ShardwiseError
from shardwise.utils.fingerprint import Fingerprint, fingerprint

# Files may move between machines: their contents are compared instead, through the run's identity.
_MAY_CHANGE = {
    *({*BACKEND_OPTIONS} - {"clip_norm", "sorter", "sorter_workers", "sorter_unit"}),
    *("output", "pipeline_stages", "stop_at_step", "time_limit", "trial_steps", "profile_steps", "log_with"),
    *("log_every", "checkpoint_every", "checkpoint_minutes", "keep_checkpoints"),
    *("data.path", "data.download", "data.workers"),
}
_LONGEST_LIST_SHOWN = 8


def check_same_experiment(
    folder: Path, stored: dict[str, Any], given: dict[str, Any], defaults: dict[str, Any]
) -> None:
    """Refuse, by name, whatever differs between two run records. `given` may lack its `identity` as yet.

    An option that the stored run predates counts as its default.
    """
    now = dict(flatten(given["config"]))
    before = dict.fromkeys(now, "absent") | dict(flatten(defaults))
    before |= dict(flatten(with_later_options(stored["config"], given["config"])))
    differences = []
    for option, marks in stored.get("initial_weights", {}).items():
        if found := given["initial_weights"].get(option):
            if not marks.items() & found.items():
                differences.append(f"{option} {now[option]} holds other weights than the run started from")
            before[option] = now[option]
    differences += _differences(before, now)
    if "identity" in given:
        identity = _as_format_1(given["identity"]) if stored["format"] == 1 else given["identity"]
        differences += _differences(dict(flatten(stored["identity"])), dict(flatten(json.loads(json.dumps(identity)))))
    if differences:
        raise ShardwiseError(
            f"{folder} holds another experiment: {'; '.join(differences)}. Use the same settings and data to resume "
            "it, or another --output; --init_from starts a new run from its weights."
        )


def experiment_fingerprint(record: dict[str, Any]) -> str:
    """Hash what stays the same in a run's record however often it is resumed."""
    varying = {*_MAY_CHANGE, "epochs", "max_steps", "epoch_steps"}  # the identity has the length of an epoch
    fixed = {key: value for key, value in flatten(record["config"]) if key not in varying}
    if fixed.get("ema_decay") is None:  # a run that predates the option gains it when it is resumed
        fixed.pop("ema_decay", None)
    return fingerprint([json.dumps([record["recipe"], fixed, record["identity"]], sort_keys=True)])


def _as_format_1(identity: dict[str, Any]) -> dict[str, Any]:
    return {key: value.in_format_1() if isinstance(value, Fingerprint) else value for key, value in identity.items()}


def _differences(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [
        "{} was {} and is now {}".format(*first_difference(key, before[key], now.get(key, "absent")))
        for key in before
        if key not in _MAY_CHANGE and not _continues(key, before[key], now.get(key, "absent"))
    ]


def _continues(key: str, before: Any, now: Any) -> bool:
    if key == "epochs" or (key == "max_steps" and before and now):
        return now >= before
    # A resumed run does not read its initial weights, so they may be gone. Then only the names can be compared.
    if key == "init_from" and before and now:
        return _last_folders(before) == _last_folders(now)
    if key == "model.weights" and before and now:
        return Path(before).name == Path(now).name
    return before == now


def _last_folders(path: str) -> tuple[str, ...]:
    """Return enough of a path to name a run, down to one of its checkpoints."""
    parts = tuple(part for part in Path(path).parts if part not in ("checkpoints", "model.safetensors"))
    return parts[-2:]


def flatten(values: dict[str, Any], prefix: str = "", depth: int = 1) -> Iterator[tuple[str, Any]]:
    """Yield values under dotted keys. A mapping below `depth` stays one value, so a missing entry is a difference."""
    for key, value in values.items():
        if depth and isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.", depth - 1)
        else:
            yield f"{prefix}{key}", value


def first_difference(key: str, one: Any, other: Any) -> tuple[str, Any, Any]:
    """Return the key and two differing values to show. Of long lists: their lengths, or the first unequal entries."""
    if not (isinstance(one, list) and isinstance(other, list)) or max(len(one), len(other)) <= _LONGEST_LIST_SHOWN:
        return key, one, other
    if len(one) != len(other):
        return f"the length of {key}", len(one), len(other)
    index = next(index for index in range(len(one)) if one[index] != other[index])
    return first_difference(f"{key}[{index}]", one[index], other[index])


def with_later_options(config: dict[str, Any], options: Iterable[str]) -> dict[str, Any]:
    """Add the `options` that a stored config predates, such as the sorter, with their defaults in `RunConfig`."""
    if not (later := set(options) - config.keys()):
        return config
    return config | {key: default for key, default in RunConfig().resolved().items() if key in later}
