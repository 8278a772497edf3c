"""Scores a classifier by loss, top-1 and top-5, and draws its mistakes. Class names are never read as formulas."""

from collections import Counter
from collections.abc import Callable, Sequence
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from shardwise.distributed.collectives import from_each_rank, rank
from shardwise.utils.files import replacing

_MISTAKES_SHOWN = 24

_MOST_CLASSES, _COLUMNS, _LONGEST_NAME = 20, 8, 14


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


class Mistake(NamedTuple):
    image: Tensor
    label: str
    guess: str


def plot_confusion(path: Path, pairs: Sequence[tuple[int, int]], classes: Sequence[str]) -> None:
    """Draw the confusion matrix of `pairs`: each sample's class and predicted class."""
    from matplotlib.colors import PowerNorm

    shown, title = list(range(len(classes))), "Test images"
    if len(classes) > _MOST_CLASSES:
        errors = Counter(number for pair in pairs if pair[0] != pair[1] for number in pair)
        shown = sorted(sorted(shown, key=lambda number: -errors[number])[:_MOST_CLASSES])
        title += f": the {_MOST_CLASSES} most confused of {len(classes):,} classes"
    counts = Counter(pairs)
    matrix = np.array([[counts[label, guess] for guess in shown] for label in shown])
    figure = _figure(2.5 + 0.42 * len(shown), 2.2 + 0.42 * len(shown))
    axes = figure.subplots()
    axes.imshow(matrix, cmap="Blues", norm=PowerNorm(0.5))
    for (row, column), count in np.ndenumerate(matrix):
        if count:
            colour = "white" if count > matrix.max() / 3 else "black"
            axes.text(column, row, str(count), ha="center", va="center", size=8, color=colour)
    names = [_short(classes[number]) for number in shown]
    axes.set_xticks(range(len(shown)), names, rotation=90 * (max(map(len, names)) > 3), parse_math=False)
    axes.set_yticks(range(len(shown)), names, parse_math=False)
    axes.set(title=title, xlabel="predicted", ylabel="true")
    _save(figure, path)


def plot_mistakes(path: Path, mistakes: Sequence[Mistake], title: str) -> None:
    """Draw misclassified images with their true and predicted classes."""
    rows = max(1, ceil(len(mistakes) / _COLUMNS))
    figure = _figure(1.45 * _COLUMNS, 0.4 + 1.75 * rows)
    figure.suptitle(f"{title}; those with the highest loss:" if mistakes else title)
    for place, mistake in enumerate(mistakes, start=1):
        axes = figure.add_subplot(rows, _COLUMNS, place)
        axes.imshow(mistake.image.permute(1, 2, 0).numpy(), cmap="gray", vmin=0, vmax=255)
        axes.set_title(f"true {_short(mistake.label)}\nsaid {_short(mistake.guess)}", size=9, parse_math=False)
        axes.set_axis_off()
    _save(figure, path)


def _short(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 1] + "…"


def _figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def _save(figure: Any, path: Path) -> None:
    with replacing(path) as draft:
        figure.savefig(draft, format="png", dpi=100)
