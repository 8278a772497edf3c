"""The MNIST network's options."""

from dataclasses import dataclass, field

from shardwise.options.checks import ModelOptions, is_count


@dataclass
class MNISTConfig(ModelOptions):
    """Size of the MNIST network."""

    channels: list[int] = field(default_factory=lambda: [32, 64])
    """Output channels of the two convolutions."""
    hidden: int = 128
    """Width of the hidden linear layer."""
    conv_dropout: float = 0.25
    """Dropout probability after the max-pool."""
    linear_dropout: float = 0.5
    """Dropout probability after the hidden linear layer."""

    def __post_init__(self) -> None:
        is_pair = isinstance(self.channels, list | tuple) and len(self.channels) == 2
        self._require("channels", is_pair and all(map(is_count, self.channels)), "two positive integers")
        self._require("hidden", is_count(self.hidden), "a positive integer")
        for name in ("conv_dropout", "linear_dropout"):
            value = getattr(self, name)
            self._require(name, type(value) in (int, float) and 0 <= value < 1, "at least 0 and below 1")
