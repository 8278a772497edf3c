"""CSV that a spreadsheet opens as data: a user's text, such as a file named =1+1, never becomes a formula."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TextIO

from shardwise.utils.files import replacing

Row = Mapping[str, object] | Sequence[object]
"""Mappings get a header of the first one's keys. Sequences are written as they are."""

_FORMULA_STARTS = ("=", "+", "-", "@")


def write_csv(path: Path, rows: Iterable[Row]) -> None:
    """Atomically, and a row at a time."""
    with replacing(path) as draft, draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        _write(file, rows)


def csv_text(rows: Iterable[Row]) -> str:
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
    """A leading apostrophe marks text. Numbers, negative ones too, are left alone."""
    if cell is None or isinstance(cell, int | float):
        return cell
    text = str(cell)
    return f"'{text}" if text.startswith(("\t", "\r")) or text.lstrip().startswith(_FORMULA_STARTS) else text
