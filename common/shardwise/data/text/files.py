"""A folder's text, tokenised once and cached by its contents."""

import logging
from itertools import chain
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from shardwise.data.listing import unreadable
from shardwise.data.splits import SPLITS, Split
from shardwise.data.text.corpus import Corpus
from shardwise.data.text.folder import find_files
from shardwise.data.text.words import is_parquet
from shardwise.errors import ShardwiseError
from shardwise.utils.cache import cache_folder, cached
from shardwise.utils.fingerprint import file_contents, fingerprint, remembered, stamp

logger = logging.getLogger(__name__)

VERSION = 2  # part of the cache's name: raise it with any change to the tokens or their numbers
MAX_BYTES = 1 << 30  # every rank holds all the tokens, at about 20 bytes each


def read_folder(folder: Path, max_words: int | None) -> Corpus:
    files = find_files(folder)

    def build(path: Path) -> None:
        logger.info("Tokenising the text, once, into %s", cache_folder())
        corpus = Corpus.read(files, max_words).by_frequency(max_words)
        arrays: dict[str, np.ndarray] = {split: corpus.tokens[split] for split in SPLITS}
        path.write_bytes(save({**arrays, "words": np.frombuffer(" ".join(corpus.words).encode(), np.uint8)}))

    path = cached(f"text/v{VERSION}-{_contents_fingerprint(folder, files)}-{max_words or 'all'}.safetensors", build)
    try:
        arrays = load_file(path)
    except (SafetensorError, OSError) as error:
        raise ShardwiseError(f"{path} cannot be read ({error}): delete it, and it is built again.") from error
    return Corpus(arrays["words"].tobytes().decode().split(" "), {split: arrays[split] for split in SPLITS})


def _contents_fingerprint(folder: Path, files: dict[Split, list[Path]]) -> str:
    paths = [*chain.from_iterable(files.values())]
    roles = repr([(split, is_parquet(path)) for split in SPLITS for path in files[split]])

    def measure() -> str:
        try:
            if sum(path.stat().st_size for path in paths) > MAX_BYTES:
                raise ShardwiseError(
                    f"data.path {folder} holds more than {MAX_BYTES >> 30} GiB of text, which is the limit "
                    "because every process keeps all its tokens in memory. Use a part of it."
                )
            return fingerprint(chain([roles], file_contents(paths)))
        except OSError as error:
            raise unreadable(error.filename or folder, error) from error

    return remembered(("text", roles, stamp(paths)), measure)
