"""Downloads from the Hugging Face hub that are quiet, and fail with one message."""

import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr

from shardwise.errors import ShardwiseError


@contextmanager
def downloading(name: str, advice: str) -> Iterator[None]:
    """Wrap the use of `datasets`. `advice` says how to do without the download."""
    try:
        with _quietly():
            yield
    except Exception as error:  # datasets, the hub's client and its HTTP library share no base class
        raise ShardwiseError(f"Downloading {name} failed: {_first_cause(error)}. {advice}") from error


def _first_cause(error: BaseException) -> str:
    """`datasets` ends by looking for a local folder of the repository's name, and reports that instead."""
    while not isinstance(error, ConnectionError) and (earlier := error.__cause__ or error.__context__):
        error = earlier
    return str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".") or type(error).__name__


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide the bars, and the line that each retry logs through handlers which hold the real stderr."""
    levels = {library: library.level for library in map(logging.getLogger, ("datasets", "huggingface_hub"))}
    try:
        for library in levels:
            library.setLevel(logging.CRITICAL)
        with redirect_stderr(io.StringIO()):
            yield
    finally:
        for library, level in levels.items():
            library.setLevel(level)
