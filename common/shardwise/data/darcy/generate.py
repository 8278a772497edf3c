"""Generate Darcy flow by solving the PDE for random coefficients, and cache it."""

import logging
import math
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save

from shardwise.data.darcy.files import DEFAULT_RESOLUTION, Samples, Source
from shardwise.data.reading import reading_cache
from shardwise.errors import ShardwiseError
from shardwise.options.data import DarcyConfig
from shardwise.utils.cache import cache_folder, cached

logger = logging.getLogger(__name__)

VERSION = 1  # part of the cache's name and the fingerprint: raise it with any change to the values
STREAMS = {"train": 0, "test": 1}
MODES = {1: 256, 2: 64, 3: 32}  # of the random field along each axis, by dimensions
MAX_RESOLUTION = {1: 8192, 2: 512, 3: 64}
MAX_SOLVER_CELLS = 500_000_000  # summed over all samples
MAX_SAMPLES = 100_000


def generate(config: DarcyConfig, dimensions: int) -> Source:
    """Return the generated samples that `config` asks for. They do not depend on the run's seed."""
    resolution = config.train_resolution or DEFAULT_RESOLUTION
    test_resolutions = sorted(set(config.test_resolutions or [resolution, 2 * resolution]))
    splits = {
        "train": (config.generated_train_samples, [resolution]),
        "test": (config.generated_test_samples, test_resolutions),
    }
    _check_size(splits, dimensions)

    def build(path: Path) -> None:
        sizes = " and ".join(f"{count} {split} samples at {sides}" for split, (count, sides) in splits.items())
        logger.info("Generating %d-D Darcy flow, %s, once into %s", dimensions, sizes, cache_folder())
        tensors = {
            f"{split}/{size}/{key}": fields
            for split, (count, resolutions) in splits.items()
            for size, samples in _solve_split(split, count, resolutions, dimensions).items()
            for key, fields in samples._asdict().items()
        }
        path.write_bytes(save(tensors))

    settings = "-".join(f"{split}{count}at{'+'.join(map(str, sides))}" for split, (count, sides) in splits.items())
    fingerprint = f"generated-v{VERSION}-{dimensions}d-{settings}"
    path = cached(f"darcy/{fingerprint}.safetensors", build)
    with reading_cache(path):
        tensors = load_file(path)
    train = Samples(tensors[f"train/{resolution}/x"], tensors[f"train/{resolution}/y"])
    test = {size: Samples(tensors[f"test/{size}/x"], tensors[f"test/{size}/y"]) for size in test_resolutions}
    return Source(train, test, "generated", fingerprint)


def _solver_cells(resolution: int, dimensions: int) -> int:
    """Return the solver's cells a side: a multiple of the resolution, at least twice it, and at least `MODES`."""
    return resolution * max(2, math.ceil(MODES[dimensions] / resolution))


def _check_size(splits: dict[str, tuple[int, list[int]]], dimensions: int) -> None:
    total_cells = 0
    for split, (count, resolutions) in splits.items():
        if max(resolutions) > MAX_RESOLUTION[dimensions]:
            field = "train_resolution" if split == "train" else "test_resolutions (unset: up to twice the training one)"
            raise ShardwiseError(
                f"data.{field} asks for {max(resolutions)}, but {dimensions}-D data are generated only up to "
                f"{MAX_RESOLUTION[dimensions]}. Lower it, or give your own files as --data.path."
            )
        if count > MAX_SAMPLES:
            raise ShardwiseError(f"data.generated_{split}_samples must be at most {MAX_SAMPLES}, not {count}.")
        total_cells += count * sum({_solver_cells(size, dimensions) ** dimensions for size in resolutions})
    if total_cells > MAX_SOLVER_CELLS:
        raise ShardwiseError(
            f"Generating these data means solving for {total_cells:,} grid cells, over the limit of "
            f"{MAX_SOLVER_CELLS:,}. Lower data.generated_train_samples, data.generated_test_samples or the "
            "resolutions, or give your own files as --data.path."
        )


def _solve_split(split: str, count: int, resolutions: list[int], dimensions: int) -> dict[int, Samples]:
    """Draw `count` random coefficients, and return the same ones with their solutions at each resolution."""
    # This imports SciPy, which only a cache miss needs.
    from shardwise.data.darcy.solver import draw_amplitudes, solve, threshold

    random = np.random.RandomState(STREAMS[split])  # NumPy keeps this stream the same in every release
    cells_for = {size: _solver_cells(size, dimensions) for size in resolutions}
    x = {size: np.empty((count, 1, *[size] * dimensions), np.float32) for size in resolutions}
    y = {size: np.empty_like(fields) for size, fields in x.items()}
    for index in range(count):
        amplitudes = draw_amplitudes(random, MODES[dimensions], dimensions)
        coefficients = {cells: threshold(amplitudes, cells) for cells in set(cells_for.values())}
        solutions = {cells: solve(coefficient) for cells, coefficient in coefficients.items()}
        for size, cells in cells_for.items():
            points = (slice(0, cells, cells // size),) * dimensions
            x[size][index, 0] = coefficients[cells][points]
            y[size][index, 0] = solutions[cells][points]
    return {size: Samples(torch.from_numpy(x[size]), torch.from_numpy(y[size])) for size in resolutions}
