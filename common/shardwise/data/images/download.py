"""MNIST and CIFAR-10 from the Hugging Face hub."""

import logging
from functools import partial
from pathlib import Path

from shardwise.data.hub import downloading
from shardwise.data.images.stock import Stock
from shardwise.utils.cache import cache_folder, cached

logger = logging.getLogger(__name__)


def download(stock: Stock) -> Path:
    """A folder of Parquet files in the cache, so that later runs need neither the network nor `datasets`."""
    return cached(f"images/{stock.repository.replace('/', '-')}", partial(_fetch, stock))


def _fetch(stock: Stock, folder: Path) -> None:
    logger.info("Downloading %s (%s) into %s", stock.name, stock.repository, cache_folder())
    advice = (
        f"Fetch the train and test Parquet files at https://huggingface.co/datasets/{stock.repository}/tree/main into "
        "one folder, and give that as --data.path; a folder that torchvision has downloaded it into works too. "
        f"To run offline on generated images, give --config recipes/configs/{stock.recipe}/tiny.yaml."
    )
    folder.mkdir()
    with downloading(stock.name, advice):
        import datasets

        tables = datasets.load_dataset(stock.repository)
        for split in ("train", "test"):
            tables[split].to_parquet(folder / f"{split}.parquet")
