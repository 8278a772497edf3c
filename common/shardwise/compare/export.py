"""The comparison for scripts: every number unrounded, in bytes and seconds."""

import json
import math
from functools import partial
from typing import Any

from shardwise.compare.comparison import Comparison
from shardwise.compare.groups import Group
from shardwise.compare.record import Record
from shardwise.compare.wording import printable, setting
from shardwise.utils.tables import csv_text

_COSTS = ("samples_per_second", "peak_memory_bytes", "bytes_sent_per_step", "parameters", "local_parameters")


def as_json(comparison: Comparison) -> str:
    document = {
        "agree": comparison.agrees,
        "conclusion": comparison.conclusion,
        "tolerance": comparison.tolerance,
        "runs": [_run(comparison, run) for run in comparison.runs],
        "groups": [_group(comparison, group) for group in comparison.groups if len(group.runs) > 1],
    }
    return json.dumps(_strict(document), indent=2, default=str)


def as_csv(comparison: Comparison) -> str:
    rows = [dict(_columns(_run(comparison, run))) for run in comparison.runs]
    # A section's columns stay together, whichever run brings them.
    sections = list(_run(comparison, comparison.runs[0]))
    header = sorted(dict.fromkeys(key for row in rows for key in row), key=lambda key: sections.index(key[0]))
    return csv_text({printable(".".join(key)): row.get(key) for key in header} for row in rows)


def _run(comparison: Comparison, run: Record) -> dict[str, Any]:
    verdict = comparison.verdicts[run]
    return {
        "name": run.name,
        "path": str(run.folder.path),
        "group": next(group.name for group in comparison.groups if run in group.runs),
        "status": run.status,
        "steps": run.steps,
        "settings": comparison.settings[run],
        "last_loss": run.last_loss(),
        "metrics": run.metrics,
        **{key: run.cost(key) for key in _COSTS},
        "rank_peak_memory_bytes": run.rank_memory,
        "seconds": run.seconds,
        "curve": {
            "verdict": verdict.outcome,
            "reference": verdict.reference and verdict.reference.name,
            "parts_at_step": verdict.step,
            "shared_steps": verdict.differences and len(verdict.differences.steps),
            "largest_difference": verdict.largest_difference,
            "description": verdict.words,
        },
        "problems": run.problems,
    }


def _group(comparison: Comparison, group: Group) -> dict[str, Any]:
    metrics = {key: group.spread(partial(Record.metric, key=key)) for key in comparison.metric_keys}
    others = {key: group.spread(partial(Record.cost, key=key)) for key in _COSTS}
    others["last_loss"] = group.spread(Record.last_loss)
    return {
        "name": group.name,
        "runs": [run.name for run in group.runs],
        "seeds": [run.seed for run in group.runs],
        "metrics": {key: spread._asdict() for key, spread in metrics.items() if spread},
        **{key: spread and spread._asdict() for key, spread in others.items()},
    }


def _columns(run: dict[str, Any]) -> list[tuple[tuple[str, ...], Any]]:
    columns: list[tuple[tuple[str, ...], Any]] = []
    for section, value in run.items():
        if isinstance(value, dict):
            columns += [((section, key), _cell(item)) for key, item in value.items()]
        else:
            columns.append(((section,), _cell(value)))
    return columns


def _cell(value: Any) -> Any:
    if value is None or value == []:
        return None
    return value if isinstance(value, int | float) else setting(value)


def _strict(value: Any) -> Any:
    """JSON has no NaN, and null already means "not measured"."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_strict(item) for item in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value
