"""times.jsonl: how long the run had taken by a step, over all its launches.

Apart from metrics.jsonl, whose rows are the same for a run that was resumed as for one that was not.
"""

import time
from pathlib import Path

from shardwise.run.metrics_log import RowWriter, read_rows

_SECONDS_BETWEEN_ROWS = 1.0


class Timeline:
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
