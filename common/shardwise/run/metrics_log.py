"""metrics.jsonl."""

import json
from pathlib import Path
from typing import Any

from shardwise.files import write_text


def read_rows(path: Path) -> list[dict[str, Any]]:
    """Every whole row. A kill can leave the last one torn."""
    rows = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        try:
            rows.append(json.loads(line))
        except ValueError:
            continue
    return rows


def append_row(path: Path, row: dict[str, Any]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(row) + "\n")


def rewind(path: Path, step: int, epochs_done: int) -> None:
    """Drop the rows that the run is about to write again."""
    kept = (r for r in read_rows(path) if r["step"] <= step and ("loss" in r or r["epoch"] <= epochs_done))
    write_text(path, "".join(json.dumps(row) + "\n" for row in kept))
