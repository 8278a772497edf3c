"""WikiText-2 from the Hugging Face hub."""

import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path

from shardwise.cache import cache_folder, cached
from shardwise.data.text.corpus import SPLITS
from shardwise.data.text.words import join_rows
from shardwise.errors import ShardwiseError

logger = logging.getLogger(__name__)

REPOSITORY = "Salesforce/wikitext"
SUBSET = "wikitext-2-v1"
URL = f"https://huggingface.co/datasets/{REPOSITORY}/tree/main/{SUBSET}"


def download() -> Path:
    """A folder of text files in the cache, so that later runs need neither the network nor `datasets`."""
    return cached(f"text/{SUBSET}", _fetch)


def _fetch(folder: Path) -> None:
    logger.info("Downloading WikiText-2 (%s, %s) into %s", REPOSITORY, SUBSET, cache_folder())
    try:
        import datasets

        with _quietly():
            tables = datasets.load_dataset(REPOSITORY, SUBSET)
        texts = {split: join_rows(tables[split][:]["text"]) for split in SPLITS}
    except Exception as error:  # datasets, the hub's client and its HTTP library share no base class
        raise ShardwiseError(
            f"Downloading WikiText-2 failed: {_first_cause(error)}. Fetch the three Parquet files at {URL} into one "
            "folder, and give that as --data.path. To run offline on generated text, give "
            "--data.generated_tokens 200000 or --config recipes/configs/lstm/tiny.yaml."
        ) from error
    folder.mkdir()
    for split, text in texts.items():
        (folder / f"{split}.txt").write_text(text, encoding="utf-8")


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
