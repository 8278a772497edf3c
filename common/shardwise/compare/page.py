"""Writes a comparison as one HTML file, with its charts and pictures inside."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import matplotlib
import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter
from PIL import Image

from shardwise.compare.comparison import Comparison
from shardwise.compare.record import Curve, Record, read_curves
from shardwise.compare.sections import Section, sections
from shardwise.errors import ShardwiseError
from shardwise.utils.files import expand_home, write_text
from shardwise.utils.formatting import count, printable

_MOST_VALIDATION_CURVES = 8
_LARGEST_PICTURE_BYTES = 100_000
_LONGEST_SIDE = 1600
_CHARACTERS_ACROSS = 135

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
    """A curve's colour and dashes. Curves that agree lie on each other, so colour alone would hide one."""

    colour: str
    dashes: tuple[float, ...]

    @classmethod
    def nth(cls, index: int) -> "Style":
        return cls(_COLOURS[index % len(_COLOURS)], _DASHES[index % len(_DASHES)])


class Line(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    style: Style


class Chart(NamedTuple):
    title: str
    svg: Markup


def write_page(comparison: Comparison, path: Path) -> None:
    """Write the page, replacing any earlier one."""
    path = expand_home(path, "--output")
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise ShardwiseError(f"The report is a web page, so give it a file name that ends in .html, not {path}.")
    styles = {run: Style.nth(index) for index, run in enumerate(comparison.runs)}
    charts, notes = _charts(comparison, styles)
    templates = Environment(
        loader=PackageLoader("shardwise.compare", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = templates.get_template("page.html").render(
        comparison=comparison,
        title=f"Comparison of {count(len(comparison.runs), 'run')}",
        names=[printable(group.name) for group in comparison.groups],
        sections=sections(comparison, whole=True),
        is_wide=_is_wide,
        styles=styles,
        charts=charts,
        chart_notes=notes,
        pictures={run: found for run in comparison.runs if (found := _pictures(run))},
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, page)


def _is_wide(section: Section, names: list[str]) -> bool:
    """Return whether a table is too wide with a row for each run, and narrower the other way round."""
    grid = [["", *names], *([field, *cells] for field, cells in section.fields.items())]
    by_run, by_field = (sum(max(map(len, line)) + 3 for line in lines) for lines in (grid, zip(*grid, strict=True)))
    return by_run > max(_CHARACTERS_ACROSS, by_field)


def _charts(comparison: Comparison, styles: dict[Record, Style]) -> tuple[list[Chart], list[str]]:
    runs = [run for run in comparison.runs if run.curves]
    clocks = {run: clock for run in runs if (clock := _clock(run))}
    found = dict.fromkeys(key for run in runs for key in run.curves if key not in ("loss", "val/samples"))
    validation = sorted(found, key=lambda key: key.count("/"))
    charts, notes = [], []

    def add(title: str, lines: list[Line], x_label: str, tolerance: float | None = None) -> None:
        if lines := [line for line in lines if len(line.x)]:
            charts.append(Chart(title, Markup(_draw(lines, x_label, tolerance))))

    for key in ["loss", *validation[:_MOST_VALIDATION_CURVES]]:
        title = "Training loss" if key == "loss" else printable(key)
        curves = {run: run.curves[key] for run in runs if key in run.curves}
        add(f"{title} by step", [Line(*curve, styles[run]) for run, curve in curves.items()], "step")
        timed = [_by_time(curve, clocks[run], styles[run]) for run, curve in curves.items() if run in clocks]
        add(f"{title} by wall-clock time", timed, "seconds")
    differences = [Line(*v.differences, styles[run]) for run, v in comparison.verdicts.items() if v.differences]
    add("Relative difference from the reference's loss", differences, "step", comparison.tolerance)

    if untimed := [run.label for run in runs if run not in clocks]:
        notes.append(f"Not drawn by wall-clock time, for want of rows in times.jsonl: {', '.join(untimed)}.")
    if undrawn := validation[_MOST_VALIDATION_CURVES:]:
        notes.append(f"Not drawn, to keep the page small: {printable(', '.join(undrawn))}.")
    return charts, notes


def _clock(run: Record) -> Curve | None:
    return read_curves(run.folder.times, lambda key: key == "seconds").get("seconds")


def _by_time(curve: Curve, clock: Curve, style: Style) -> Line:
    """Place a curve by wall-clock time, without steps of unknown time, as before an older release's run resumed."""
    steps, seconds = clock if clock.values[0] == 0 else (np.r_[0, clock.steps], np.r_[0, clock.values])
    known = (steps[0] <= curve.steps) & (curve.steps <= steps[-1])
    return Line(np.interp(curve.steps[known], steps, seconds), curve.values[known], style)


def _pictures(run: Record) -> dict[str, str | None]:
    return {printable(path.name): _data_url(path) for path in sorted(run.folder.path.glob("*.png"))}


def _data_url(path: Path) -> str | None:
    """Return a PNG as a data URL, shrunk if it is large; None if it is no picture."""
    try:
        with Image.open(path, formats=["PNG"]) as picture:
            picture.load()
            if path.stat().st_size <= _LARGEST_PICTURE_BYTES:
                kind, data = "png", path.read_bytes()
            else:
                picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
                picture.save(buffer := io.BytesIO(), "WEBP", quality=85, method=2)
                kind, data = "webp", buffer.getvalue()
    except (OSError, SyntaxError, Image.DecompressionBombError):
        return None
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def _draw(lines: Sequence[Line], x_label: str, tolerance: float | None = None) -> str:
    """Draw lines as SVG, which gets no user's text. With `tolerance` they are differences, and it is marked."""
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
    """Reduce a long curve to the mean, or the highest, of each stretch. A stretch with a NaN leaves a gap."""
    x, y = line.x, np.where(np.isfinite(line.y), line.y, np.nan)
    if len(x) > _MOST_POINTS:
        edges = np.linspace(0, len(x), _MOST_POINTS + 1).astype(int)
        starts, sizes = edges[:-1], np.diff(edges)
        x = np.add.reduceat(x, starts) / sizes
        y = np.maximum.reduceat(y, starts) if highest else np.add.reduceat(y, starts) / sizes
    return Line(x, y, line.style)
