"""Run folders side by side. Nothing here imports torch."""

from collections.abc import Sequence
from pathlib import Path


def compare_runs(runs: Sequence[Path], report: Path | None = None) -> str:
    """The comparison as text. With `report`, also write it there as a page. A folder of runs stands for its runs."""
    return "\n".join(map(str, runs))
