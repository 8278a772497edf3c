"""ResNet, ResNeXt and Wide ResNet, with a choice of depth, width and stem."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torchvision.models import ResNet, get_model

from shardwise.errors import ShardwiseError
from shardwise.options.resnet import ResNetConfig

_STOCK_WIDTH = 64
_STEMS_BY_KERNEL = {(3, 3): "small", (7, 7): "standard"}


class SizedResNet(ResNet):
    def __init__(self, config: ResNetConfig, classes: int, size: int) -> None:
        with torch.device("meta"):
            named = get_model(config.name)
        stages = (named.layer1, named.layer2, named.layer3, named.layer4)
        block = type(named.layer1[0])
        self._width = width = config.width or _STOCK_WIDTH
        if width * named.base_width < _STOCK_WIDTH:
            raise ShardwiseError(f"model.width must be at least {_STOCK_WIDTH // named.base_width} for {config.name}.")
        layers = config.layers or [len(stage) for stage in stages]
        super().__init__(block, layers, classes, config.zero_init_residual, named.groups, named.base_width)

        if config.has_small_stem(size):
            self.conv1, self.maxpool = _stem(width, kernel=3, stride=1), nn.Identity()
        elif width != _STOCK_WIDTH:
            self.conv1 = _stem(width, kernel=7, stride=2)
        if width != _STOCK_WIDTH:
            self.bn1, self.fc = nn.BatchNorm2d(width), nn.Linear(self.inplanes, classes)

    def advice_on(self, shapes: Mapping[str, Sequence[int]]) -> list[str]:
        """For weights of these shapes that do not fit. No option need differ: images and classes shape a model too."""
        advice = []
        kernel = tuple(shapes.get("conv1.weight", ())[2:])
        if kernel != self.conv1.kernel_size and kernel in _STEMS_BY_KERNEL:
            advice.append(f"These weights need --model.stem {_STEMS_BY_KERNEL[kernel]}.")
        if "fc.bias" in shapes and tuple(shapes["fc.bias"]) != (self.fc.out_features,):
            advice.append("For another number of classes, give the weights' file as --model.weights.")
        return advice

    def _make_layer(self, block: type, planes: int, *args: Any, **kwargs: Any) -> nn.Sequential:
        if planes == _STOCK_WIDTH:  # the first stage, which reads the stem
            self.inplanes = self._width
        return super()._make_layer(block, planes * self._width // _STOCK_WIDTH, *args, **kwargs)


def _stem(width: int, kernel: int, stride: int) -> nn.Conv2d:
    convolution = nn.Conv2d(3, width, kernel, stride, padding=kernel // 2, bias=False)
    nn.init.kaiming_normal_(convolution.weight, mode="fan_out", nonlinearity="relu")
    return convolution
