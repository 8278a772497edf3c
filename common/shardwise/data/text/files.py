"""A folder's text, tokenised once and cached by its contents."""

import logging
from pathlib import Path

import numpy as np
import xxhash
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from shardwise.cache import cache_folder, cached
from shardwise.data.text.corpus import SPLITS, Corpus, Split
from shardwise.data.text.folder import find_files
from shardwise.data.text.words import is_parquet, unreadable
from shardwise.errors import ShardwiseError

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

    path = cached(f"text/v{VERSION}-{_hash_contents(folder, files)}-{max_words or 'all'}.safetensors", build)
    try:
        arrays = load_file(path)
    except (SafetensorError, OSError) as error:
        raise ShardwiseError(f"{path} cannot be read ({error}): delete it, and it is built again.") from error
    return Corpus(arrays["words"].tobytes().decode().split(" "), {split: arrays[split] for split in SPLITS})


def _hash_contents(folder: Path, files: dict[Split, list[Path]]) -> str:
    digest, total = xxhash.xxh3_128(), 0
    for split, paths in files.items():
        for path in paths:
            try:
                size = path.stat().st_size
                total += size
                if total > MAX_BYTES:
                    raise ShardwiseError(
                        f"data.path {folder} holds more than {MAX_BYTES >> 30} GiB of text, which is the limit "
                        "because every process keeps all its tokens in memory. Use a part of it."
                    )
                digest.update(f"{split} {is_parquet(path)} {size}\n".encode())
                with path.open("rb") as file:
                    while block := file.read(1 << 20):
                        digest.update(block)
            except OSError as error:
                raise unreadable(path, error) from error
    return digest.hexdigest()
