"""torch's layers with faster routes on a CPU. Elsewhere, and wherever a route would not pay, they are torch's own."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from shardwise.models.mnist import winograd
from shardwise.models.onednn import fast_products, is_faster_and_exact

_DRAWS = 2**16


def _is_eager_on_cpu(x: Tensor) -> bool:
    return x.is_cpu and not torch.compiler.is_compiling() and not torch.jit.is_tracing()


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
        return (
            channels_per_transform >= (20 if trains else 64)
            and len(x) * tiles >= max(256, self.out_channels / 2)
            and height * width >= 0.75 * 16 * tiles
        )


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
            return x.mm(weight.T).add_(bias)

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
        words = x.new_empty((x.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
        draws = words.view(torch.int16)[: x.numel()].view(x.shape)
        return x * draws.ge_(dropped - _DRAWS // 2).to(x.dtype).mul_(_DRAWS / (_DRAWS - dropped))
