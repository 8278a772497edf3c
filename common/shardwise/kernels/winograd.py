"""3x3 convolutions by Winograd's F(4x4, 3x3), in a quarter of the multiplications that torch's CPU kernels take.

An image is cut into overlapping 6x6 tiles. In the transformed space the convolution is one matrix product over channels
for each of a tile's 36 entries, and the transforms are sparse matrices that mix whole pixels.
"""

from functools import cache, lru_cache
from math import ceil
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from shardwise.kernels.dispatch import use_tuned_float32
from shardwise.kernels.linear import fast_products

# The textbook's points, 0, 1, -1, 2 and -2, leave more rounding error.
_POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)
_CHUNK_BYTES = 2 * 2**20
_MOST_TILES = 1024  # of one image, the smallest piece that is worked on: a larger one leaves the cache
_HAS_FAST_BAGS = "fbgemm" in torch.backends.quantized.supported_engines
_HAS_NARROW_VECTORS = torch.backends.cpu.get_cpu_capability() == "AVX2"


class WinogradConv2d(nn.Conv2d):
    """`nn.Conv2d`, by Winograd's method where that is faster, for the layers that `suits` accepts."""

    @staticmethod
    def suits(layer: nn.Conv2d) -> bool:
        shape = (layer.kernel_size, layer.stride, layer.dilation, layer.groups, layer.padding_mode)
        return shape == ((3, 3), (1, 1), (1, 1), 1, "zeros") and layer.padding in ((0, 0), (1, 1))

    def forward(self, x: Tensor) -> Tensor:
        if use_tuned_float32(x, self.weight) and x.ndim == 4 and self.pays_for(x):
            return convolve(x, self.weight, self.bias, int(self.padding[0]))
        return super().forward(x)

    def pays_for(self, x: Tensor) -> bool:
        """Return whether the transforms cost less than they save, which takes many channels and many full tiles."""
        height, width = (side + 2 * int(self.padding[0]) - 2 for side in x.shape[2:])
        tiles = _count_tiles(height, width)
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


def _count_tiles(height: int, width: int) -> int:
    return ceil(height / 4) * ceil(width / 4)


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, padding: int) -> Tensor:
    """Return `F.conv2d` with a 3x3 kernel and a stride of 1, on a CPU. The result is channels-last."""
    return _Convolve.apply(x, weight, bias, padding, torch.is_grad_enabled() and weight.requires_grad)


@cache
def _transforms(dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Return the matrices that transform a tile (36x36) and a kernel (36x9), and give an output tile (16x36)."""

    def evaluation(terms: int) -> Tensor:
        rows = [[point**power for power in range(terms)] for point in _POINTS]
        at_infinity = [0.0] * (terms - 1) + [1.0]
        return torch.tensor([*rows, at_infinity], dtype=torch.float64, device="cpu")

    matrices = (evaluation(6).inverse().T.contiguous(), evaluation(3), evaluation(4).T.contiguous())
    exact = (matrix.where(matrix.abs() > 1e-12, 0) for matrix in matrices)  # the inverse's zeros carry rounding
    return tuple(torch.kron(matrix, matrix).to(dtype) for matrix in exact)


def _transform_kernels(kernels: Tensor) -> Tensor:
    """Map (a, b, 3, 3) to (36, a, b)."""
    return (_transforms(kernels.dtype)[1] @ kernels.reshape(-1, 9).T).view(36, *kernels.shape[:2])


class _SparseMatrix:
    """Multiplies through an embedding bag, whose kernel keeps a row's sum in registers. torch.sparse is far slower."""

    def __init__(self, rows: Tensor, columns: Tensor, values: Tensor, height: int) -> None:
        order = rows.argsort(stable=True)
        self._columns, self._values = columns[order].int(), values[order]
        self._starts = F.pad(rows.bincount(minlength=height).cumsum(0), (1, 0)).int()

    def __matmul__(self, dense: Tensor) -> Tensor:
        return torch.embedding_bag(
            dense.detach(), self._columns, self._starts, per_sample_weights=self._values, include_last_offset=True
        )[0]


class _Tiling:
    """The linear map from NHWC images to their transformed tiles, shaped (36, tiles, channels), and its transpose.

    Inputs have tiles of side 6, and outputs of side 4. Padding and overhang are terms that the map leaves out.
    """

    def __init__(self, shape: torch.Size, side: int, padding: int, dtype: torch.dtype) -> None:
        self._shape = shape
        below, right = (padding + (side - n - 2 * padding) % 4 for n in shape[1:])
        numbers = torch.arange(shape.numel(), device="cpu").view(shape)
        padded = F.pad(numbers, (padding, right, padding, below), value=-1)
        squares = padded.unfold(1, side, 4).unfold(2, side, 4).reshape(-1, side * side).T
        tiles = squares.shape[1]
        slots = tiles | 1  # an even count can put all 36 entries of a tile in one set of the cache
        matrix = _transforms(dtype)[0] if side == 6 else _transforms(dtype)[2].T
        entries, places = matrix.nonzero().T
        inside = squares[places] >= 0
        pixels = squares[places][inside]
        rows = (entries[:, None] * slots + torch.arange(tiles, device="cpu"))[inside]
        values = matrix[entries, places, None].expand_as(inside)[inside]
        self._cut = _SparseMatrix(rows, pixels, values, 36 * slots)
        self._join = _SparseMatrix(pixels, rows, values, shape.numel())

    def cut(self, images: Tensor) -> Tensor:
        return (self._cut @ images.flatten(0, 2)).unflatten(0, (36, -1))

    def join(self, tiles: Tensor) -> Tensor:
        return (self._join @ tiles.flatten(0, 1)).unflatten(0, self._shape)


_cached_tiling = lru_cache(maxsize=64)(_Tiling)


def _input_tiling(images: Tensor, padding: int) -> _Tiling:
    return _cached_tiling(images.shape[:3], 6, padding, images.dtype)


def _output_tiling(images: Tensor) -> _Tiling:
    return _cached_tiling(images.shape[:3], 4, 0, images.dtype)


def _chunks(batch: Tensor, size: int) -> tuple[Tensor, ...]:
    return batch.permute(0, 2, 3, 1).contiguous().split(size)


def _chunk_size(y: Tensor, kernels: Tensor) -> int:
    """Return a number of images few enough to stay in the cache, yet enough to be worth reading the kernels for."""
    budget = max(_CHUNK_BYTES * torch.get_num_threads(), kernels.nbytes)
    image_bytes = _count_tiles(*y.shape[2:]) * 36 * max(kernels.shape[1:]) * kernels.itemsize
    return ceil(len(y) / ceil(len(y) * image_bytes / budget))


def _new_channels_last(like: Tensor, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, padding: int, keeps_tiles: bool) -> Tensor:
        y = _new_channels_last(x, len(x), len(weight), *(side + 2 * padding - 2 for side in x.shape[2:]))
        kept = []
        with fast_products(x):
            kernels = _transform_kernels(weight).mT
            size = _chunk_size(y, kernels)
            for images, results in zip(_chunks(x, size), _chunks(y, size), strict=True):
                tiles = _input_tiling(images, padding).cut(images)
                sums = _output_tiling(results).join(tiles.bmm(kernels))
                if bias is None:
                    results.copy_(sums)
                else:
                    torch.add(sums, bias, out=results)
                if keeps_tiles:
                    kept.append(tiles)
        # Not the transformed kernels, which a sharded model would then hold whole.
        ctx.save_for_backward(weight, *kept)
        ctx.layout = x.shape, size, padding
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, *kept = ctx.saved_tensors
        shape, size, padding = ctx.layout
        grad_x = _new_channels_last(grad, *shape) if ctx.needs_input_grad[0] else None
        grad_bias = grad.new_zeros(len(weight)) if ctx.needs_input_grad[2] else None
        grad_kernels = grad_weight = None
        with fast_products(grad):
            kernels = _transform_kernels(weight)
            for number, results in enumerate(_chunks(grad, size)):
                tiles = _output_tiling(results).cut(results)
                if grad_bias is not None:
                    grad_bias += results.flatten(0, 2).sum(0)
                if kept:
                    part = kept[number].mT.bmm(tiles)
                    grad_kernels = part if grad_kernels is None else grad_kernels.add_(part)
                if grad_x is not None:
                    images = grad_x.permute(0, 2, 3, 1).narrow(0, number * size, len(results))
                    images.copy_(_input_tiling(images, padding).join(tiles.bmm(kernels)))
            if grad_kernels is not None:
                taps = _transforms(grad.dtype)[1].T @ grad_kernels.flatten(1)
                grad_weight = taps.view(3, 3, -1, len(weight)).permute(3, 2, 0, 1).contiguous()
        return grad_x, grad_weight, grad_bias, None, None
