"""Loss, top-1 and top-5."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from shardwise.classification.plots import Mistake, plot_confusion, plot_mistakes
from shardwise.distributed.collectives import from_each_rank, rank

_MISTAKES_SHOWN = 24


class Scorer:
    """Measures batches of (images, labels, sample numbers) for `Run.evaluate`, and remembers each sample's outcome."""

    def __init__(self, classify: Callable[[Tensor], Tensor]) -> None:
        self._classify = classify
        self._outcomes: list[tuple[Tensor, ...]] = []

    def __call__(self, batch: Sequence[Tensor]) -> dict[str, Tensor]:
        images, labels, numbers = batch
        logits = self._classify(images).float()
        losses = F.cross_entropy(logits, labels, reduction="none")
        likeliest = logits.topk(min(5, logits.shape[1])).indices
        self._outcomes.append((numbers, labels, likeliest[:, 0], losses))
        hits = (likeliest == labels[:, None]).double()
        return {"loss": losses.mean(), "top1": hits[:, 0].mean(), "top5": hits.sum(1).mean()}

    def plot(self, folder: Path, samples: Any, classes: Sequence[str]) -> None:
        """Write confusion.png and mistakes.png. Every rank must call this."""
        parts = from_each_rank([torch.cat(column).tolist() for column in zip(*self._outcomes, strict=True)])
        if rank():
            return
        # By sample number, which drops the dummy batches of ranks that had nothing to score.
        outcomes = {number: rest for part in parts for number, *rest in zip(*part, strict=True)}
        plot_confusion(folder / "confusion.png", [(label, guess) for label, guess, _ in outcomes.values()], classes)
        wrong = [(loss, number, label, guess) for number, (label, guess, loss) in outcomes.items() if label != guess]
        worst = [
            Mistake(samples[number][0], classes[label], classes[guess])
            for _, number, label, guess in sorted(wrong, reverse=True)[:_MISTAKES_SHOWN]
        ]
        plot_mistakes(folder / "mistakes.png", worst, f"{len(wrong):,} of {len(outcomes):,} test images are wrong")
