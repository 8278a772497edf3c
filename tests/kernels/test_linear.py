"""The route through oneDNN against torch's own products. Any processor can take it, though few gain."""

import pytest
import torch
from torch.nn import functional as F

from kernel_checks import assert_same_function, handwritten_steps, leaves
from shardwise.kernels import linear


@pytest.fixture(autouse=True)
def through_onednn(monkeypatch):
    monkeypatch.setattr(linear, "is_faster_and_exact", lambda: True)
    monkeypatch.setattr(linear, "SMALLEST_FAST_PRODUCT", 0)


@pytest.mark.parametrize("rows", [(1,), (3,), (40,), (9, 2)])
@pytest.mark.parametrize("has_bias", [True, False])
def test_linear_is_torchs(rows, has_bias):
    inputs = leaves((*rows, 5), (7, 5), (7,))[: 2 + has_bias]
    found = linear.linear(*inputs)
    assert handwritten_steps(found) == {"Linear"}
    assert found.is_contiguous()
    assert_same_function(found.add_(1), F.linear(*inputs) + 1, inputs)  # GraphCast adds to it in place


@pytest.mark.parametrize("widths", [(3, 8), (8, 3)])
def test_a_weights_gradient_is_the_same_either_way_round(widths):
    grad, rows = leaves(*((20, width) for width in widths))
    torch.testing.assert_close(linear.weight_grad(grad, rows), grad.T @ rows)


def test_the_global_precision_setting_is_left_alone():
    before = torch.backends.mkldnn.matmul.fp32_precision, torch.get_float32_matmul_precision()
    linear.linear(*leaves((2, 3), (4, 3))).sum().backward()
    with pytest.raises(RuntimeError), linear.fast_products(torch.ones(1)):
        torch.ones(2, 3) @ torch.ones(2, 3)
    assert (torch.backends.mkldnn.matmul.fp32_precision, torch.get_float32_matmul_precision()) == before
