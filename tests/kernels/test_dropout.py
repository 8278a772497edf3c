"""The bulk dropout against the definition."""

import pytest
import torch
from torch.nn import functional as F

from shardwise.kernels import plain_kernels
from shardwise.kernels.dropout import FastDropout


@pytest.mark.parametrize("p", [0.1, 0.25, 0.5])
def test_dropout_keeps_its_share_and_follows_the_seed(p):
    torch.manual_seed(0)
    layer, x = FastDropout(p), torch.ones(333, 601, requires_grad=True)
    y = layer(x)
    y.sum().backward()
    assert (y == 0).float().mean().item() == pytest.approx(p, abs=0.005)
    assert y.unique().tolist() == pytest.approx([0, 1 / (1 - p)], rel=1e-4)
    assert torch.equal(x.grad, y)
    assert not torch.equal(layer(x), y)
    torch.manual_seed(0)
    assert torch.equal(layer(x), y)
    assert torch.equal(layer.eval()(x), x)


def test_the_plain_form_draws_torchs_mask():
    x = torch.ones(500)
    torch.manual_seed(0)
    expected = F.dropout(x, 0.25)
    torch.manual_seed(0)
    with plain_kernels():
        assert torch.equal(FastDropout(0.25)(x), expected)
