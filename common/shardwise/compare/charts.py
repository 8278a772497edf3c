"""Overlaid curves as SVG. No user's text goes into one: the page's template writes titles and the legend."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter

_MOST_POINTS = 500
_COLOURS = (
    "#2563eb",
    "#ea580c",
    "#059669",
    "#c026d3",
    "#ca8a04",
    "#0891b2",
    "#dc2626",
    "#7c3aed",
    "#65a30d",
    "#78716c",
)
_DASHES = ((), (5, 2.5), (1.5, 2), (7, 2, 1.5, 2))
_LOOK = {
    **{"svg.fonttype": "none", "font.size": 9, "axes.spines.top": False, "axes.spines.right": False},
    **{"axes.edgecolor": "#cbd5e1", "axes.labelcolor": "#64748b", "xtick.color": "#64748b", "ytick.color": "#64748b"},
    **{"axes.grid": True, "grid.color": "#eef2f6", "axes.formatter.useoffset": False, "text.usetex": False},
}


@dataclass(frozen=True)
class Style:
    """Curves that agree lie on each other, so they differ in dashes as well as in colour."""

    colour: str
    dashes: tuple[float, ...]

    @classmethod
    def nth(cls, index: int) -> "Style":
        return cls(_COLOURS[index % len(_COLOURS)], _DASHES[index % len(_DASHES)])


class Line(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    style: Style


def draw(lines: Sequence[Line], x_label: str, tolerance: float | None = None) -> str:
    """With `tolerance`, the lines are differences, and it is marked among them."""
    with matplotlib.rc_context(_LOOK):  # type: ignore[arg-type]
        figure = Figure(figsize=(5.2, 3))
        figure.subplots_adjust(left=0.125, right=0.97, bottom=0.15, top=0.96)
        axes = figure.subplots()
        lines = [_thinned(line, highest=tolerance is not None) for line in lines]
        for x, y, style in lines:
            marker = "o" if len(x) <= 20 else ""
            axes.plot(x, y, color=style.colour, dashes=style.dashes, linewidth=1.4, marker=marker, markersize=3)
        values = np.concatenate([line.y[np.isfinite(line.y)] for line in lines])
        if tolerance is not None:
            axes.set_yscale("symlog", linthresh=1e-8)  # zero has a place: equal losses are the usual case
            axes.set_ylim(-2e-9, 5 * max(values.max(initial=1e-7), tolerance))
            axes.axhline(tolerance, color="#0f172a", linewidth=0.8)
            axes.annotate("tolerance", (0.86, tolerance), (0, 3), axes.get_yaxis_transform(), "offset points")
        elif len(values) and 0 < 10 * values.min() < values.max():
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter(NullFormatter())
            if values.max() < 1000 * values.min():
                axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10], integer=x_label == "step"))
        if max(line.x[-1] for line in lines) >= 1e4:
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.set_xlabel(x_label)
        svg = io.StringIO()
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return "<svg" + svg.getvalue().partition("<svg")[2]


def _thinned(line: Line, highest: bool) -> Line:
    """A long curve as the mean, or the highest, of each stretch. A stretch with a NaN leaves a gap."""
    x, y = line.x, np.where(np.isfinite(line.y), line.y, np.nan)
    if len(x) > _MOST_POINTS:
        edges = np.linspace(0, len(x), _MOST_POINTS + 1).astype(int)
        starts, sizes = edges[:-1], np.diff(edges)
        x = np.add.reduceat(x, starts) / sizes
        y = np.maximum.reduceat(y, starts) if highest else np.add.reduceat(y, starts) / sizes
    return Line(x, y, line.style)
