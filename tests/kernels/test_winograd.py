"""Winograd's convolution against torch's."""

import pytest
import torch
from torch.nn import functional as F

from shardwise.kernels import winograd
from shardwise.kernels.winograd import WinogradConv2d


@pytest.mark.parametrize(("height", "width", "padding"), [(10, 10, 0), (8, 8, 1), (7, 13, 1), (3, 9, 0), (1, 1, 1)])
@pytest.mark.parametrize("needs", [(True, True, True), (False, True, False), (True, False, True)])
def test_winograd_is_a_convolution(height, width, padding, needs, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(winograd, "_CHUNK_BYTES", 5000)  # several chunks, the last one short
    for dtype, tolerance in ((torch.float64, 1e-11), (torch.float32, 2e-4)):
        inputs = [torch.randn(shape, dtype=dtype) for shape in ((5, 3, height, width), (4, 3, 3, 3), (4,))]
        wanted = [tensor.requires_grad_() for tensor, needed in zip(inputs, needs, strict=True) if needed]
        fast, plain = winograd.convolve(*inputs, padding), F.conv2d(*inputs, padding=padding)
        grad = torch.randn_like(plain)
        results = [(y, *torch.autograd.grad(y, wanted, grad)) for y in (fast, plain)]
        torch.testing.assert_close(*results, rtol=0, atol=tolerance)


def test_winograd_is_left_where_it_would_be_slower():
    wide, narrow = WinogradConv2d(128, 128, 3, padding=1), WinogradConv2d(8, 8, 3, padding=1)
    assert not narrow.pays_for(torch.empty(64, 8, 32, 32))
    assert not any(wide.pays_for(torch.empty(n, 128, side, side)) for n, side in ((1, 8), (512, 2), (1, 256)))
