"""The network."""

from torch import Tensor, nn
from torch.nn import functional as F

from shardwise.errors import ShardwiseError
from shardwise.models.mnist.config import MNISTConfig

_IMAGE = (1, 28, 28)
_POOLED_PIXELS = 12 * 12


class MNISTNet(nn.Module):
    """Two unpadded 3x3 convolutions with BatchNorm and ReLU, a 2x2 max-pool, and two linear layers with dropout."""

    def __init__(self, config: MNISTConfig, classes: int) -> None:
        super().__init__()
        first, second = config.channels
        self.conv1 = nn.Conv2d(1, first, 3)
        self.bn1 = nn.BatchNorm2d(first)
        self.conv2 = nn.Conv2d(first, second, 3)
        self.bn2 = nn.BatchNorm2d(second)
        self.dropout1 = nn.Dropout(config.conv_dropout)
        self.fc1 = nn.Linear(second * _POOLED_PIXELS, config.hidden)
        self.dropout2 = nn.Dropout(config.linear_dropout)
        self.fc2 = nn.Linear(config.hidden, classes)
        self._no_split_modules = [type(self.conv2).__name__, type(self.fc1).__name__]

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[1:] != _IMAGE:
            raise ShardwiseError(f"The MNIST network takes batches of 1x28x28 images, but got {tuple(images.shape)}.")
        x = self.bn1(self.conv1(images)).relu()
        x = F.max_pool2d(self.bn2(self.conv2(x)), 2).relu()
        x = self.fc1(self.dropout1(x).flatten(1)).relu()
        return self.fc2(self.dropout2(x))
