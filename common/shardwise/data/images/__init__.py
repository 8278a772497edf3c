"""Labelled images: the user's files, MNIST or CIFAR-10, or generated patterns; and their transform by the batch."""

from shardwise.data.images.load import Images, load_images
from shardwise.data.images.transform import ImageFormat, Transform
from shardwise.options.data import ImageConfig

__all__ = ["ImageConfig", "ImageFormat", "Images", "Transform", "load_images"]
