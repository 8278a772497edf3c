"""A small convolutional network for 28x28 grey images."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from shardwise.errors import ShardwiseError
from shardwise.kernels.image_layers import flatten
from shardwise.kernels.linear import FastLinear
from shardwise.kernels.winograd import WinogradConv2d
from shardwise.options.models import MNISTConfig

__all__ = ["MNISTConfig", "MNISTNet"]

_IMAGE = (1, 28, 28)
_POOLED_PIXELS = 12 * 12


class MNISTNet(nn.Module):
    """Two unpadded 3x3 convolutions with BatchNorm and ReLU, a 2x2 max-pool, and two linear layers with dropout."""

    def __init__(self, config: MNISTConfig, classes: int) -> None:
        super().__init__()
        first, second = config.channels
        self.conv1 = nn.Conv2d(1, first, 3)
        self.bn1 = nn.BatchNorm2d(first)
        self.conv2 = WinogradConv2d(first, second, 3)
        self.bn2 = nn.BatchNorm2d(second)
        self.dropout1 = nn.Dropout(config.conv_dropout)
        self.fc1 = FastLinear(second * _POOLED_PIXELS, config.hidden)
        self.dropout2 = nn.Dropout(config.linear_dropout)
        self.fc2 = nn.Linear(config.hidden, classes)
        self._no_split_modules = [WinogradConv2d.__name__, FastLinear.__name__]
        self._initialise()

    @torch.no_grad()
    def _initialise(self) -> None:
        """Start with sparse features. From torch's own weights, a quarter of the hidden units die in the first steps.

        Convolutions start small: BatchNorm undoes their scale, so they turn faster.
        """
        for convolution, norm, scale in ((self.conv1, self.bn1, 0.25), (self.conv2, self.bn2, 0.1)):
            for parameter in convolution.parameters():
                parameter.mul_(scale)
            norm.get_buffer("running_var").mul_(scale**2)
        self.bn1.bias.fill_(-0.5)
        self.bn2.bias.fill_(-2.4)
        self.bn2.weight.fill_(1.8)
        self.fc1.weight.mul_(0.1)

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[1:] != _IMAGE:
            raise ShardwiseError(f"The MNIST network takes batches of 1x28x28 images, but got {tuple(images.shape)}.")
        # With one channel both layouts are the same memory, and the strides alone decide that of all that follows.
        x = images.reshape(-1, 28, 28, 1).permute(0, 3, 1, 2)
        x = self.bn1(self.conv1(x)).relu_()  # (batch, first, 26, 26)
        x = F.max_pool2d(self.bn2(self.conv2(x)), 2)  # (batch, second, 12, 12)
        x = flatten(x).relu()  # the same as ReLU before the pool, on a quarter as much
        x = self.fc1(self.dropout1(x)).relu()  # (batch, hidden)
        return self.fc2(self.dropout2(x))  # (batch, classes)
