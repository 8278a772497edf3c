"""Finds run folders and reads them, whichever release wrote them and however the runs ended."""

import json
import os
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shardwise.errors import ShardwiseError
from shardwise.run.folder import RunFolder
from shardwise.utils.files import expand_home
from shardwise.utils.fingerprint import fingerprint
from shardwise.utils.formatting import printable
from shardwise.utils.metrics_log import iter_rows

_DEEPEST = 3  # runs/SWEEP/VARIANT/SEED, without walking through all of a home folder


class Input(NamedTuple):
    """The fingerprint of a run's data or initial weights."""

    fingerprint: str
    method: str = ""
    """Fingerprints by different methods may differ for the same contents."""

    def differs_from(self, other: "Input") -> bool:
        return self.method == other.method and self.fingerprint != other.fingerprint


def read_inputs(folder: RunFolder, about: dict[str, Any]) -> dict[str, Input]:
    """Return `data`, or else all that the recipe gave as `identity`, and each option that named weights."""
    identity = {key: value for key, value in _mapping(about, "identity").items() if key != "steps_per_epoch"}
    inputs = {}
    if "data" in identity:
        inputs["data"] = Input(str(identity["data"]), _method(folder, about))
    elif identity:
        inputs["identity"] = Input(fingerprint([json.dumps(identity, sort_keys=True)]))
    weights = _mapping(about, "initial_weights")
    return inputs | {key: Input(str(found)) for key in weights if (found := _mapping(weights, key).get("contents"))}


def input_differences(ours: dict[str, Input], theirs: dict[str, Input]) -> list[str]:
    """Say what differs between two runs' inputs, and what cannot be compared."""
    words = []
    for key, one in ours.items():
        if key in theirs and one.fingerprint != theirs[key].fingerprint:
            what = {"data": "the data", "identity": "the identities"}.get(key, "the initial weights")
            words.append(f"{what} differ" if one.differs_from(theirs[key]) else f"{what} cannot be compared")
    return list(dict.fromkeys(words))


def _method(folder: RunFolder, about: dict[str, Any]) -> str:
    """Return "format 1" if that format fingerprinted these data another way: weather files, and streamed images."""
    if about.get("format") != 1 or not _mapping(_mapping(about, "config"), "data").get("path"):
        return ""
    streamed = "image_format" in about and (not folder.log.is_file() or b"streamed (" in folder.log.read_bytes())
    return "format 1" if streamed or "task" in about else ""


def _mapping(values: dict[str, Any], key: str) -> dict[str, Any]:
    return value if isinstance(value := values.get(key), dict) else {}


class Curve(NamedTuple):
    """One logged value by step."""

    steps: np.ndarray
    """Rising, with none repeated."""
    values: np.ndarray


@dataclass(frozen=True, eq=False)
class Record:
    """What one run folder holds."""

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
        """Whether it took all the steps that were asked of it."""
        return self.status in ("finished", "stopped")

    @property
    def steps(self) -> int | None:
        """The last step in the summary or the log. A live or killed run's summary dates from its start."""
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
    """Read a run folder. A damaged file is noted in `problems`, so that the other runs can still be compared."""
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
    """Read the wanted columns of a log, by step. Of a step that is there twice, the later row counts."""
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
    """Return the numeric entries of a mapping; nothing if it is no mapping."""
    items = mapping.items() if isinstance(mapping, dict) else ()
    return {key: value for key, value in items if isinstance(value, int | float)}


def find_runs(paths: Sequence[Path]) -> dict[str, Path]:
    """Return the run folders at or under the paths, by name, in the order given. One reached twice counts once."""
    found: dict[Path, Path] = {}
    for given in paths:
        path = expand_home(given, "The run")
        if not path.is_dir():
            raise ShardwiseError(f"{path} {'is a file, not a run folder' if path.exists() else 'does not exist'}.")
        runs = _runs_in(path, _DEEPEST)
        if not runs:
            raise ShardwiseError(f"{path} is not a run folder, and holds none.")
        for run in runs:
            found.setdefault(run.resolve(), run)
    folders = list(found.values())
    if not folders:
        raise ShardwiseError("There are no runs to compare.")
    if len(folders) == 1 and not any(folders[0].iterdir()):
        raise ShardwiseError(f"{folders[0]} is empty: it is not a run folder, and holds none.")
    return dict(zip(_names(folders), folders, strict=True))


def _runs_in(path: Path, depth: int) -> list[Path]:
    if RunFolder(path).has_records():
        return [path]
    entries = sorted((entry for entry in path.iterdir() if not entry.name.startswith(".")), key=_natural_order)
    if not entries or (len(entries) == 1 and entries[0].suffix == ".log"):  # refused before its start
        return [path]
    folders = [entry for entry in entries if depth and entry.is_dir() and os.access(entry, os.R_OK | os.X_OK)]
    runs = [run for folder in folders for run in _runs_in(folder, depth - 1)]
    # Further down, an empty folder is taken for a run only in the company of a real one.
    return runs if depth == _DEEPEST or any(RunFolder(run).has_records() for run in runs) else []


def _natural_order(path: Path) -> list[str | int]:
    """Return a sort key that puts seed-2 before seed-10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", path.name))]


def _names(folders: list[Path]) -> list[str]:
    """Name each folder, with as many of its parents as it takes to tell it from the others."""
    parts = [(folder.resolve() if folder.name in ("", "..") else folder.absolute()).parts for folder in folders]
    names = [path[-1] for path in parts]
    for length in range(2, max(map(len, parts)) + 1):
        uses = Counter(names)
        names = [str(Path(*p[-length:])) if uses[name] > 1 else name for name, p in zip(names, parts, strict=True)]
    return names
