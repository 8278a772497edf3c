"""Labelled images from the user's files, MNIST, CIFAR-10 or a generator, and their transform into a model's input."""

from shardwise.data.images.load import Images, load_images
from shardwise.data.images.transform import ImageFormat, Transform
from shardwise.options.data import ImageConfig

__all__ = ["ImageConfig", "ImageFormat", "Images", "Transform", "load_images"]
