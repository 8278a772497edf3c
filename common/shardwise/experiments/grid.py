"""Reads a sweep file, and plans its runs."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from hashlib import sha256
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

from shardwise.errors import ShardwiseError
from shardwise.experiments.launcher import (
    as_text,
    backend_file,
    dotted,
    existing_file,
    is_single,
    read_flags,
    read_mapping,
)

MOST_RUNS = 1000
_KEYS = ("recipe", "config", "set", "grid", "exclude", "include")
_LAUNCH_KEYS = ("backend", "processes")
_LONGEST_NAME = 120

Point = dict[str, Any]


@dataclass(frozen=True)
class PlannedRun:
    """One run of a sweep."""

    name: str
    recipe: Path
    backend: Path
    processes: int | None
    options: list[tuple[str, Any]]
    """The recipe's, with its config layers. Later ones win."""


def plan_runs(file: Path, flags: Sequence[str] = ()) -> list[PlannedRun]:
    """Return the runs of a sweep file. `flags` go to all of them."""
    sweep, given = read_mapping(file, "sweep file"), read_flags(flags)
    try:
        return _plan(sweep, given)
    except ShardwiseError as error:
        raise ShardwiseError(f"{file}: {error}") from error


def _plan(sweep: dict[str, Any], given: list[tuple[str, str]]) -> list[PlannedRun]:
    for key in sweep:
        _require_known(key, _KEYS, "a key of a sweep")
    if "recipe" not in sweep:
        raise ShardwiseError("It names no recipe. Add a line such as `recipe: recipes/tfno.py`.")
    recipe = existing_file(sweep["recipe"], "recipe")
    layers = [("config", str(existing_file(path, "config"))) for path in _listed(sweep.get("config"))]
    fixed, grid = _settings(sweep.get("set"), "set"), _settings(sweep.get("grid"), "grid")
    if both := sorted(fixed.keys() & grid.keys()):
        raise ShardwiseError(f"{both[0]} is in both set and grid.")
    points = _points(grid, sweep.get("exclude"), [_settings(item, "include") for item in _listed(sweep.get("include"))])
    for key, _ in given:
        if key != "config" and any(key in point for point in points):
            raise ShardwiseError(f"It varies {key}, so --{key} cannot go to every run.")
    fixed |= {key: int(value) if value.isdecimal() else value for key, value in given if key in _LAUNCH_KEYS}

    runs: dict[str, tuple[Point, Path, int | None]] = {}
    for point in points:
        settings = fixed | point
        processes = settings.get("processes")
        if processes is not None and (type(processes) is not int or processes < 1):
            raise ShardwiseError(f"processes must be a positive whole number, not {processes!r}.")
        backend = backend_file(settings.get("backend", "ddp" if processes else "single"))
        if is_single(backend):
            point, processes = {key: value for key, value in point.items() if key != "processes"}, 1
        runs.setdefault(as_text(sorted(point.items())), (point, backend, processes))

    names = run_names([point for point, _, _ in runs.values()], recipe.stem)
    planned = []
    for name, (point, backend, processes) in zip(names, runs.values(), strict=True):
        own_layer = [("config", point.pop("config"))] if "config" in point else []
        options = [*layers, *own_layer, *fixed.items(), *given, *point.items()]
        planned.append(PlannedRun(name, recipe, backend, processes, [o for o in options if o[0] not in _LAUNCH_KEYS]))
    return planned


def _points(grid: Point, exclude: Any, included: list[Point]) -> list[Point]:
    for key, values in grid.items():
        if not isinstance(values, list) or not values:
            raise ShardwiseError(f"{key} in the grid must be a list of values. A fixed one goes under set.")
    if (size := prod(map(len, grid.values())) + len(included)) > MOST_RUNS:
        raise ShardwiseError(f"The grid has {size:,} combinations, and a sweep takes {MOST_RUNS:,} at most.")
    points = [dict(zip(grid, values, strict=True)) for values in product(*grid.values())] if grid else []
    for rule in (_settings(item, "exclude") for item in _listed(exclude)):
        for key, value in rule.items():
            _require_known(key, grid, "a key of the grid")
            if value not in grid[key]:
                raise ShardwiseError(f"exclude has {key}: {as_text(value)}, which is not in the grid.")
        points = [point for point in points if any(point[key] != value for key, value in rule.items())]
    if not points and not included:
        raise ShardwiseError("It has no runs. Give a grid that exclude does not empty, or list runs under include.")
    return points + included


def _settings(values: Any, section: str) -> Point:
    if not isinstance(values, dict | None):
        raise ShardwiseError(f"{section} takes settings of the form `key: value`, not {as_text(values)}.")
    settings = dotted(values or {})
    for key, value in settings.items():
        meant = {"seeds": ["seed"], "num_processes": ["processes"]}.get(key)
        if key not in _LAUNCH_KEYS and (meant := meant or get_close_matches(key, _LAUNCH_KEYS, cutoff=0.85)):
            raise ShardwiseError(f"{section} has {key}, where {meant[0]} must be meant.")
        if key in ("output", "help", "print_config") or not re.fullmatch(r"\w[\w.]*", key):
            raise ShardwiseError(f"{section} has {key!r}, which is not an option that a sweep can set.")
        if "\0" in str(value):
            raise ShardwiseError(f"{key} in {section} has a NUL character.")
    return settings


def _require_known(key: object, known: Collection[str], what: str) -> None:
    if key not in known:
        similar = get_close_matches(str(key), known, n=1)
        hint = f"Is {similar[0]} meant?" if similar else f"There are: {', '.join(known) or 'none'}."
        raise ShardwiseError(f"{key} is not {what}. {hint}")


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def run_names(points: Sequence[Point], fallback: str) -> list[str]:
    """Name each run after its own values, so that the name survives a grid that grows. Only clashes change it."""
    plain = [_name(point, fallback, tagged=False) for point in points]
    uses = Counter(name.lower() for name in plain)  # some file systems ignore case
    return [_name(point, fallback, uses[name.lower()] > 1) for point, name in zip(points, plain, strict=True)]


def _name(point: Point, fallback: str, tagged: bool) -> str:
    rest = {key: value for key, value in point.items() if key != "seed" or type(value) is not int}
    text = "-".join(_name_part(key, value) for key, value in rest.items()) or fallback
    name = re.sub(r"[^A-Za-z0-9_.=-]+", "_", text).strip(".-")[:_LONGEST_NAME]
    if tagged or name != text or name == "report.html":
        name = f"{name or 'run'}-{sha256(ascii(sorted(rest.items())).encode()).hexdigest()[:6]}"
    return name if rest == point else f"{name}-seed{point['seed']}"


def _name_part(key: str, value: Any) -> str:
    if key == "processes":
        return f"{value}rank{'' if value == 1 else 's'}"
    if key in ("backend", "config"):
        return Path(str(value)).stem
    return f"{key}={'x'.join(map(as_text, value)) if isinstance(value, list) else as_text(value)}"
