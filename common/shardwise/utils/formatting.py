"""Formats values for terminals and CSV. A user's text never steers a terminal, or becomes a spreadsheet's formula."""

import csv
import io
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

from shardwise.utils.files import replacing

Row = Mapping[str, object] | Sequence[object]
"""Mappings get a header of the first one's keys. Sequences are written as they are."""

_FORMULA_STARTS = ("=", "+", "-", "@")


def write_csv(path: Path, rows: Iterable[Row]) -> None:
    """Write CSV atomically, a row at a time."""
    with replacing(path) as draft, draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        _write(file, rows)


def csv_text(rows: Iterable[Row]) -> str:
    """Return the rows as CSV."""
    text = io.StringIO()
    _write(text, rows)
    return text.getvalue()


def _write(file: TextIO, rows: Iterable[Row]) -> None:
    writer = csv.writer(file)
    header: list[str] = []
    for row in rows:
        if isinstance(row, Mapping):
            if not header:
                header = list(row)
                writer.writerow(map(_inert, header))
            row = [row.get(key) for key in header]
        writer.writerow(map(_inert, row))


def _inert(cell: object) -> object:
    """Put an apostrophe before text that would be a formula. Numbers, negative ones too, are left alone."""
    if cell is None or isinstance(cell, int | float):
        return cell
    text = str(cell)
    return f"'{text}" if text.startswith(("\t", "\r")) or text.lstrip().startswith(_FORMULA_STARTS) else text


def printable(text: str) -> str:
    """Spell out what would steer a terminal, and the bytes of a file name that are not UTF-8."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def setting(value: Any) -> str:
    """Format a value as a config file would have it."""
    return printable(value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False))


def number(value: float) -> str:
    """Format a number with four significant digits or, from 1,000 on, whole."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def count(amount: int, noun: str) -> str:
    """Format an amount with its noun, as in "1 step" and "2 steps"."""
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"
