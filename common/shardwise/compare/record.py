"""What one run folder says, whichever release wrote it and however the run ended."""

from array import array
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shardwise.compare.inputs import Input, read_inputs
from shardwise.compare.wording import printable
from shardwise.errors import ShardwiseError
from shardwise.run.folder import RunFolder
from shardwise.run.metrics_log import iter_rows


class Curve(NamedTuple):
    steps: np.ndarray
    """Rising, with none repeated."""
    values: np.ndarray


@dataclass(frozen=True, eq=False)
class Record:
    name: str
    folder: RunFolder
    status: str
    """As in summary.json, or else `killed`, `not started` or `damaged`."""
    recipe: str | None
    config: dict[str, Any]
    launch: dict[str, Any]
    summary: dict[str, Any]
    curves: dict[str, Curve]
    """`loss`, and each `val/...`."""
    problems: list[str]
    inputs: dict[str, Input]

    @property
    def label(self) -> str:
        return printable(self.name)

    @property
    def seed(self) -> Any:
        return self.config.get("seed")

    @property
    def is_complete(self) -> bool:
        """It took all the steps that were asked of it."""
        return self.status in ("finished", "stopped")

    @property
    def steps(self) -> int | None:
        """The summary of a live or killed run dates from its start, so the log may know better."""
        known = [int(curve.steps[-1]) for curve in self.curves.values()]
        return max([*known, *numbers({"steps": self.summary.get("steps")}).values()], default=None)

    @property
    def metrics(self) -> dict[str, float]:
        return numbers(self.summary.get("metrics"))

    @property
    def seconds(self) -> dict[str, float]:
        return {} if self.summary.get("status") == "running" else numbers(self.summary.get("seconds"))

    @property
    def rank_memory(self) -> list[float]:
        ranks = self.summary.get("ranks")
        measured = [numbers(rank) for rank in ranks] if isinstance(ranks, list) else []
        return [rank["peak_memory_bytes"] for rank in measured if "peak_memory_bytes" in rank]

    def last_loss(self) -> float | None:
        return float(self.curves["loss"].values[-1]) if "loss" in self.curves else None

    def metric(self, key: str) -> float | None:
        return self.metrics.get(key)

    def cost(self, key: str) -> float | None:
        return numbers(self.summary).get(key)


def read_record(name: str, path: Path) -> Record:
    """A damaged file is reported with its run, and does not keep the others from being compared."""
    folder, problems = RunFolder(path), []

    def read(reader: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        try:
            return reader()
        except (ShardwiseError, OSError) as error:
            if "needs a newer Shardwise" in str(error):  # no damage, and its other files would be misread
                raise
            problems.append(printable(str(error)))
            return {}

    in_use = folder.is_in_use()  # before the summary, or a run that ends between the two would look killed
    about, summary = read(folder.read_about), read(folder.read_summary)
    config, launch = read(folder.read_config), read(folder.read_launch)
    curves = read(lambda: read_curves(folder.metrics, lambda key: key == "loss" or key.startswith("val/")))
    inputs = read(lambda: read_inputs(folder, about))

    status = printable(str(summary.get("status") or ("running" if curves else "not started")))
    if problems:
        status = "damaged"
    elif status == "running" and in_use is False:
        status = "killed"
    elif status == "not started" and in_use:
        status = "running"
    return Record(name, folder, status, about.get("recipe"), config, launch, summary, curves, problems, inputs)


def read_curves(path: Path, wanted: Callable[[str], bool]) -> dict[str, Curve]:
    """Columns of a log of rows, by step. Of a step that is there twice, the later row counts."""
    columns: dict[str, array[float]] = defaultdict(lambda: array("d"))
    keys_of: dict[tuple[str, ...], list[str]] = {}
    for row in iter_rows(path):
        if not isinstance(step := row.get("step"), int):
            continue
        if (keys := keys_of.get(shape := tuple(row))) is None:
            keys = keys_of[shape] = list(filter(wanted, shape))
        for key in keys:
            value = row[key]
            columns[key].extend((step, value if isinstance(value, (float, int)) else np.nan))
    curves = {}
    for key, column in columns.items():
        newest_first = np.frombuffer(column).reshape(-1, 2)[::-1]
        steps, rows = np.unique(newest_first[:, 0].astype(np.int64), return_index=True)
        curves[key] = Curve(steps, newest_first[rows, 1])
    return curves


def numbers(mapping: Any) -> dict[str, Any]:
    items = mapping.items() if isinstance(mapping, dict) else ()
    return {key: value for key, value in items if isinstance(value, int | float)}
