"""What each rank of `shardwise check` writes down about its steps, and how the ranks' notes are put together."""

import math
import pickle
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from shardwise.errors import ShardwiseError

Values = dict[str, np.ndarray]
"""Some elements of each parameter, the same ones in every run. Those that a rank does not hold are NaN."""


@dataclass
class Clues:
    """What a rank saw of the way in which a loss was computed."""

    rows: int = 0
    """The samples on this rank."""
    squares: Counter[int] = field(default_factory=Counter)
    """How many square matrices of each size the autograd graph has."""
    divides_by_count: bool = False
    draws: set[str] = field(default_factory=set)
    """The libraries whose global generator was used."""
    local_batchnorm: bool = False


@dataclass
class Step:
    """One step of one optimizer."""

    number: int
    loss: float
    weights: Values
    initial: Values = field(default_factory=dict)
    """The weights before it, if it is the optimizer's first."""
    gradients: Values = field(default_factory=dict)
    """Only on one process."""
    options: dict[str, set[float]] = field(default_factory=dict)
    """The values that the optimizer's groups have for lr and their other numeric options."""
    batches: Counter[Any] = field(default_factory=Counter)
    """Sums over the samples, which add up over the ranks: "samples", "order", and one for each tensor of a batch."""
    clues: Clues = field(default_factory=Clues)
    device: str = "cpu"
    precision: str = "float32"


@dataclass
class Recording:
    """The steps of one launch."""

    steps: list[Step]
    ranks: int = 1
    unseeded: list[str] = field(default_factory=list)
    error: str = ""
    is_complete: bool = False
    """Whether every rank took all the steps that were asked for."""

    def require_finite_losses(self) -> None:
        """Refuse a run that diverged: it would equal any other that does."""
        for step in self.steps:
            if not math.isfinite(step.loss):
                raise ShardwiseError(f"The loss is {step.loss} at step {step.number}, so there is nothing to compare.")


def write_note(folder: Path, rank: int, kind: str, value: Any = None) -> None:
    """Append to a rank's notes: a "step", an "unseeded" library, an "error" with its time, or "complete"."""
    with (folder / f"rank{rank}.notes").open("ab") as file:
        file.write(pickle.dumps((kind, value)))


def read_recording(folder: Path, ranks: int) -> Recording:
    """Read the notes that the ranks of one launch left in its private folder."""
    notes = [_read_notes(folder / f"rank{rank}.notes") for rank in range(ranks)]
    errors = sorted(error for own in notes for error in own.get("error", []))
    return Recording(
        [_merge(parts) for parts in zip(*(own.get("step", []) for own in notes), strict=False)],
        ranks,
        notes[0].get("unseeded", []),
        errors[0][1] if errors else "",  # the later ones have lost their peer
        all("complete" in own for own in notes),
    )


def _read_notes(path: Path) -> dict[str, list[Any]]:
    notes: dict[str, list[Any]] = {}
    with suppress(FileNotFoundError, EOFError, pickle.UnpicklingError), path.open("rb") as file:  # it may be cut short
        while True:
            kind, value = pickle.load(file)
            notes.setdefault(kind, []).append(value)
    return notes


def _merge(parts: tuple[Step, ...]) -> Step:
    return replace(
        parts[0],
        loss=sum(part.loss for part in parts),
        weights=_fill([part.weights for part in parts]),
        initial=_fill([part.initial for part in parts]),
        batches=sum((part.batches for part in parts), Counter()),
    )


def _fill(parts: list[Values]) -> Values:
    whole: Values = {}
    for part in parts:
        for name, values in part.items():
            known = whole.get(name, values)
            whole[name] = np.where(np.isnan(known), values, known) if known.shape == values.shape else known
    return whole
