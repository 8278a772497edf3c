"""The comparison's tables as cells of text, which the terminal, Markdown and the page each lay out."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from shardwise.compare.comparison import Comparison, Group, Spread
from shardwise.compare.record import Record
from shardwise.utils.formatting import count, number, printable, setting

ABSENT = "-"
_MOST_METRICS = 8
_LONGEST_VALUE = 36
_PHASES = {"forward_backward": "fwd+bwd", "communication": "comm", "evaluation": "eval"}


@dataclass(frozen=True)
class Section:
    """One table, with its notes."""

    title: str
    fields: dict[str, list[str]]
    """For each field, a cell for each group."""
    notes: list[str] = field(default_factory=list)
    numeric: bool = True


def sections(comparison: Comparison, whole: bool) -> list[Section]:
    """Return the tables that have anything to show. With `whole`, no metric or long value is cut."""
    found = (_settings(comparison, whole), _results(comparison, whole), _costs(comparison), _phases(comparison))
    return [section for section in found if section.fields or section.notes]


def _settings(comparison: Comparison, whole: bool) -> Section:
    def cell(group: Group, key: str) -> str:
        held = [comparison.settings[run] for run in group.runs]
        text = ", ".join(dict.fromkeys(setting(values[key]) for values in held if key in values)) or ABSENT
        return re.sub(r"^([0-9a-f]{10})[0-9a-f]{30}", r"\1", text) if key == "git_commit" else text

    fields = {printable(key): [cell(group, key) for group in comparison.groups] for key in comparison.setting_keys}
    if not whole:
        fields = {key: _shortened(cells) for key, cells in fields.items()}
    return Section("Settings that differ", fields, [] if fields or len(comparison.runs) == 1 else ["None."], False)


def _shortened(cells: list[str]) -> list[str]:
    """Cut long paths and lists to a stretch in which they still differ, if there is one."""
    room = _LONGEST_VALUE - 6

    def cut(cell: str, start: int) -> str:
        if len(cell) <= _LONGEST_VALUE:
            return cell
        start = min(start, len(cell) - room)
        return "..." * (start > 0) + cell[start : start + room] + "..." * (start + room < len(cell))

    for start in reversed(range(0, max(map(len, cells)), room // 2)):
        if len(set(short := [cut(cell, start) for cell in cells])) == len(set(cells)):
            return short
    return cells


def _results(comparison: Comparison, whole: bool) -> Section:
    groups, keys = comparison.groups, comparison.metric_keys
    shown = keys if whole else _main_metrics(comparison)
    fields = {"status": [group.status for group in groups]}
    fields |= _measured(groups, {"steps": lambda run: run.steps, "last loss": Record.last_loss})
    fields |= _measured(groups, {printable(key): partial(Record.metric, key=key) for key in shown})
    notes = [problem for run in comparison.runs for problem in run.problems]
    if len(shown) < len(keys):
        notes.append(f"{count(len(keys) - len(shown), 'more metric')}: --all shows them.")
    if len(groups) < len(comparison.runs):
        notes.append("Seeds are shown as mean ± standard deviation.")
    for group in groups:
        notes += [
            f"{run.label} ({run.status}) is left out of its mean." for run in group.runs if run not in group.counted
        ]
    return Section("Results", fields, notes)


def _main_metrics(comparison: Comparison) -> list[str]:
    """Choose among too many metrics: overall scores before those by variable, then those that differ most."""
    keys = comparison.metric_keys
    if len(keys) <= _MOST_METRICS:
        return keys

    def rank(key: str) -> tuple[bool, int, float]:
        values = [run.metrics[key] for run in comparison.runs if key in run.metrics]
        finite = all(map(math.isfinite, values))
        gap = (max(values) - min(values)) / (max(map(abs, values)) or 1) if finite else math.inf
        describes_data = not gap and (key.endswith("/samples") or "persistence" in key)
        return describes_data, key.count("/"), -gap

    return sorted(sorted(keys, key=rank)[:_MOST_METRICS], key=keys.index)


def _costs(comparison: Comparison) -> Section:
    groups = comparison.groups
    speeds: dict[str, Callable[[Record], float | None]] = {
        "samples/s": lambda run: run.cost("samples_per_second"),
        "model TFLOP/s": lambda run: (rate := run.cost("model_flops_per_second")) and rate / 1e12,
    }
    fields = _measured(groups, speeds)
    fields["peak GiB per rank"] = [_memory(group) for group in groups]
    fields["bytes sent a step"] = [
        _cell(group.spread(lambda run: run.cost("bytes_sent_per_step")))
        or ("not counted" if any(run.summary for run in group.runs) else ABSENT)
        for group in groups
    ]
    fields |= _measured(
        groups,
        {"parameters": lambda run: run.cost("parameters"), "on rank 0": lambda run: run.cost("local_parameters")},
    )
    return Section("Costs", {key: cells for key, cells in fields.items() if set(cells) != {ABSENT}})


def _memory(group: Group) -> str:
    """Format each rank's highest peak memory over the seeds."""
    runs = [run.rank_memory or list(filter(None, [run.cost("peak_memory_bytes")])) for run in group.counted]
    ranks = [max(run[rank] for run in runs if rank < len(run)) / 2**30 for rank in range(max(map(len, runs)))]
    if len(ranks) > 4:
        return f"{min(ranks):.2f} to {max(ranks):.2f}"
    return " / ".join(f"{peak:.2f}" for peak in ranks) or ABSENT


def _phases(comparison: Comparison) -> Section:
    measures = {_PHASES.get(phase, printable(phase)): partial(_seconds, phase=phase) for phase in comparison.phases}
    return Section("Seconds by phase", _measured(comparison.groups, dict(measures), _two_places))


def _measured(
    groups: list[Group],
    measures: dict[str, Callable[[Record], float | None]],
    written: Callable[[float], str] = number,
) -> dict[str, list[str]]:
    fields = {key: [_cell(group.spread(of), written) or ABSENT for group in groups] for key, of in measures.items()}
    return {key: cells for key, cells in fields.items() if set(cells) != {ABSENT}}


def _cell(spread: Spread | None, written: Callable[[float], str] = number) -> str:
    if spread is None:
        return ""
    return written(spread.mean) + (f" ± {written(float(f'{spread.std:.2g}'))}" if spread.std else "")


def _two_places(value: float) -> str:
    return f"{value:.2f}" if value < 100 else f"{value:,.0f}"


def _seconds(run: Record, phase: str) -> float | None:
    return run.seconds.get(phase)
