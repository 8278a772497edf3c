"""Judges whether loss curves agree."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from shardwise.compare.record import Curve, Record, input_differences
from shardwise.utils.formatting import count


@dataclass(frozen=True)
class Verdict:
    """How one run's loss curve compares with its reference's."""

    outcome: Literal["reference", "agrees", "parts", "unconfirmed"]
    words: str
    """What follows the run's name in a sentence."""
    reference: Record | None = None
    step: int | None = None
    """The first step at which the curves part."""
    differences: Curve | None = None
    """Relative, on the steps that both runs logged."""
    partial: bool = False
    """One of the runs logged steps that the other did not."""
    inputs: tuple[str, ...] = ()
    """How the two runs' data and initial weights differ, in words."""

    @property
    def passes(self) -> bool:
        return self.outcome in ("reference", "agrees")

    @property
    def largest_difference(self) -> float | None:
        return None if self.differences is None else float(self.differences.values.max())


def judge(runs: Sequence[Record], tolerance: float) -> dict[Record, Verdict]:
    """Compare each run with the first of its seed or, if it is alone with its seed, with the first of all."""
    logged = [run for run in runs if "loss" in run.curves]
    verdicts = {}
    for run in runs:
        if run not in logged:
            verdicts[run] = Verdict("unconfirmed", f"has logged no loss (status: {run.status})")
            continue
        peers = [other for other in logged if other.seed == run.seed]
        reference = peers[0] if len(peers) > 1 else logged[0]
        if reference is not run:
            verdict, inputs = _against(run, reference, tolerance), input_differences(run.inputs, reference.inputs)
            verdicts[run] = replace(verdict, words="; ".join([verdict.words, *inputs]), inputs=tuple(inputs))
        elif len(logged) == 1:
            verdicts[run] = Verdict("unconfirmed", "has no other loss curve to be compared with")
        else:
            seeded = len(peers) > 1 and len(peers) < len(logged)
            verdicts[run] = _doubt(Verdict("reference", "is the reference" + seeded * f" for seed {run.seed}"), run)
    return verdicts


def _against(run: Record, reference: Record, tolerance: float) -> Verdict:
    ours, theirs = run.curves["loss"], reference.curves["loss"]
    steps, our_rows, their_rows = np.intersect1d(ours.steps, theirs.steps, assume_unique=True, return_indices=True)
    if not len(steps):
        return Verdict("unconfirmed", f"shares no logged step with {reference.label}", reference)
    a, b = ours.values[our_rows], theirs.values[their_rows]
    with np.errstate(all="ignore"):
        relative = np.abs(a - b) / np.maximum(np.maximum(np.abs(a), np.abs(b)), np.finfo(float).tiny)
    differences = Curve(steps, relative)
    shared = count(len(steps), "step")
    if partial := len(steps) < max(len(ours.steps), len(theirs.steps)):
        shared = (
            f"the {shared} that they share (of {len(ours.steps):,} and {len(theirs.steps):,}; the last is {steps[-1]})"
        )
    apart = np.flatnonzero(~(relative <= tolerance))  # a NaN is apart from everything
    if len(apart):
        at = apart[0]
        words = f"parts from {reference.label} at step {steps[at]}: loss {a[at]:.7g} against {b[at]:.7g}"
        if np.isfinite(relative[at]):
            words += f", {relative[at]:.1e} apart"
        if run.seed != reference.seed:
            words += "; the seeds differ"
        if partial:
            words += f"; compared on {shared}"
        return Verdict("parts", words, reference, int(steps[at]), differences, partial)
    closeness = f"within {relative.max():.1e}" if relative.any() else "exactly"
    words = f"agrees with {reference.label} {closeness} on {shared}"
    if {run.status, reference.status} == {"finished", "stopped"}:
        words += f"; {(run if run.status == 'stopped' else reference).label} was stopped early"
    return _doubt(Verdict("agrees", words, reference, None, differences, partial), run, reference)


def _doubt(verdict: Verdict, *runs: Record) -> Verdict:
    """Mark a verdict unconfirmed if a run broke off, or its loss is not finite on a step that was not compared."""
    for run in runs:
        steps, losses = run.curves["loss"]
        whose = "its" if run is runs[0] else "the reference's"
        if len(broken := steps[~np.isfinite(losses)]):
            reason = f"{whose} loss is not finite at step {broken[0]}"
        elif not run.is_complete:
            reason = f"{whose} status is {run.status}, at step {run.steps}"
        else:
            continue
        return replace(verdict, outcome="unconfirmed", words=f"{verdict.words}, but {reason}")
    return verdict
