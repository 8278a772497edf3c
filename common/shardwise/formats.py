"""The version of what a run stores, and the migration of what earlier releases stored."""

from typing import Any

from shardwise.errors import ShardwiseError

FORMAT = 2


def check_format(stored: dict[str, Any], source: object) -> None:
    if isinstance(found := stored.get("format"), int | float) and found > FORMAT:
        raise ShardwiseError(f"{source} has format {found}, which needs a newer Shardwise.")


def migrate(about: dict[str, Any], source: object) -> dict[str, Any]:
    """Bring a run.json, or a model file's description, up to date. `format` stays, and says who wrote it."""
    check_format(about, source)
    return _shift_odd_tfno(about) if about.get("format") == 1 else about


def _shift_odd_tfno(about: dict[str, Any]) -> dict[str, Any]:
    """Format 1's TFNO lowered its frequencies by one on odd grids, so weights trained on one have learnt that shift."""
    return about
