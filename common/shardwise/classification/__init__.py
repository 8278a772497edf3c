"""Scoring an image classifier, and pictures of where it goes wrong."""

from shardwise.classification.scorer import Scorer

__all__ = ["Scorer"]
