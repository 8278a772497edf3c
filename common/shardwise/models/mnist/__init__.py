"""A small convolutional network for 28x28 grey images."""

from shardwise.models.mnist.config import MNISTConfig
from shardwise.models.mnist.model import MNISTNet

__all__ = ["MNISTConfig", "MNISTNet"]
