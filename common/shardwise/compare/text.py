"""Formats a comparison as text: for a terminal, as Markdown, or for scripts as JSON or CSV."""

import json
import math
import re
import shutil
import textwrap
import unicodedata
from functools import partial
from typing import Any

from shardwise.compare.comparison import Comparison, Group
from shardwise.compare.record import Record
from shardwise.compare.sections import Section, sections
from shardwise.utils.formatting import csv_text, printable, setting

_GAP = "  "
_MOST_MARKDOWN_COLUMNS = 10

Grid = list[list[str]]
"""Rows of cells. The first row and the first column are headings."""

_COSTS = (
    *("samples_per_second", "model_flops_per_second", "peak_memory_bytes", "bytes_sent_per_step"),
    *("parameters", "local_parameters"),
)


def as_text(comparison: Comparison, whole: bool = False, width: int | None = None) -> str:
    """Format it for a terminal of this width."""
    width = width or max(shutil.get_terminal_size((100, 0)).columns, 40)
    names = [printable(group.name) for group in comparison.groups]
    paragraphs = []
    if max(map(_width, names)) > width // 3:  # they would leave no room, and cutting them could make two alike
        numbers = [f"#{index}" for index in range(1, len(names) + 1)]
        paragraphs.append(["Runs", *_listing(list(zip(numbers, names, strict=True)), width)])
        names = numbers
    for section in sections(comparison, whole):
        notes = [line for note in section.notes for line in _wrap(note, width)]
        paragraphs.append([section.title, *_table(section, names, width), *notes])
    verdicts = [(run.label, verdict.words) for run, verdict in comparison.verdicts.items()]
    paragraphs += [["Loss curves", *_listing(verdicts, width)], _wrap(comparison.conclusion, width)]
    return "\n\n".join("\n".join(lines) for lines in paragraphs)


def as_markdown(comparison: Comparison, whole: bool = False) -> str:
    """Format it as Markdown tables."""
    names = [printable(group.name) for group in comparison.groups]
    paragraphs = []
    for section in sections(comparison, whole):
        paragraphs.append(f"**{section.title}**")
        if section.fields:
            grid = _by_run(section, names)
            if len(section.fields) > max(_MOST_MARKDOWN_COLUMNS, len(names)):
                grid = _turned(grid)
            rows = [f"| {' | '.join(map(_escape, row))} |" for row in grid]
            rows.insert(1, "|---|" + ("--:|" if section.numeric else "---|") * (len(grid[0]) - 1))
            paragraphs.append("\n".join(rows))
        paragraphs += map(_escape, section.notes)
    verdicts = [f"- {_escape(f'{run.label} {verdict.words}')}" for run, verdict in comparison.verdicts.items()]
    return "\n\n".join([*paragraphs, "**Loss curves**", "\n".join(verdicts), _escape(comparison.conclusion)])


def _escape(text: str) -> str:
    """Escape Markdown, but not an underscore within a word, which means nothing and is in most keys."""
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def _by_run(section: Section, names: list[str]) -> Grid:
    return [["run", *section.fields], *map(list, zip(names, *section.fields.values(), strict=True))]


def _turned(grid: Grid) -> Grid:
    turned = [list(column) for column in zip(*grid, strict=True)]
    turned[0][0] = ""
    return turned


def _table(section: Section, names: list[str], width: int) -> list[str]:
    """Lay out a row for each run if that fits, or else whichever way round needs fewer blocks, then fewer lines."""
    if not section.fields:
        return []
    grid = _by_run(section, names)
    blocks = _blocks(grid, width, section.numeric)
    if len(blocks) > 1:
        ways = (blocks, _blocks(_turned(grid), width, section.numeric))
        blocks = min(ways, key=lambda way: (_overflows(way, width), len(way), sum(map(len, way))))
    return [line for block in blocks for line in ("", *block)][1:]


def _overflows(blocks: list[list[str]], width: int) -> bool:
    return any(_width(line) > width for block in blocks for line in block)


def _blocks(grid: Grid, width: int, numeric: bool) -> list[list[str]]:
    """Split the columns into blocks that fit the width, each beginning with the first column."""
    widths = [max(map(_width, column)) for column in zip(*grid, strict=True)]
    blocks = [[0]]
    for column in range(1, len(widths)):
        if len(blocks[-1]) > 1 and sum(widths[c] + len(_GAP) for c in blocks[-1]) + widths[column] > width:
            blocks.append([0])
        blocks[-1].append(column)
    rows = [grid[0], ["-" * size for size in widths], *grid[1:]]
    return [
        [_GAP.join(_pad(row[c], widths[c], right=numeric and c > 0) for c in columns).rstrip() for row in rows]
        for columns in blocks
    ]


def _listing(entries: list[tuple[str, str]], width: int) -> list[str]:
    size = max(_width(name) for name, _ in entries)
    if size > width // 3:
        return [line for name, words in entries for line in _wrap(f"{name} {words}", width, indent=4)]
    return [
        _pad("" if index else name, size) + _GAP + line
        for name, words in entries
        for index, line in enumerate(_wrap(words, width - size - len(_GAP)))
    ]


def _wrap(text: str, width: int, indent: int = 0) -> list[str]:
    """Wrap text, but never between "step" and its number, which scripts and eyes look for together."""
    tied = re.sub(r"\bstep (?=\d)", "step\0", text)
    lines = textwrap.wrap(tied, width, subsequent_indent=" " * indent, break_on_hyphens=False)
    return [line.replace("\0", " ") for line in lines]


def _pad(text: str, size: int, right: bool = False) -> str:
    padding = " " * (size - _width(text))
    return padding + text if right else text + padding


def _width(text: str) -> int:
    return sum(0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)


def as_json(comparison: Comparison) -> str:
    """Format it as JSON, with every number unrounded, in bytes and seconds."""
    document = {
        "agree": comparison.agrees,
        "conclusion": comparison.conclusion,
        "tolerance": comparison.tolerance,
        "runs": [_run(comparison, run) for run in comparison.runs],
        "groups": [_group(comparison, group) for group in comparison.groups if len(group.runs) > 1],
    }
    return json.dumps(_strict(document), indent=2, default=str)


def as_csv(comparison: Comparison) -> str:
    """Format it as CSV with a row for each run, and the numbers of `as_json`."""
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
    """Replace NaN and infinity by text: JSON has neither, and null already means "not measured"."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_strict(item) for item in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value
