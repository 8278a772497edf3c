"""WikiText-2 from the Hugging Face hub."""

import logging
from pathlib import Path

from shardwise.data.hub import downloading
from shardwise.data.splits import SPLITS
from shardwise.data.text.words import join_rows
from shardwise.utils.cache import cache_folder, cached

logger = logging.getLogger(__name__)

REPOSITORY = "Salesforce/wikitext"
SUBSET = "wikitext-2-v1"
URL = f"https://huggingface.co/datasets/{REPOSITORY}/tree/main/{SUBSET}"
ADVICE = (
    f"Fetch the three Parquet files at {URL} into one folder, and give that as --data.path. To run offline on "
    "generated text, give --data.generated_tokens 200000 or --config recipes/configs/lstm/tiny.yaml."
)


def download() -> Path:
    """A folder of text files in the cache, so that later runs need neither the network nor `datasets`."""
    return cached(f"text/{SUBSET}", _fetch)


def _fetch(folder: Path) -> None:
    logger.info("Downloading WikiText-2 (%s, %s) into %s", REPOSITORY, SUBSET, cache_folder())
    with downloading("WikiText-2", ADVICE):
        import datasets

        tables = datasets.load_dataset(REPOSITORY, SUBSET)
        texts = {split: join_rows(tables[split][:]["text"]) for split in SPLITS}
    folder.mkdir()
    for split, text in texts.items():
        (folder / f"{split}.txt").write_text(text, encoding="utf-8")
