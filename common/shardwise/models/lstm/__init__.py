"""A word-level LSTM language model with tied embeddings, whose output layer never holds all its logits."""

from shardwise.models.lstm.config import LSTMConfig
from shardwise.models.lstm.model import LanguageModel

__all__ = ["LSTMConfig", "LanguageModel"]
