"""A small convolutional network for 28x28 grey images."""

from shardwise.models.mnist.model import MNISTNet
from shardwise.options.mnist import MNISTConfig

__all__ = ["MNISTConfig", "MNISTNet"]
