"""A run's position and best epoch, as checkpoints store them."""

from dataclasses import dataclass
from typing import Any

from shardwise.checkpoints.store import Checkpoint, checkpoint_name


@dataclass
class Best:
    """The epoch with the best validation score."""

    step: int
    epoch: int
    score: float | None
    """Lower is better. None for a run that does not validate, whose best epoch is its latest."""
    metrics: dict[str, float]

    @property
    def checkpoint(self) -> str:
        return checkpoint_name(self.step, self.epoch)


@dataclass
class Progress:
    """How far a run has trained."""

    step: int = 0
    epochs_done: int = 0
    batches_done: int = 0
    """Global batches of the epoch under way. With the seed, this is the whole position in the data."""
    best: Best | None = None
    ended: bool = False
    """Whether the recipe has ended training before its last epoch."""

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Progress":
        best = Best(**stored["best"]) if stored["best"] else None
        return cls(stored["step"], stored["epochs_done"], stored["batches_done"], best, stored.get("ended", False))

    @property
    def checkpoint(self) -> str:
        return checkpoint_name(self.step, self.epochs_done)


def best_of(checkpoint: Checkpoint | None) -> Best | None:
    """Return the best epoch that a checkpoint records."""
    return Progress.from_dict(checkpoint.manifest["progress"]).best if checkpoint else None
