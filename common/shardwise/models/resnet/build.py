"""A torchvision classifier by name."""

from difflib import get_close_matches
from typing import Any

import torch
import torchvision
from torch import nn

from shardwise.errors import ShardwiseError
from shardwise.models.resnet.family import SizedResNet
from shardwise.models.resnet.tuning import use_fast_layers
from shardwise.models.resnet.weights import load_given_weights
from shardwise.options.resnet import ResNetConfig

_BLOCKS = {
    *("BasicBlock", "Bottleneck", "ResBottleneckBlock", "_DenseBlock", "CNBlock", "Fire"),
    *("InvertedResidual", "_InvertedResidual", "MBConv", "FusedMBConv"),
    *("Inception", "InceptionA", "InceptionB", "InceptionC", "InceptionD", "InceptionE"),
    *("EncoderBlock", "SwinTransformerBlock", "SwinTransformerBlockV2", "PartitionAttentionLayer"),
}


def build_classifier(config: ResNetConfig, classes: int, size: int, *, load_weights: bool = True) -> nn.Module:
    """A model from RGB images of `size` pixels a side to logits, with torchvision's parameter names.

    With `load_weights` false it has the same shape, and `config.weights` is not read.
    """
    _check_name(config.name)
    model = SizedResNet(config, classes, size) if config.is_resnet else _build_other(config.name, classes, size)
    use_fast_layers(model)
    # AlexNet and VGG have no blocks, only their features and their classifier.
    model._no_split_modules = sorted(_BLOCKS & {type(module).__name__ for module in model.modules()}) or ["Sequential"]
    if config.weights and load_weights:
        load_given_weights(model, config.name, config.weights)
    return model


def _check_name(name: str) -> None:
    names = torchvision.models.list_models(torchvision.models)
    if name not in names:
        near = get_close_matches(name.lower(), names, n=4)
        advice = f"Did you mean {' or '.join(near)}?" if near else f"It has {', '.join(names)}."
        raise ShardwiseError(f"model.name is {name!r}, and torchvision has no such classifier. {advice}")


def _build_other(name: str, classes: int, size: int) -> Any:
    options: dict[str, Any] = {}
    if name in ("googlenet", "inception_v3"):
        options = {"aux_logits": False, "init_weights": True}  # auxiliary heads would need a loss of their own
    elif name.startswith("vit_"):
        options = {"image_size": size}
    elif name.startswith("maxvit_"):
        options = {"input_size": (size, size)}
    try:
        model = torchvision.models.get_model(name, num_classes=classes, **options)
        # torchvision records no reliable limits, so the only way to know is to try.
        with torch.no_grad():
            model.eval()(torch.zeros(1, 3, size, size))
    except (AssertionError, RuntimeError, ValueError) as error:
        usual = torchvision.models.get_model_weights(name).DEFAULT.transforms().crop_size[0]
        raise ShardwiseError(
            f"{name} cannot take images of {size}x{size} pixels: {str(error).rstrip('.')}. "
            f"Resize them to {usual}, or choose a ResNet, which takes any size."
        ) from error
    return model.train()
