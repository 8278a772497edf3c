"""Find or download the training, validation and test text files, and cache their tokens."""

import logging
from itertools import chain
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save

from shardwise.data.download import cached_download
from shardwise.data.listing import children, report_unused
from shardwise.data.reading import SHARD, is_parquet, reading_cache, require_all_shards, unreadable
from shardwise.data.splits import SPLITS, Split, by_split, split_of
from shardwise.data.text.corpus import Corpus, join_rows
from shardwise.errors import ShardwiseError
from shardwise.utils.cache import cache_folder, cached
from shardwise.utils.fingerprint import file_contents, fingerprint, remembered, stamp

logger = logging.getLogger(__name__)

VERSION = 2  # part of the cache's name: raise it with any change to the tokens or their numbers
MAX_BYTES = 1 << 30  # every rank holds all the tokens, at about 20 bytes each
SUFFIXES = ("txt", "text", "tokens", "raw", "parquet")
REPOSITORY = "Salesforce/wikitext"
SUBSET = "wikitext-2-v1"
URL = f"https://huggingface.co/datasets/{REPOSITORY}/tree/main/{SUBSET}"
ADVICE = (
    f"Fetch the three Parquet files at {URL} into one folder, and give that as --data.path. To run offline on "
    "generated text, give --data.generated_tokens 200000 or --config recipes/configs/lstm/tiny.yaml."
)


def read_folder(folder: Path, max_words: int | None) -> Corpus:
    """Return a folder's text, tokenised once and cached under a hash of its contents."""
    files = find_files(folder)

    def build(path: Path) -> None:
        logger.info("Tokenising the text, once, into %s", cache_folder())
        corpus = Corpus.read(files, max_words).by_frequency(max_words)
        arrays: dict[str, np.ndarray] = {split: corpus.tokens[split] for split in SPLITS}
        path.write_bytes(save({**arrays, "words": np.frombuffer(" ".join(corpus.words).encode(), np.uint8)}))

    path = cached(f"text/v{VERSION}-{_contents_fingerprint(folder, files)}-{max_words or 'all'}.safetensors", build)
    with reading_cache(path):
        arrays = load_file(path)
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


def find_files(folder: Path) -> dict[Split, list[Path]]:
    """Return each split's file, found by its name, or all the shards of its Parquet table in order."""
    if not folder.exists():
        raise ShardwiseError(f"data.path {folder} does not exist.")
    if not folder.is_dir():
        raise ShardwiseError(
            f"data.path {folder} is not a folder: give the folder that holds train.txt, valid.txt and test.txt."
        )
    paths = [folder / entry.name for entry in children(folder)]
    found = by_split({path: path.name for path in paths if _may_be_text(path)})
    if missing := [f"{split.removesuffix('ation')}.txt" for split in SPLITS if split not in found]:
        names = [path.name + "/" * path.is_dir() for path in paths[:8]] + ["..."] * (len(paths) > 8)
        raise ShardwiseError(
            f"data.path {folder} has no {' or '.join(missing)}; it holds {', '.join(names) or 'nothing'}. It needs "
            "one file for each of train, valid and test, named like train.txt, wiki.train.tokens or train.parquet."
        )
    for split in SPLITS:
        _require_one_text(folder, split, found[split])
    report_unused(set(paths).difference(*found.values()), "not the train, valid or test text")
    return {split: found[split] for split in SPLITS}


def _may_be_text(path: Path) -> bool:
    suffix = path.suffix[1:].lower()
    return not path.is_dir() and (not suffix or suffix in SUFFIXES or split_of(suffix) is not None)


def _require_one_text(folder: Path, split: Split, files: list[Path]) -> None:
    if len({SHARD.sub(r"-of-\1", path.name) if is_parquet(path) else path.name for path in files}) > 1:
        names = ", ".join(path.name for path in files)
        raise ShardwiseError(f"data.path {folder} holds several {split} texts ({names}): keep one, or join them.")
    require_all_shards(files, split, f"data.path {folder}")


def download() -> Path:
    """Return a cached folder with WikiText-2's three text files, downloading them the first time."""

    def fetch(folder: Path) -> None:
        import datasets

        tables = datasets.load_dataset(REPOSITORY, SUBSET)
        for split in SPLITS:
            (folder / f"{split}.txt").write_text(join_rows(tables[split][:]["text"]), encoding="utf-8")

    return cached_download(f"text/{SUBSET}", fetch, "WikiText-2", f"({REPOSITORY}, {SUBSET})", ADVICE)
