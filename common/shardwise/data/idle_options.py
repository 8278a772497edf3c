"""Naming the `--data.*` options that were given and that the data leave without effect."""

import logging

logger = logging.getLogger("shardwise.unused")


def report_idle(config: object, field: str, reason: str) -> None:
    """Warn if the dataclass's `field` is not at its default."""
    if (value := getattr(config, field)) != getattr(type(config), field):
        logger.warning("data.%s %s has no effect: %s.", field, value, reason)
