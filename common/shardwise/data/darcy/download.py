"""neuraloperator's Darcy flow archives on Zenodo."""

import contextlib
import io
import logging
from functools import partial
from pathlib import Path

from shardwise.data.darcy.files import file_name, read_files
from shardwise.data.darcy.source import DEFAULT_RESOLUTION, Source
from shardwise.errors import ShardwiseError
from shardwise.options.darcy import DarcyConfig
from shardwise.utils.cache import cache_folder, cached

logger = logging.getLogger(__name__)

RECORD = "12784353"
RECORD_URL = f"https://zenodo.org/records/{RECORD}"
RESOLUTIONS = [16, 32, 64, 128, 421]


def download(config: DarcyConfig, dimensions: int) -> Source:
    if dimensions != 2:
        raise ShardwiseError(f"data.download gives 2-D fields, but model.n_modes is {dimensions}-D.")
    resolution = config.train_resolution or DEFAULT_RESOLUTION
    default_tests = [size for size in (resolution, 2 * resolution) if size in RESOLUTIONS]
    test_resolutions = sorted(set(config.test_resolutions or default_tests))
    for field, sizes in [("train_resolution", [resolution]), ("test_resolutions", test_resolutions)]:
        for size in sizes:
            if size not in RESOLUTIONS:
                raise ShardwiseError(f"data.{field} asks for {size}, but data.download offers only {RESOLUTIONS}.")

    needed = sorted({resolution, *test_resolutions})
    folders = {size: cached(f"darcy/zenodo-{RECORD}-{size}", partial(_fetch, size, needed)) for size in needed}
    train_file = folders[resolution] / file_name("train", resolution)
    test_files = {size: folders[size] / file_name("test", size) for size in test_resolutions}
    return read_files(train_file, resolution, test_files, dimensions, f"downloaded from {RECORD_URL}")


def _archive_name(resolution: int) -> str:
    return f"darcy_{resolution}.tgz"


def _fetch(resolution: int, needed: list[int], folder: Path) -> None:
    from neuralop.data.datasets.web_utils import download_from_zenodo_record

    archive = _archive_name(resolution)
    logger.info("Downloading %s from %s into %s", archive, RECORD_URL, cache_folder())
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # it prints a line for every 16 KiB
            download_from_zenodo_record(RECORD, folder, [archive])
        for name in (file_name("train", resolution), file_name("test", resolution)):
            if not (folder / name).is_file():
                raise FileNotFoundError(f"it did not deliver {name}")
    except Exception as error:  # neuraloperator also reports failures as AssertionError and RuntimeError
        raise ShardwiseError(
            f"Downloading {archive} failed: {str(error).rstrip('.')}. Fetch {', '.join(map(_archive_name, needed))} "
            f"from {RECORD_URL}, unpack into one folder, and give that as --data.path in place of --data.download. "
            "With neither, the data are generated, offline."
        ) from error
    (folder / archive).unlink()
