"""The comparison as one HTML file that needs nothing beside it."""

import base64
import io
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from PIL import Image

from shardwise.compare.charts import Line, Style, draw
from shardwise.compare.comparison import Comparison
from shardwise.compare.record import Curve, Record, read_curves
from shardwise.compare.sections import Section, sections
from shardwise.compare.wording import count, printable
from shardwise.errors import ShardwiseError
from shardwise.utils.files import write_text

_MOST_VALIDATION_CURVES = 8
_LARGEST_PICTURE_BYTES = 100_000
_LONGEST_SIDE = 1600
_CHARACTERS_ACROSS = 135


class Chart(NamedTuple):
    title: str
    svg: Markup


def write_page(comparison: Comparison, path: Path) -> None:
    path = path.expanduser()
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
    """Too wide for a row for each run, and narrower the other way round."""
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
            charts.append(Chart(title, Markup(draw(lines, x_label, tolerance))))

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
    """Steps outside the known times are left out. A run resumed from an older release starts its clock late."""
    steps, seconds = clock if clock.values[0] == 0 else (np.r_[0, clock.steps], np.r_[0, clock.values])
    known = (steps[0] <= curve.steps) & (curve.steps <= steps[-1])
    return Line(np.interp(curve.steps[known], steps, seconds), curve.values[known], style)


def _pictures(run: Record) -> dict[str, str | None]:
    return {printable(path.name): _data_url(path) for path in sorted(run.folder.path.glob("*.png"))}


def _data_url(path: Path) -> str | None:
    """None for a file that is no picture. A large one is made smaller."""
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
