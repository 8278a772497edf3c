"""What files, the download and the generator all deliver."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

DEFAULT_RESOLUTION = 16


class Samples(NamedTuple):
    """Contiguous float32 fields in physical units, shaped (samples, channels, *grid)."""

    x: Tensor
    y: Tensor


@dataclass(frozen=True)
class Source:
    train: Samples
    test: dict[int, Samples]
    origin: str
    fingerprint: str
