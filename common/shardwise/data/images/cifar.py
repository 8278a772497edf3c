"""Read CIFAR-10's "python version", packed or not. Its pickles are read without running any code from them."""

import pickle
import re
import tarfile
import zlib
from pathlib import Path
from typing import IO, Any

import numpy as np

from shardwise.data.images.source import MAX_ARRAY_BYTES, Contents, Source, SplitData
from shardwise.data.reading import unreadable
from shardwise.data.splits import Split
from shardwise.errors import ShardwiseError

ARCHIVE = "cifar-10-python.tar.gz"
META = "batches.meta"
BATCHES: dict[Split, list[str]] = {"train": [f"data_batch_{n}" for n in range(1, 6)], "test": ["test_batch"]}
NAMES = (META, *BATCHES["train"], *BATCHES["test"])
_ARRAY_CONSTRUCTOR = re.compile(r"numpy\.(ndarray|dtype|_?core\.multiarray\._reconstruct)")


def batch_source(files: list[Path]) -> Source:
    """Return the source for unpacked batches. `files` lie in one folder, and have some of `NAMES`."""

    def load(path: Path) -> dict[str, Any]:
        try:
            with path.open("rb") as file:
                return _unpickle(file, path.stat().st_size, path)
        except OSError as error:
            raise unreadable(path, error) from error

    return Source(files, lambda: _contents({file.name: load(file) for file in files}, files[0].parent))


def archive_source(path: Path) -> Source:
    """Return the source for CIFAR-10's tar archive, which is read without being unpacked."""

    def read() -> Contents:
        batches = {}
        try:
            with tarfile.open(path) as archive:
                for member in archive:
                    name = member.name.rpartition("/")[2]
                    if name in NAMES and member.isfile() and (file := archive.extractfile(member)):
                        batches[name] = _unpickle(file, member.size, path / name)
        except (tarfile.TarError, EOFError, zlib.error) as error:
            raise ShardwiseError(f"{path} is truncated or damaged: fetch it again.") from error
        except OSError as error:
            raise unreadable(path, error) from error
        return _contents(batches, path)

    return Source([path], read)


def _contents(batches: dict[str, dict[str, Any]], origin: Path) -> Contents:
    if missing := [name for name in NAMES if name not in batches]:
        raise ShardwiseError(f"{origin} lacks CIFAR-10's {', '.join(missing)}.")
    parts = {}
    for split, names in BATCHES.items():
        images, labels = zip(*(_arrays(batches[name], origin / name) for name in names), strict=True)
        parts[split] = SplitData(np.concatenate(images), np.concatenate(labels), origin)
    classes = batches[META].get("label_names")
    if not isinstance(classes, list):
        raise ShardwiseError(f"{origin / META} does not name the classes.")
    return Contents([_text(name) for name in classes], parts)


def _arrays(batch: dict[str, Any], path: Path) -> tuple[np.ndarray, np.ndarray]:
    try:
        labels = np.fromiter(batch["labels"], np.int64)
        _, shape, _, by_column, data = batch["data"].state
        pixels = np.frombuffer(data, np.uint8).reshape(shape, order="F" if by_column else "C")
        return pixels.reshape(len(labels), 3, 32, 32), labels
    except (LookupError, AttributeError, TypeError, ValueError, OverflowError) as error:
        raise ShardwiseError(f"{path} does not hold 32x32 colour images with a label each.") from error


def _unpickle(file: IO[bytes], size: int, path: Path) -> dict[str, Any]:
    if size > MAX_ARRAY_BYTES:
        raise ShardwiseError(f"{path} is larger than the limit of {MAX_ARRAY_BYTES >> 30} GiB.")
    try:
        return {_text(key): value for key, value in _Unpickler(file, encoding="bytes").load().items()}
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise ShardwiseError(f"{path} is damaged, or not a CIFAR-10 batch: {str(error).rstrip('.')}.") from error


def _text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


class _ArrayState:
    """A replacement for NumPy's constructors, which trust their arguments. It only keeps an array's pickled state."""

    def __init__(self, *arguments: object) -> None:
        self.state: object = None

    def __setstate__(self, state: object) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[_ArrayState]:
        if not _ARRAY_CONSTRUCTOR.fullmatch(f"{module}.{name}"):
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only arrays are read")
        return _ArrayState
