"""Read and check neuraloperator's darcy_{train,test}_<resolution>.pt files, from a folder or from Zenodo."""

import pickle
import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise.data.download import cached_download
from shardwise.data.listing import children, report_unused
from shardwise.data.reading import unreadable
from shardwise.errors import ShardwiseError
from shardwise.options.data import DarcyConfig
from shardwise.utils.fingerprint import fingerprint

DEFAULT_RESOLUTION = 16
RECORD = "12784353"
RECORD_URL = f"https://zenodo.org/records/{RECORD}"
RESOLUTIONS = [16, 32, 64, 128, 421]


class Samples(NamedTuple):
    """Inputs and targets: contiguous float32 fields in physical units, shaped (samples, channels, *grid)."""

    x: Tensor
    y: Tensor


@dataclass(frozen=True)
class Source:
    """The samples as read or generated, before validation samples are held out. `test` is by resolution."""

    train: Samples
    test: dict[int, Samples]
    origin: str
    fingerprint: str


def file_name(split: str, resolution: int | str) -> str:
    """Return neuraloperator's name for the file of a split and resolution."""
    return f"darcy_{split}_{resolution}.pt"


def read_folder(folder: Path, config: DarcyConfig, dimensions: int) -> Source:
    """Read the files in `folder` that have the resolutions which `config` asks for."""
    train_request = [config.train_resolution] if config.train_resolution else None
    resolution = _find_resolutions(folder, "train", train_request)[0]
    test_resolutions = _find_resolutions(folder, "test", config.test_resolutions)
    test_files = {size: folder / file_name("test", size) for size in test_resolutions}
    train_file = folder / file_name("train", resolution)
    report_unused(
        {folder / entry.name for entry in children(folder)} - {train_file, *test_files.values()},
        "one darcy_train_<resolution>.pt is read, as data.train_resolution chooses, "
        "and each darcy_test_<resolution>.pt of data.test_resolutions",
    )
    return read_files(train_file, resolution, test_files, dimensions, f"from {folder}")


def read_files(train_file: Path, resolution: int, test_files: dict[int, Path], dimensions: int, origin: str) -> Source:
    """Read and check a training file, and a test file for each resolution. `origin` is for the log."""
    train = _read_file(train_file, resolution, dimensions)
    if len(train.x) < 2:
        raise ShardwiseError(f"{train_file} holds 1 sample; training and validation need at least one each.")
    test = {size: _read_file(path, size, dimensions) for size, path in test_files.items()}
    for size, samples in test.items():
        for key, in_train, in_test in zip("xy", train, samples, strict=True):
            if in_test.shape[1] != in_train.shape[1]:
                raise ShardwiseError(
                    f"{test_files[size]}: '{key}' has {in_test.shape[1]} channel(s), "
                    f"but {in_train.shape[1]} in {train_file.name}."
                )
    return Source(train, test, origin, _hash_contents([train, *test.values()]))


def _find_resolutions(folder: Path, split: str, requested: list[int] | None) -> list[int]:
    """Return the requested resolutions, or else all that the folder has, coarsest first."""
    try:
        names = [path.name for path in folder.iterdir()]
    except FileNotFoundError as error:
        raise ShardwiseError(f"data.path {folder} does not exist.") from error
    except NotADirectoryError as error:
        raise ShardwiseError(
            f"data.path {folder} is not a folder: give the folder that holds the training and test files."
        ) from error
    except OSError as error:
        raise unreadable(f"data.path {folder}", error) from error
    pattern = re.compile(rf"darcy_{split}_([1-9][0-9]*)\.pt")
    present = sorted(int(match[1]) for name in names if (match := pattern.fullmatch(name)))
    if not present:
        raise ShardwiseError(f"data.path {folder} holds no {file_name(split, '<resolution>')} file.")
    for resolution in requested or []:
        if resolution not in present:
            raise ShardwiseError(
                f"{folder / file_name(split, resolution)} does not exist; the folder has {split} files at {present}."
            )
    return sorted(set(requested or present))


def _read_file(path: Path, resolution: int, dimensions: int) -> Samples:
    contents = load_tensors(path)
    if not isinstance(contents, dict):
        raise ShardwiseError(f"{path} holds a {type(contents).__name__}, not a dict with the keys 'x' and 'y'.")
    x, y = (_extract_fields(path, contents, key, resolution, dimensions) for key in "xy")
    report_unused_arrays(path, contents.keys() - {"x", "y"})
    if len(x) != len(y):
        raise ShardwiseError(f"{path}: 'x' has {len(x)} samples, but 'y' has {len(y)}.")
    if x.shape[1] == y.shape[1] == resolution:  # what looks like a channel axis is one more side of the grid
        raise ShardwiseError(
            f"{path} holds {dimensions + 1}-D fields of shape {tuple(x.shape)}, but model.n_modes is {dimensions}-D."
        )
    for key, fields in zip("xy", (x, y), strict=True):
        if (sample := first_not_finite(fields)) is not None:
            raise ShardwiseError(f"{path}: sample {sample} of '{key}' has NaN or infinite values (as float32).")
    all_zero = (y.flatten(2).amin(2) == 0) & (y.flatten(2).amax(2) == 0)
    if all_zero.any():
        sample, channel = all_zero.nonzero()[0].tolist()
        raise ShardwiseError(
            f"{path}: sample {sample} of 'y' is all zero in channel {channel}, so its relative error is undefined."
        )
    return Samples(x, y)


def report_unused_arrays(path: Path, keys: Iterable[object], reason: str = "only 'x' and 'y' are read") -> None:
    """Warn that these keys of a file are not read."""
    report_unused((f"{key!r} in {path}" for key in keys), reason)


def first_not_finite(fields: Tensor) -> int | None:
    """Return the index of the first sample with a NaN or an infinity. Unlike isfinite, this copies nothing."""
    broken = ~(fields.flatten(1).amin(1).isfinite() & fields.flatten(1).amax(1).isfinite())
    return int(broken.nonzero()[0]) if broken.any() else None


def load_tensors(path: Path) -> object:
    """Load a torch file of plain tensors onto the CPU, without running any code from it."""
    try:
        with warnings.catch_warnings(action="ignore"):  # a foreign pickle draws a warning before its error
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        # Torch's own message advises weights_only=False, which would run the file's code.
        raise ShardwiseError(
            f"{path} is not a torch file of plain tensors. Other pickled objects, NumPy arrays included, can run "
            "code and are never loaded: save it with torch.save({'x': tensor, 'y': tensor}, path)."
        ) from error
    except (PermissionError, FileNotFoundError, IsADirectoryError) as error:
        raise unreadable(path, error) from error
    except Exception as error:  # damaged files raise anything from EOFError to KeyError
        cause = str(error).partition("\n")[0].partition(". ")[0] or type(error).__name__
        raise ShardwiseError(f"{path} is truncated, damaged or not a torch file ({cause}).") from error


def _extract_fields(path: Path, contents: dict, key: str, resolution: int, dimensions: int) -> Tensor:
    if key not in contents:
        raise ShardwiseError(f"{path} has no key '{key}'; its keys are {list(contents)}.")
    fields = contents[key]
    if not isinstance(fields, Tensor):
        raise ShardwiseError(f"{path}: '{key}' is a {type(fields).__name__}, not a tensor.")
    if fields.is_complex() or fields.layout != torch.strided:
        raise ShardwiseError(f"{path}: '{key}' must be real and dense, not {fields.dtype} with {fields.layout}.")
    shape, grid = tuple(fields.shape), (resolution,) * dimensions
    if fields.numel() == 0:
        raise ShardwiseError(f"{path}: '{key}' is empty, with shape {shape}.")
    if grid not in (shape[1:], shape[2:]):
        sides = ", ".join(map(str, grid))
        raise ShardwiseError(
            f"{path}: '{key}' has shape {shape}, but the resolution {resolution} in the file's name and a "
            f"{dimensions}-D model.n_modes call for (samples, {sides}) or (samples, channels, {sides})."
        )
    return fields.detach().reshape(len(fields), -1, *grid).contiguous().float()


def _hash_contents(sets: list[Samples]) -> str:
    arrays = [fields.numpy() for samples in sets for fields in samples]
    return fingerprint(part for array in arrays for part in (str(array.shape), array.data))


def download(config: DarcyConfig, dimensions: int) -> Source:
    """Read neuraloperator's Darcy flow, downloading its archives into the cache the first time."""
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
    folders = {size: _download_archive(size, needed) for size in needed}
    train_file = folders[resolution] / file_name("train", resolution)
    test_files = {size: folders[size] / file_name("test", size) for size in test_resolutions}
    return read_files(train_file, resolution, test_files, dimensions, f"downloaded from {RECORD_URL}")


def _download_archive(resolution: int, needed: list[int]) -> Path:
    archives = {size: f"darcy_{size}.tgz" for size in needed}

    def fetch(folder: Path) -> None:
        from neuralop.data.datasets.web_utils import download_from_zenodo_record

        download_from_zenodo_record(RECORD, folder, [archives[resolution]])
        for name in (file_name("train", resolution), file_name("test", resolution)):
            if not (folder / name).is_file():
                raise FileNotFoundError(f"it did not deliver {name}")
        (folder / archives[resolution]).unlink()

    advice = (
        f"Fetch {', '.join(archives.values())} from {RECORD_URL}, unpack into one folder, and give that as "
        "--data.path in place of --data.download. With neither, the data are generated, offline."
    )
    entry = f"darcy/zenodo-{RECORD}-{resolution}"
    return cached_download(entry, fetch, archives[resolution], f"from {RECORD_URL}", advice)
