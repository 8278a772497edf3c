"""Each mode of a spectrum times its own complex matrix, in real numbers.

Weights hold (*modes, 2, out, in), and rows are (mode and batch, part and channel). One batched product gives all four
products of a real or imaginary part with another, and two sums join them.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from shardwise.models.onednn import fast_products


def dense_product(spectrum: Tensor, weights: Tensor) -> Tensor:
    """Mix the channels of a (2, *modes, batch, channels) spectrum, in the precision of that spectrum."""
    return _DenseProduct.apply(spectrum, weights)


def as_rows(spectrum: Tensor) -> Tensor:
    return spectrum.movedim(0, -2).reshape(-1, 2 * spectrum.shape[-1])


def as_spectrum(rows: Tensor, shape: Sequence[int]) -> Tensor:
    return rows.view(*shape[1:-1], 2, shape[-1]).movedim(-2, 0)


def multiply_modes(rows: Tensor, weights: Tensor, modes: Sequence[int]) -> Tensor:
    rows, weights = _by_mode(rows, weights, modes)
    products = torch.bmm(rows, weights.mT).view(-1, 4, weights.shape[1] // 2)
    re_re, re_im, im_re, im_im = products.unbind(1)
    if torch.compiler.is_compiling():  # it does not take strided outputs
        return torch.cat([re_re - im_im, re_im + im_re], dim=1)
    result = products.new_empty(len(products), weights.shape[1])
    real, imaginary = result.chunk(2, dim=1)
    torch.sub(re_re, im_im, out=real)
    torch.add(re_im, im_re, out=imaginary)
    return result


def multiply_modes_backward(grad: Tensor, rows: Tensor, weights: Tensor, modes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The gradients of `rows` and of `weights`, the latter as (mode, part and out, in)."""
    rows_by_mode, weights = _by_mode(rows, weights, modes)
    real, imaginary = grad.chunk(2, dim=1)
    grad = torch.cat([grad, imaginary, -real], dim=1).view(*rows_by_mode.shape[:2], weights.shape[1])
    return torch.bmm(grad, weights).view(rows.shape), torch.bmm(grad.mT, rows_by_mode)


def _by_mode(rows: Tensor, weights: Tensor, modes: Sequence[int]) -> tuple[Tensor, Tensor]:
    count, channels = math.prod(modes), rows.shape[1] // 2
    return rows.reshape(count, -1, channels), weights.reshape(count, -1, channels).to(rows.dtype)


class _DenseProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, spectrum: Tensor, weights: Tensor) -> Tensor:
        rows = as_rows(spectrum)
        # The parameter itself is saved: a view or a cast copy would stay in memory after ZeRO-3 has released it.
        ctx.save_for_backward(rows, weights)
        with fast_products(rows.device):
            return as_spectrum(multiply_modes(rows, weights, spectrum.shape[1:-2]), spectrum.shape)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        rows, weights = ctx.saved_tensors
        with fast_products(rows.device):
            rows_grad, weights_grad = multiply_modes_backward(as_rows(grad), rows, weights, grad.shape[1:-2])
        return as_spectrum(rows_grad, grad.shape), weights_grad.view(weights.shape)
