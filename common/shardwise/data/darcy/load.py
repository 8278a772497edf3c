"""Load the Darcy flow training, validation and test sets that the options describe."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from shardwise.data.darcy.files import Samples, download, read_folder
from shardwise.data.darcy.generate import generate
from shardwise.data.darcy.normalizer import Normalizer
from shardwise.errors import ShardwiseError
from shardwise.options.data import DarcyConfig

_MOVED_VALUES = 1 << 18


@dataclass(frozen=True)
class DarcyData:
    """Data sets of float32 (x, y) in physical units, shaped (samples, channels, *grid), with their normaliser."""

    train: TensorDataset
    validation: TensorDataset
    test: dict[int, TensorDataset]
    """By resolution, coarsest first."""
    resolution: int
    in_channels: int
    out_channels: int
    normalizer: Normalizer
    """Fitted to `train` alone."""
    description: str
    """One line for the log."""
    fingerprint: str
    """Equal for the same data and split, on any machine and under any path."""


def load_darcy(config: DarcyConfig, dimensions: int) -> DarcyData:
    """Read, download or generate Darcy flow. Every rank calls this. `dimensions` is `len(model.n_modes)`."""
    if dimensions not in (1, 2, 3):
        raise ShardwiseError(f"model.n_modes must have 1, 2 or 3 entries for Darcy flow, not {dimensions}.")
    if config.path is not None:
        source = read_folder(config.path, config, dimensions)
    elif config.download:
        source = download(config, dimensions)
    else:
        source = generate(config, dimensions)

    train, validation = _hold_out(source.train, config.validation_fraction)
    resolution = train.x.shape[-1]
    tests = ", ".join(f"{len(samples.x)} at {size}" for size, samples in source.test.items())
    return DarcyData(
        train=TensorDataset(*train),
        validation=TensorDataset(*validation),
        test={size: TensorDataset(*samples) for size, samples in source.test.items()},
        resolution=resolution,
        in_channels=train.x.shape[1],
        out_channels=train.y.shape[1],
        normalizer=Normalizer.fit(*train),
        description=(
            f"{dimensions}-D Darcy flow, {source.origin}: {len(train.x)} training and {len(validation.x)} "
            f"validation samples at resolution {resolution}; test samples: {tests}"
        ),
        fingerprint=f"{source.fingerprint}-validation{len(validation.x)}",
    )


def _hold_out(samples: Samples, fraction: float) -> tuple[Samples, Samples]:
    """Split `samples` into training and validation samples, overwriting its tensors."""
    count = len(samples.x)
    held_count = min(max(round(fraction * count), 1), count - 1)
    # Shuffled, since a file may be sorted. NumPy keeps this stream the same in every release.
    held = torch.from_numpy(np.random.RandomState(0).permutation(count) < held_count)
    validation, x, y = Samples(samples.x[held], samples.y[held]), *samples
    if x.untyped_storage().data_ptr() == y.untyped_storage().data_ptr():  # a file may hold two views of one tensor
        y = y.clone()
    kept = (~held).nonzero()[:, 0]
    return Samples(_move_to_front(x, kept), _move_to_front(y, kept)), validation


def _move_to_front(fields: Tensor, rows: Tensor) -> Tensor:
    """Return `fields[rows]`, made in place to save memory. `rows` ascend, so none is overwritten too soon."""
    front, step = fields[: len(rows)], max(1, _MOVED_VALUES // fields[0].numel())
    for place, block in zip(front.split(step), rows.split(step), strict=True):
        place.copy_(fields.index_select(0, block))
    return front
