"""3x3 convolutions by Winograd's F(4x4, 3x3), in a quarter of the multiplications that torch's CPU kernels take.

An image is cut into overlapping 6x6 tiles. In the transformed space the convolution is one matrix product over channels
for each of a tile's 36 entries, and the transforms are matrix products too.
"""

from functools import cache, lru_cache
from math import ceil
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from shardwise.models.onednn import fast_products

# The textbook's points, 0, 1, -1, 2 and -2, leave more rounding error.
_POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)
_CHUNK_BYTES = 2 * 2**20


def count_tiles(height: int, width: int) -> int:
    """Of an output image."""
    return ceil(height / 4) * ceil(width / 4)


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, padding: int) -> Tensor:
    """`F.conv2d` with a 3x3 kernel and a stride of 1, on a CPU. The result is channels-last."""
    return _Convolve.apply(x, weight, bias, padding, torch.is_grad_enabled() and weight.requires_grad)


@cache
def _transforms(dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Of a flattened tile (36x36), of a flattened kernel (36x9), and back to a flattened output tile (16x36)."""

    def evaluation(terms: int) -> Tensor:
        rows = [[point**power for power in range(terms)] for point in _POINTS]
        at_infinity = [0.0] * (terms - 1) + [1.0]
        return torch.tensor([*rows, at_infinity], dtype=torch.float64, device="cpu")

    matrices = (evaluation(6).inverse().T.contiguous(), evaluation(3), evaluation(4).T.contiguous())
    return tuple(torch.kron(matrix, matrix).to(dtype) for matrix in matrices)


def _transform(matrix: Tensor, tiles: Tensor) -> Tensor:
    return (matrix.contiguous() @ tiles.flatten(1)).view(-1, *tiles.shape[1:])


def _transform_kernels(kernels: Tensor) -> Tensor:
    """From (a, b, 3, 3) to (36, a, b)."""
    return (_transforms(kernels.dtype)[1] @ kernels.reshape(-1, 9).T).view(36, *kernels.shape[:2])


class _Tiling:
    """Moves pixels between NHWC images and squares at every fourth pixel, shaped (entries, tiles, channels).

    An embedding bag is torch's fastest copy of short rows. It also sums overlaps, and an empty bag is the padding.
    """

    def __init__(self, images: int, height: int, width: int, side: int, padding: int) -> None:
        self._entries = side * side
        rows, columns = (4 * ceil((n + 2 * padding - side + 4) / 4) + side - 4 for n in (height, width))
        numbers = torch.arange(images * height * width, dtype=torch.int32, device="cpu").view(images, height, width)
        padded = F.pad(numbers, (padding, columns - width - padding, padding, rows - height - padding), value=-1)
        pixels = padded.unfold(1, side, 4).unfold(2, side, 4).permute(3, 4, 0, 1, 2).flatten()
        inside = pixels >= 0
        self._pixels, self._entry_starts = pixels[inside], _starts(inside)
        self._places = inside.nonzero()[self._pixels.argsort(stable=True), 0].int()
        self._pixel_starts = _starts(self._pixels.bincount())

    def cut(self, images: Tensor) -> Tensor:
        rows = _sum_bags(images.flatten(0, 2), self._pixels, self._entry_starts)
        return rows.view(self._entries, -1, images.shape[3])

    def join(self, tiles: Tensor, images: Tensor) -> None:
        rows, pixels = tiles.flatten(0, 1), images.view(-1, images.shape[3])
        if len(self._places) == len(pixels):
            torch.index_select(rows, 0, self._places, out=pixels)
        else:
            pixels.copy_(_sum_bags(rows, self._places, self._pixel_starts))


_tiling = lru_cache(maxsize=256)(_Tiling)


def _starts(sizes: Tensor) -> Tensor:
    return F.pad(sizes.cumsum(0), (1, 0)).int()


def _sum_bags(rows: Tensor, members: Tensor, starts: Tensor) -> Tensor:
    return torch.embedding_bag(rows.detach(), members, starts, include_last_offset=True)[0]


def _chunks(batch: Tensor, size: int) -> tuple[Tensor, ...]:
    return batch.permute(0, 2, 3, 1).contiguous().split(size)


def _chunk_size(y: Tensor, kernels: Tensor) -> int:
    """Few enough images to stay in the cache, yet enough to be worth reading the kernels for."""
    budget = max(_CHUNK_BYTES * torch.get_num_threads(), kernels.nbytes)
    image_bytes = count_tiles(*y.shape[2:]) * 36 * max(kernels.shape[1:]) * kernels.itemsize
    return ceil(len(y) / ceil(len(y) * image_bytes / budget))


def _new_channels_last(like: Tensor, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, padding: int, keeps_tiles: bool) -> Tensor:
        y = _new_channels_last(x, len(x), len(weight), *(side + 2 * padding - 2 for side in x.shape[2:]))
        into, _, back = _transforms(x.dtype)
        kept = []
        with fast_products(x.device):
            kernels = _transform_kernels(weight).mT
            size = _chunk_size(y, kernels)
            for images, results in zip(_chunks(x, size), _chunks(y, size), strict=True):
                tiles = _transform(into, _tiling(*images.shape[:3], 6, padding).cut(images))
                _tiling(*results.shape[:3], 4, 0).join(_transform(back, tiles.bmm(kernels)), results)
                if bias is not None:
                    results.add_(bias)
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
        into, of_kernel, back = _transforms(grad.dtype)
        grad_x = _new_channels_last(grad, *shape) if ctx.needs_input_grad[0] else None
        grad_bias = grad.new_zeros(len(weight)) if ctx.needs_input_grad[2] else None
        grad_kernels = grad_weight = None
        with fast_products(grad.device):
            kernels = _transform_kernels(weight)
            for number, results in enumerate(_chunks(grad, size)):
                tiles = _transform(back.T, _tiling(*results.shape[:3], 4, 0).cut(results))
                if grad_bias is not None:
                    grad_bias += results.flatten(0, 2).sum(0)
                if kept:
                    part = tiles.mT.bmm(kept[number])
                    grad_kernels = part if grad_kernels is None else grad_kernels.add_(part)
                if grad_x is not None:
                    images = grad_x.permute(0, 2, 3, 1).narrow(0, number * size, len(results))
                    _tiling(*images.shape[:3], 6, padding).join(_transform(into.T, tiles.bmm(kernels)), images)
            if grad_kernels is not None:
                grad_weight = _transform(of_kernel.T, grad_kernels).permute(1, 2, 0).contiguous().view(weight.shape)
        return grad_x, grad_weight, grad_bias, None, None
