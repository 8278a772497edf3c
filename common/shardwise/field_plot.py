"""A picture of predicted fields beside the true ones."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

if TYPE_CHECKING:
    from matplotlib.axes import Axes

COLUMNS = ("input", "truth", "prediction", "error (prediction - truth)")
PANEL_WIDTH, PANEL_HEIGHT, HEADER, FOOTER = 2.9, 2.1, 0.75, 0.3  # inches


def plot_fields(path: Path | str, inputs: Tensor, truth: Tensor, prediction: Tensor, title: str) -> None:
    """Write a PNG with a row per sample, from tensors shaped (samples, channels, *grid).

    It shows the first channel: as lines in 1-D, and in 3-D the middle slice across the last axis.
    """
    from matplotlib.figure import Figure

    shown = [
        *(["first channel"] if max(inputs.shape[1], truth.shape[1]) > 1 else []),
        *(["middle slice"] if truth.ndim == 5 else []),
    ]
    height = PANEL_HEIGHT * len(truth) + HEADER + FOOTER
    figure = Figure(figsize=(PANEL_WIDTH * len(COLUMNS), height))
    figure.suptitle(f"{title} ({', '.join(shown)})" if shown else title, y=1 - 0.12 / height, parse_math=False)
    # Fixed margins, since a layout engine would draw everything twice.
    margins = {"left": 0.06, "right": 0.93, "top": 1 - HEADER / height, "bottom": FOOTER / height, "wspace": 0.35}
    rows = figure.subplots(len(truth), len(COLUMNS), squeeze=False, gridspec_kw=margins)
    for sample, row in enumerate(rows):
        given, true, predicted = (_visible_part(fields[sample]) for fields in (inputs, truth, prediction))
        error = predicted - true
        shared_range = _finite_range(true, predicted)
        _draw(row[0], given, _finite_range(given), "cividis")
        _draw(row[1], true, shared_range, "viridis")
        _draw(row[2], predicted, shared_range, "viridis")
        _draw(row[3], error, _finite_range(error, -error), "RdBu_r")
        row[0].set_ylabel(f"sample {sample}")
    for axes, name in zip(rows[0], COLUMNS, strict=True):
        axes.set_title(name, fontsize=11, y=1.04)
    figure.savefig(path, format="png", dpi=90)


def _visible_part(sample: Tensor) -> np.ndarray:
    field = sample[0].detach().double().numpy()
    return field[..., field.shape[-1] // 2] if field.ndim == 3 else field


def _finite_range(*fields: np.ndarray) -> tuple[float, float]:
    values = np.concatenate([field[np.isfinite(field)] for field in fields])
    low, high = (float(values.min()), float(values.max())) if values.size else (0.0, 0.0)
    margin = 0 if low < high else abs(low) or 1
    return low - margin, high + margin


def _draw(axes: Axes, field: np.ndarray, limits: tuple[float, float], colours: str) -> None:
    low, high = limits
    if field.ndim == 1:
        margin = 0.05 * (high - low)
        axes.plot(np.arange(len(field)) / len(field), field)
        axes.set(xlim=(0, 1), xticks=[0, 1], ylim=(low - margin, high + margin))
        scale = axes
    else:
        image = axes.imshow(field.T, origin="lower", cmap=colours, vmin=low, vmax=high, interpolation="nearest")
        axes.set(xticks=[], yticks=[])
        scale = axes.inset_axes((1.04, 0, 0.06, 1))
        axes.figure.colorbar(image, cax=scale)
    ticks = [low, (low + high) / 2, high]
    scale.set_yticks(ticks, [f"{tick:.3g}" for tick in ticks], fontsize=8)
