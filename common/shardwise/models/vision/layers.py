"""torch's layers with faster routes on a CPU. Elsewhere, and wherever a route would not pay, they are torch's own."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from shardwise.kernels.dispatch import use_tuned
from shardwise.models.onednn import fast_products, is_faster_and_exact
from shardwise.models.vision import winograd

_DRAWS = 2**16
_HAS_FAST_BAGS = "fbgemm" in torch.backends.quantized.supported_engines
_HAS_NARROW_VECTORS = torch.backends.cpu.get_cpu_capability() == "AVX2"
_MOST_TILES = 1024  # of one image, the smallest piece that is worked on: a larger one leaves the cache


def _is_eager_on_cpu(x: Tensor) -> bool:
    return use_tuned(x)


def _is_float32_on_cpu(x: Tensor, weight: Tensor) -> bool:
    return _is_eager_on_cpu(x) and x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


class WinogradConv2d(nn.Conv2d):
    """For the convolutions that `suits` accepts."""

    @staticmethod
    def suits(layer: nn.Conv2d) -> bool:
        shape = (layer.kernel_size, layer.stride, layer.dilation, layer.groups, layer.padding_mode)
        return shape == ((3, 3), (1, 1), (1, 1), 1, "zeros") and layer.padding in ((0, 0), (1, 1))

    def forward(self, x: Tensor) -> Tensor:
        if _is_float32_on_cpu(x, self.weight) and x.ndim == 4 and self.pays_for(x):
            return winograd.convolve(x, self.weight, self.bias, int(self.padding[0]))
        return super().forward(x)

    def pays_for(self, x: Tensor) -> bool:
        """The transforms of images pay only among many channels, and those of kernels only over many full tiles."""
        height, width = (side + 2 * int(self.padding[0]) - 2 for side in x.shape[2:])
        tiles = winograd.count_tiles(height, width)
        channels_per_transform = self.in_channels * self.out_channels / (self.in_channels + self.out_channels)
        trains = torch.is_grad_enabled() and self.weight.requires_grad  # the weight's gradient gains the most
        threads = torch.get_num_threads()  # the transforms wait on memory, so the direct kernel gains more from threads
        fewest_tiles = max(256, self.out_channels / 2)
        if trains and _HAS_NARROW_VECTORS and channels_per_transform >= 32 * max(2, threads):
            fewest_tiles /= 4  # narrow vectors slow the direct kernel more than they do the transforms
        return (
            _HAS_FAST_BAGS
            and channels_per_transform >= (10 * max(2, threads) if trains else 32 * threads)
            and len(x) * tiles >= fewest_tiles
            and height * width >= 0.75 * 16 * tiles
            and tiles <= _MOST_TILES
        )


class GreyConv2d(nn.Conv2d):
    """An unpadded 3x3 convolution of one channel. That is too few for the direct kernel to vectorise well."""

    def __init__(self, channels: int) -> None:
        super().__init__(1, channels, 3)

    def forward(self, x: Tensor) -> Tensor:
        if _is_float32_on_cpu(x, self.weight) and x.ndim == 4 and not x.requires_grad:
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
        y = winograd.new_channels_last(x, images, len(weight), height, width)
        with fast_products(x.device):
            torch.mm(patches.T, torch.cat([weight.flatten(1).T, bias[None]]), out=y.permute(0, 2, 3, 1).flatten(0, 2))
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, Tensor]:
        with fast_products(grad.device):
            sums = ctx.saved_tensors[0] @ grad.permute(0, 2, 3, 1).flatten(0, 2)
        return None, sums[:9].T.contiguous().view(-1, 1, 3, 3), sums[9]


class FastLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        if _is_float32_on_cpu(x, self.weight) and x.ndim == 2 and is_faster_and_exact():
            return _Affine.apply(x, self.weight, self.bias)
        return super().forward(x)


class _Affine(torch.autograd.Function):
    """Autograd's own backward pass would run outside `fast_products`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        with fast_products(x.device):
            return weight.mm(x.T).T.contiguous().add(bias)  # oneDNN repacks the second factor, so that is the small one

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        with fast_products(x.device):
            return grad @ weight, grad.T @ x, grad.sum(0)


class FastDropout(nn.Dropout):
    """torch's spends 64 random bits on each value, one value at a time. This spends 16, and rounds p to suit."""

    def forward(self, x: Tensor) -> Tensor:
        dropped = round(self.p * _DRAWS)
        if not (self.training and 0 < dropped < _DRAWS and _is_eager_on_cpu(x)):
            return super().forward(x)
        bits = np.random.SFC64(int(torch.randint(2**62, (), device="cpu")))  # so torch's state alone decides the mask
        draws = torch.from_numpy(bits.random_raw((x.numel() + 3) // 4).view(np.int16))[: x.numel()].view(x.shape)
        return x * draws.ge_(dropped - _DRAWS // 2).to(x.dtype).mul_(_DRAWS / (_DRAWS - dropped))


def flatten(x: Tensor) -> Tensor:
    """`x.flatten(1)`, whose gradient comes back channels-last. Else the layers before it would convert much more."""
    return _Flatten.apply(x) if _is_eager_on_cpu(x) else x.flatten(1)


class _Flatten(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.shape = x.shape
        return x.flatten(1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad.reshape(ctx.shape).contiguous(memory_format=torch.channels_last)
