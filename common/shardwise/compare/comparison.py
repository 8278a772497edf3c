"""All that is found out about a set of runs, before it is given a form."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardwise.compare import DEFAULT_TOLERANCE
from shardwise.compare.finding import find_runs
from shardwise.compare.groups import Group, group_by_seed
from shardwise.compare.record import Record, read_record
from shardwise.compare.settings import differing_settings
from shardwise.compare.verdicts import Verdict, judge


@dataclass(frozen=True)
class Comparison:
    runs: list[Record]
    settings: dict[Record, dict[str, Any]]
    """Only those that differ."""
    groups: list[Group]
    verdicts: dict[Record, Verdict]
    tolerance: float

    @property
    def setting_keys(self) -> list[str]:
        return list(dict.fromkeys(key for values in self.settings.values() for key in values))

    @property
    def metric_keys(self) -> list[str]:
        return list(dict.fromkeys(key for run in self.runs for key in run.metrics))

    @property
    def phases(self) -> list[str]:
        """In the order of a step, with what is left over at the end."""
        found = dict.fromkeys(phase for run in self.runs for phase in run.seconds)
        order = {"data": -4, "forward_backward": -3, "communication": -2, "optimizer": -1, "loading": 1, "other": 2}
        return sorted(found, key=lambda phase: order.get(phase, 0))

    @property
    def agrees(self) -> bool:
        return all(verdict.passes for verdict in self.verdicts.values())

    @property
    def conclusion(self) -> str:
        """One sentence, which names the earliest parting if there is one."""
        failures = [(run, verdict) for run, verdict in self.verdicts.items() if not verdict.passes]
        if not failures:
            where = " on the steps that they share" if any(v.partial for v in self.verdicts.values()) else ""
            inputs = dict.fromkeys(words for verdict in self.verdicts.values() for words in verdict.inputs)
            return "; ".join([f"The loss curves agree within {self.tolerance:g}{where}", *inputs]) + "."
        run, verdict = min(failures, key=lambda failure: (failure[1].step is None, failure[1].step))
        if verdict.reference and verdict.step is not None:
            parting = f"The loss curves part at step {verdict.step}: {run.label} from {verdict.reference.label}"
            return "; ".join([parting, *verdict.inputs]) + "."
        return f"Agreement cannot be confirmed: {run.label} {verdict.words}."


def compare(paths: Sequence[Path], tolerance: float = DEFAULT_TOLERANCE) -> Comparison:
    runs = [read_record(name, path) for name, path in find_runs(paths).items()]
    settings = differing_settings(runs)
    return Comparison(runs, settings, group_by_seed(settings), judge(runs, tolerance), tolerance)
