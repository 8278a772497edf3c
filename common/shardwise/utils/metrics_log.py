"""Reads and writes a run's logs of JSON rows: metrics.jsonl and times.jsonl."""

import json
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from shardwise.utils.files import write_text

_BYTES_AT_ONCE = 2**16
_SECONDS_BETWEEN_ROWS = 1.0


def read_rows(path: Path) -> list[dict[str, Any]]:
    return list(iter_rows(path))


def iter_rows(path: Path) -> Iterator[dict[str, Any]]:
    """Yield every whole row. A kill can leave the last one torn."""
    if not path.exists():
        return
    with path.open("rb") as file:
        while lines := file.readlines(_BYTES_AT_ONCE):
            yield from (row for row in _parse(lines) if isinstance(row, dict))


def _parse(lines: list[bytes]) -> list[Any]:
    """Parse the lines in one call if all are valid, which is several times faster, and else skip the bad ones."""
    with suppress(ValueError, RecursionError):
        return json.loads(b"[" + b",".join(lines) + b"]")
    rows = []
    for line in lines:
        with suppress(ValueError, RecursionError):
            rows.append(json.loads(line))
    return rows


class RowWriter:
    """Rewrites a file with the `kept` rows, and then appends rows, flushing each."""

    def __init__(self, path: Path, kept: Iterable[dict[str, Any]]) -> None:
        write_text(path, "".join(json.dumps(row) + "\n" for row in kept))
        self._file = path.open("a", encoding="utf-8", buffering=1)

    def append(self, row: dict[str, Any]) -> None:
        self._file.write(json.dumps(row) + "\n")


def rows_up_to(path: Path, step: int, epochs_done: int) -> Iterator[dict[str, Any]]:
    """Yield the rows up to a checkpoint, without those that a run resumed from it will write again."""
    return (row for row in iter_rows(path) if row["step"] <= step and ("loss" in row or row["epoch"] <= epochs_done))


class Timeline:
    """Writes times.jsonl: the seconds that the run had taken at a step, summed over its launches."""

    def __init__(self, path: Path, resumed_step: int) -> None:
        kept = [row for row in read_rows(path) if resumed_step and row["step"] <= resumed_step]
        kept = kept or [{"step": resumed_step, "seconds": 0.0}]
        self._rows, self._noted_at = RowWriter(path, kept), time.monotonic()
        self._origin = self._noted_at - kept[-1]["seconds"]

    def note(self, step: int) -> None:
        self._noted_at = time.monotonic()
        self._rows.append({"step": step, "seconds": round(self._noted_at - self._origin, 3)})

    def note_if_due(self, step: int) -> None:
        if time.monotonic() - self._noted_at >= _SECONDS_BETWEEN_ROWS:
            self.note(step)
