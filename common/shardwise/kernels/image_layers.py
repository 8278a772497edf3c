"""Replacements for torch's image layers, with the same parameters and results."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from shardwise.kernels.dispatch import use_tuned
from shardwise.kernels.winograd import WinogradConv2d

_WIDEST_VECTOR = 16


def use_fast_layers(model: nn.Module) -> None:
    """Replace, in place, each stock layer of `model` that has a counterpart in this package."""
    for layer in model.modules():
        if type(layer) is nn.Conv2d and WinogradConv2d.suits(layer):
            layer.__class__ = WinogradConv2d
        elif type(layer) is nn.Conv2d and NarrowShortcut.suits(layer):
            layer.__class__ = NarrowShortcut
        elif type(layer) is nn.AdaptiveAvgPool2d and layer.output_size in (1, (1, 1)):
            layer.__class__ = GlobalAveragePool


class NarrowShortcut(nn.Conv2d):
    """A strided 1x1 convolution of fewer channels than fill a vector, which takes its stride by slicing.

    Given channels-last input, oneDNN's own writes past a buffer as it finds the weight's gradient.
    """

    @staticmethod
    def suits(layer: nn.Conv2d) -> bool:
        is_pointwise = (layer.kernel_size, layer.padding) == ((1, 1), (0, 0))
        return is_pointwise and layer.stride != (1, 1) and layer.in_channels // layer.groups < _WIDEST_VECTOR

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x[..., :: self.stride[0], :: self.stride[1]], self.weight, self.bias, groups=self.groups)


class GlobalAveragePool(nn.AdaptiveAvgPool2d):
    """Average each channel, without giving the gradient a channels-first layout as older releases of torch do.

    The shortcuts would carry that layout down the whole network, and BatchNorm's backward pass is several times slower
    when its gradient and its input differ in layout.
    """

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim != 4 or x.stride(1) != 1:
            return super().forward(x)
        return x.permute(0, 2, 3, 1).mean((1, 2))[:, :, None, None]


def flatten(x: Tensor) -> Tensor:
    """Return `x.flatten(1)`, with a channels-last gradient. Else the layers before it would convert much more."""
    return _Flatten.apply(x) if use_tuned(x) else x.flatten(1)


class _Flatten(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.shape = x.shape
        return x.flatten(1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad.reshape(ctx.shape).contiguous(memory_format=torch.channels_last)
