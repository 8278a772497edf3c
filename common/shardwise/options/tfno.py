"""The model's options, under neuraloperator's names."""

import math
from dataclasses import dataclass, field
from typing import Literal

from shardwise.options.checks import ModelOptions, is_count


@dataclass
class TFNOConfig(ModelOptions):
    """Size and shape of a Fourier neural operator."""

    n_modes: list[int] = field(default_factory=lambda: [16, 16])
    """Fourier modes kept along each axis of the grid: one, two or three numbers."""
    hidden_channels: int = 32
    """Width of the Fourier layers."""
    n_layers: int = 4
    """Number of Fourier layers."""
    lifting_channel_ratio: float = 2
    """Width of the lifting MLP over hidden_channels; 0 makes the lifting linear."""
    projection_channel_ratio: float = 2
    """Width of the projection MLP over hidden_channels."""
    channel_mlp_expansion: float = 0.5
    """Width of each Fourier layer's MLP over hidden_channels."""
    channel_mlp_dropout: float = 0.0
    """Dropout probability in each Fourier layer's MLP."""
    factorization: str | None = "tucker"
    """Form of the spectral weights: tucker, or dense (also null) for a plain FNO."""
    rank: float = 0.42
    """Size of the Tucker form as a fraction of the dense weights."""
    domain_padding: float | list[float] | None = None
    """Zeros added at both ends of each axis, as a fraction of its length: one number, or one for each axis."""
    frequency_shift: Literal["never", "always", "odd_grids"] | None = field(default=None, metadata={"inherited": True})
    """For weights that learnt neuraloperator 2.0.0's shift on odd grids. Unset: as in the stored run, or else never."""

    def __post_init__(self) -> None:
        self._require(
            "n_modes",
            isinstance(self.n_modes, list | tuple) and 1 <= len(self.n_modes) <= 3 and all(map(is_count, self.n_modes)),
            "one to three positive integers, such as [16, 16]",
        )
        self.n_modes = list(self.n_modes)
        for name in ("hidden_channels", "n_layers"):
            self._require(name, is_count(getattr(self, name)), "a positive integer")
        for name in ("lifting_channel_ratio", "projection_channel_ratio", "channel_mlp_expansion"):
            self._require(name, _is_amount(getattr(self, name)), "a number that is not negative")
        leaves_a_channel = f"large enough to leave one channel at model.hidden_channels={self.hidden_channels}"
        self._require("projection_channel_ratio", self.projection_channels >= 1, leaves_a_channel)
        self._require("channel_mlp_expansion", self.mlp_channels >= 1, leaves_a_channel)
        dropout = self.channel_mlp_dropout
        self._require("channel_mlp_dropout", _is_amount(dropout) and dropout < 1, "at least 0 and below 1")

        factorization = "dense" if self.factorization is None else str(self.factorization).lower()
        self._require("factorization", factorization in ("tucker", "dense"), "tucker or dense")
        self.factorization = factorization
        self._require("rank", _is_amount(self.rank) and 0 < self.rank <= 1, "a fraction up to 1, such as 0.42")
        self.rank = float(self.rank)  # TensorLy would read an integer as the rank of every axis

        self._require(
            "domain_padding",
            len(self.padding_fractions) == len(self.n_modes) and all(map(_is_amount, self.padding_fractions)),
            f"a fraction that is not negative, or {len(self.n_modes)} of them to match model.n_modes",
        )
        shifts = (None, "never", "always", "odd_grids")
        self._require("frequency_shift", self.frequency_shift in shifts, "never, always or odd_grids")

    # The widths are rounded as neuraloperator rounds them.
    @property
    def lifting_channels(self) -> int:
        return int(self.lifting_channel_ratio * self.hidden_channels)

    @property
    def projection_channels(self) -> int:
        return int(self.projection_channel_ratio * self.hidden_channels)

    @property
    def mlp_channels(self) -> int:
        return round(self.channel_mlp_expansion * self.hidden_channels)

    @property
    def stored_modes(self) -> tuple[int, ...]:
        """Modes that have weights, by axis. A real field's spectrum is symmetric, so the last axis holds half."""
        return (*self.n_modes[:-1], self.n_modes[-1] // 2 + 1)

    @property
    def padding_fractions(self) -> list[float]:
        if isinstance(self.domain_padding, list | tuple):
            return list(self.domain_padding)
        return [self.domain_padding or 0.0] * len(self.n_modes)


def _is_amount(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf
