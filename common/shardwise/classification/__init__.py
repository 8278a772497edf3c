"""Using an image classifier: scores, pictures of its mistakes, and `shardwise predict`."""

from shardwise.classification.scorer import Scorer

__all__ = ["Scorer"]
