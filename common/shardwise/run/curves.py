"""curves.png."""

from pathlib import Path
from typing import Any

from shardwise.files import replacing


def plot_curves(rows: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    validation = [key for key in dict.fromkeys(key for row in rows for key in row) if key.startswith("val/")]
    panels = {
        "training loss": ["loss"],
        "validation": [key for key in validation if key != "val/samples"],
        "learning rate": ["lr"],
    }
    figure = Figure(figsize=(13, 3.8))
    figure.subplots_adjust(left=0.06, right=0.98, bottom=0.14, top=0.91, wspace=0.28)
    for axes, (title, keys) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        axes.set(title=title, xlabel="step")
        axes.grid(alpha=0.3)
        axes.locator_params("x", integer=True)
        values = []
        for key in keys:
            points = [(row["step"], row[key]) for row in rows if key in row]
            values += [value for _, value in points]
            if points:
                axes.plot(*zip(*points, strict=True), label=key, linewidth=1, marker="." if len(points) < 50 else "")
        if title == "validation" and keys:
            axes.legend()
        if title != "learning rate" and values and 0 < 10 * min(values) < max(values):
            axes.set_yscale("log")
    with replacing(path) as draft:
        figure.savefig(draft, format="png", dpi=110)
