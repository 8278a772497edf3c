"""The replacements for torch's image layers against those layers."""

import copy

import pytest
import torch
from torch import nn

from kernel_checks import assert_same_function, leaves
from shardwise.kernels.image_layers import GlobalAveragePool, NarrowShortcut, flatten, use_fast_layers


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
@pytest.mark.parametrize(
    ("stock", "kind"),
    [
        (nn.Conv2d(6, 4, 1, stride=2), NarrowShortcut),
        (nn.Conv2d(6, 4, 1, stride=(3, 2), groups=2, bias=False), NarrowShortcut),
        (nn.AdaptiveAvgPool2d(1), GlobalAveragePool),
    ],
)
def test_a_replaced_layer_is_the_stock_one(stock, kind, layout):
    (x,), layer = leaves((2, 6, 7, 8)), copy.copy(stock)  # with the same parameters
    use_fast_layers(layer)
    assert type(layer) is kind
    assert_same_function(layer(x.contiguous(memory_format=layout)), stock(x), [x, *stock.parameters()])


def test_flatten_gives_a_channels_last_gradient():
    (x,) = leaves((2, 6, 7, 8))
    assert_same_function(flatten(x), x.flatten(1), [x])
    (grad,) = torch.autograd.grad(flatten(x).square().sum(), x)
    assert grad.is_contiguous(memory_format=torch.channels_last)
