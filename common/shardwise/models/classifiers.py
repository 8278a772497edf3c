"""Rebuilds an image model from the description that is stored with its weights."""

from collections.abc import Mapping
from typing import Any

from torch import nn


def rebuild_classifier(about: Mapping[str, Any]) -> nn.Module:
    """Build the model without its weights. `about` is what `load_model` returns beside them."""
    settings, classes = about["config"]["model"], len(about["classes"])
    if about["classifier"] == "mnist":
        from shardwise.models.mnist import MNISTConfig, MNISTNet

        return MNISTNet(MNISTConfig(**settings), classes)
    from shardwise.models.resnet import ResNetConfig, build_classifier

    return build_classifier(ResNetConfig(**settings), classes, about["image_format"]["size"], load_weights=False)
