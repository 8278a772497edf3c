"""Faster layers for torchvision's models, with the same parameters and results."""

from torch import Tensor, nn

from shardwise.models.vision.layers import WinogradConv2d


def use_fast_layers(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is nn.Conv2d and WinogradConv2d.suits(layer):
            layer.__class__ = WinogradConv2d
        elif type(layer) is nn.AdaptiveAvgPool2d and layer.output_size in (1, (1, 1)):
            layer.__class__ = GlobalAveragePool


class GlobalAveragePool(nn.AdaptiveAvgPool2d):
    """torch's returns a channels-first gradient, and the shortcuts carry that layout down the whole network.

    BatchNorm's backward pass is several times slower when its gradient and its input differ in layout.
    """

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim != 4 or x.stride(1) != 1:
            return super().forward(x)
        return x.permute(0, 2, 3, 1).mean((1, 2))[:, :, None, None]
