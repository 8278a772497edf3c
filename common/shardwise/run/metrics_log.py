"""metrics.jsonl."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from shardwise.files import write_text

_BYTES_AT_ONCE = 2**16


def read_rows(path: Path) -> list[dict[str, Any]]:
    return list(iter_rows(path))


def iter_rows(path: Path) -> Iterator[dict[str, Any]]:
    """Every whole row. A kill can leave the last one torn."""
    if not path.exists():
        return
    with path.open("rb") as file:
        while lines := file.readlines(_BYTES_AT_ONCE):
            yield from (row for row in _parse(lines) if isinstance(row, dict))


def _parse(lines: list[bytes]) -> list[Any]:
    """One call for many lines is several times faster than a call for each."""
    with suppress(ValueError):
        return json.loads(b"[" + b",".join(lines) + b"]")
    rows = []
    for line in lines:
        with suppress(ValueError):
            rows.append(json.loads(line))
    return rows


def append_row(path: Path, row: dict[str, Any]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(row) + "\n")


def rewind(path: Path, step: int, epochs_done: int) -> None:
    """Drop the rows that the run is about to write again."""
    kept = (r for r in read_rows(path) if r["step"] <= step and ("loss" in r or r["epoch"] <= epochs_done))
    write_text(path, "".join(json.dumps(row) + "\n" for row in kept))
