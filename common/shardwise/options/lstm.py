"""The language model's options."""

from dataclasses import dataclass

from shardwise.options.checks import ModelOptions, is_count


@dataclass
class LSTMConfig(ModelOptions):
    """Size of an LSTM language model."""

    width: int = 32
    """Width of the embeddings and of every LSTM layer."""
    layers: int = 2
    """Number of LSTM layers."""
    dropout: float = 0.0
    """Dropout probability on the embeddings and after each LSTM layer."""
    fused_output: bool = True
    """Compute the loss and its gradients in tiles. False holds all logits, for log_softmax and nll_loss."""

    def __post_init__(self) -> None:
        for name in ("width", "layers"):
            self._require(name, is_count(getattr(self, name)), "a positive integer")
        is_number = isinstance(self.dropout, int | float) and not isinstance(self.dropout, bool)
        self._require("dropout", is_number and 0 <= self.dropout < 1, "at least 0 and below 1")
        self._require("fused_output", isinstance(self.fused_output, bool), "true or false")
