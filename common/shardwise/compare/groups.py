"""Runs that differ only in seed."""

import math
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from shardwise.compare.record import Record
from shardwise.compare.wording import setting


class Spread(NamedTuple):
    mean: float
    std: float | None
    """The sample standard deviation; None for a single value."""
    n: int


@dataclass(frozen=True, eq=False)
class Group:
    """One run, or several with different seeds."""

    name: str
    runs: list[Record]

    @property
    def status(self) -> str:
        statuses = Counter(run.status for run in self.runs)
        return ", ".join(status if len(self.runs) == 1 else f"{n} {status}" for status, n in statuses.items())

    @property
    def counted(self) -> list[Record]:
        """A seed that ended early would drag the mean of those that did not."""
        return [run for run in self.runs if run.is_complete] or self.runs

    def spread(self, measure: Callable[[Record], float | None]) -> Spread | None:
        values = [value for run in self.counted if (value := measure(run)) is not None]
        if not values:
            return None
        if len(set(values)) == 1:
            return Spread(values[0], 0.0 if len(values) > 1 else None, len(values))
        mean = sum(values) / len(values)  # not statistics.stdev, which raises on NaN
        return Spread(mean, math.hypot(*(v - mean for v in values)) / math.sqrt(len(values) - 1), len(values))


def group_by_seed(settings: dict[Record, dict[str, Any]]) -> list[Group]:
    """A repeat of a seed is no new sample, so it starts another group."""
    others = {run: _all_but_seed(run, values) for run, values in settings.items()}
    groups: list[list[Record]] = []
    for run in settings:
        for group in groups:
            seeds = [member.seed for member in group]
            if others[group[0]] == others[run] and run.seed not in seeds and None not in (run.seed, *seeds):
                group.append(run)
                break
        else:
            groups.append([run])
    names = [_name(runs) for runs in groups]
    return [
        Group(name if names.count(name) == 1 or len(runs) == 1 else _name_by_first(runs), runs)
        for name, runs in zip(names, groups, strict=True)
    ]


def _all_but_seed(run: Record, settings: dict[str, Any]) -> str:
    """Data and weights count by their contents, wherever they lay."""
    moot = {"seed", *("data.path" if key == "data" else key for key in run.inputs)}
    contents = {key: found.fingerprint for key, found in run.inputs.items()}
    return setting([contents, {key: value for key, value in settings.items() if key not in moot}])


def _name(runs: list[Record]) -> str:
    if len(runs) == 1:
        return runs[0].name
    stems = {
        re.sub(rf"[-_,./ ]*(seed[-_=]?|(?<![a-z])s|(?<![a-z\d])){re.escape(str(run.seed))}$", "", run.name)
        for run in runs
    }
    return f"{stems.pop()} ({len(runs)} seeds)".lstrip() if len(stems) == 1 else _name_by_first(runs)


def _name_by_first(runs: list[Record]) -> str:
    return f"{runs[0].name} +{len(runs) - 1} ({len(runs)} seeds)"
