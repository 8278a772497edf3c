"""torchvision's image classifiers, with ResNets of any depth and width."""

from shardwise.models.resnet.build import build_classifier
from shardwise.options.resnet import ResNetConfig

__all__ = ["ResNetConfig", "build_classifier"]
