"""Download a data set into the cache, quietly, and with one clear message if that fails."""

import io
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path

from shardwise.errors import ShardwiseError
from shardwise.utils.cache import cache_folder, cached

logger = logging.getLogger(__name__)


def cached_download(entry: str, fetch: Callable[[Path], None], name: str, origin: str, advice: str) -> Path:
    """Return the cache's folder `entry`, which `fetch` fills the first time, so that later runs need no network.

    `name` and `origin` are for the log. `advice` ends the error message, and says how to do without the download.
    """

    def build(folder: Path) -> None:
        logger.info("Downloading %s %s into %s", name, origin, cache_folder())
        folder.mkdir()
        try:
            with _quietly():
                fetch(folder)
        except Exception as error:  # the download libraries' errors share no base class
            raise ShardwiseError(f"Downloading {name} failed: {_first_cause(error)}. {advice}") from error

    return cached(entry, build)


def _first_cause(error: BaseException) -> str:
    """Return the first sentence of the original error: `datasets` hides it behind a search for a local folder."""
    while not isinstance(error, ConnectionError) and (earlier := error.__cause__ or error.__context__):
        error = earlier
    return str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".") or type(error).__name__


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide the download libraries' output, and their logs, whose handlers write to the real stderr."""
    levels = {library: library.level for library in map(logging.getLogger, ("datasets", "huggingface_hub"))}
    try:
        for library in levels:
            library.setLevel(logging.CRITICAL)
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        for library, level in levels.items():
            library.setLevel(level)
