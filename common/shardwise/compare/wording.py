"""Values as people read them."""

import json
from typing import Any


def printable(text: str) -> str:
    """Spell out what would steer a terminal, and the bytes of a file name that are not UTF-8."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def setting(value: Any) -> str:
    """As it would be written in a config file."""
    return printable(value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False))


def number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"
