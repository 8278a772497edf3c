"""Compares run folders. Nothing here imports torch, and only the page imports matplotlib."""

from collections.abc import Sequence
from pathlib import Path


def compare_runs(runs: Sequence[Path], report: Path | None = None) -> str:
    """Return the comparison as text. With `report`, also write it as a page. A folder of runs stands for its runs."""
    # Imported here, since every `shardwise` command loads this package for its flags.
    from shardwise.compare.command import DEFAULT_TOLERANCE
    from shardwise.compare.comparison import compare
    from shardwise.compare.text import as_text

    comparison = compare(runs, DEFAULT_TOLERANCE)
    if report is not None:
        from shardwise.compare.page import write_page

        write_page(comparison, report)
    return as_text(comparison)
