"""A word-level LSTM language model with tied embeddings, whose output layer never holds all its logits."""

from shardwise.models.lstm.model import LanguageModel
from shardwise.options.lstm import LSTMConfig

__all__ = ["LSTMConfig", "LanguageModel"]
