"""The comparison for a terminal, and as Markdown."""

import re
import shutil
import textwrap
import unicodedata

from shardwise.compare.comparison import Comparison
from shardwise.compare.sections import Section, sections
from shardwise.compare.wording import printable

_GAP = "  "
_MOST_MARKDOWN_COLUMNS = 10

Grid = list[list[str]]
"""Rows of cells. The first row and the first column are headings."""


def as_text(comparison: Comparison, whole: bool = False, width: int | None = None) -> str:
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
    """An underscore within a word means nothing to Markdown, and most keys have one."""
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def _by_run(section: Section, names: list[str]) -> Grid:
    return [["run", *section.fields], *map(list, zip(names, *section.fields.values(), strict=True))]


def _turned(grid: Grid) -> Grid:
    turned = [list(column) for column in zip(*grid, strict=True)]
    turned[0][0] = ""
    return turned


def _table(section: Section, names: list[str], width: int) -> list[str]:
    """A row for each run if that fits. Otherwise, whichever way round needs fewer blocks, and then fewer lines."""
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
    """Columns that do not fit go on in another block, under which the first column is repeated."""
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
    """Never between "step" and its number, which scripts and eyes look for together."""
    tied = re.sub(r"\bstep (?=\d)", "step\0", text)
    lines = textwrap.wrap(tied, width, subsequent_indent=" " * indent, break_on_hyphens=False)
    return [line.replace("\0", " ") for line in lines]


def _pad(text: str, size: int, right: bool = False) -> str:
    padding = " " * (size - _width(text))
    return padding + text if right else text + padding


def _width(text: str) -> int:
    return sum(0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)
