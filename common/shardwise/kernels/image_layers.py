"""Replacements for torch's image layers, with the same parameters and results."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from shardwise.kernels.dispatch import use_tuned, use_tuned_float32
from shardwise.kernels.linear import fast_products
from shardwise.kernels.winograd import WinogradConv2d, new_channels_last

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


class GreyConv2d(nn.Conv2d):
    """An unpadded 3x3 convolution of one channel. That is too few for the direct kernel to vectorise well."""

    def __init__(self, channels: int) -> None:
        super().__init__(1, channels, 3)

    def forward(self, x: Tensor) -> Tensor:
        if use_tuned_float32(x, self.weight) and x.ndim == 4 and not x.requires_grad:
            return _OverPatches.apply(x, self.weight, self.bias)
        return super().forward(x)


class _OverPatches(torch.autograd.Function):
    """One matrix product with nine shifted copies of the images and, for the bias, a row of ones."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        images, height, width = len(x), x.shape[2] - 2, x.shape[3] - 2
        shifted = x.squeeze(1).unfold(1, height, 1).unfold(2, width, 1).permute(1, 2, 0, 3, 4)
        patches = x.new_empty(10, images * height * width)
        patches[:9].view_as(shifted).copy_(shifted)
        patches[9] = 1
        ctx.save_for_backward(patches)
        y = new_channels_last(x, images, len(weight), height, width)
        with fast_products(x):
            torch.mm(patches.T, torch.cat([weight.flatten(1).T, bias[None]]), out=y.permute(0, 2, 3, 1).flatten(0, 2))
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, Tensor]:
        with fast_products(grad):
            sums = ctx.saved_tensors[0] @ grad.permute(0, 2, 3, 1).flatten(0, 2)
        return None, sums[:9].T.contiguous().view(-1, 1, 3, 3), sums[9]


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
