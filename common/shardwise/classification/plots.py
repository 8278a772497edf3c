"""confusion.png and mistakes.png. Class names are the user's, so they are never read as formulas."""

from collections import Counter
from collections.abc import Sequence
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from shardwise.utils.files import replacing

_MOST_CLASSES, _COLUMNS, _LONGEST_NAME = 20, 8, 14


class Mistake(NamedTuple):
    image: Tensor
    label: str
    guess: str


def plot_confusion(path: Path, pairs: Sequence[tuple[int, int]], classes: Sequence[str]) -> None:
    """`pairs` are each sample's class and predicted class."""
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
