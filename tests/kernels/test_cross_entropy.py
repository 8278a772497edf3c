"""The fused output layer, as a CPU and as a GPU compute it, against the plain form."""

from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from shardwise.kernels import cross_entropy, plain_kernels


@settings(max_examples=120, deadline=None, derandomize=True, database=None)
@given(
    rows=st.integers(1, 150),
    words=st.integers(1, 700),
    width=st.integers(1, 19),
    scale=st.sampled_from([0, 0.1, 3, 30, 1e3]),
    padded=st.sampled_from([0, 0.3, 1]),
    upstream=st.sampled_from([1, -0.25, 65536]),
    tile=st.sampled_from([1, 2**14, 2**22]),
    in_bits=st.booleans(),
)
def test_fused_loss_matches_the_plain_form(rows, words, width, scale, padded, upstream, tile, in_bits):
    torch.manual_seed(rows)
    hidden, table = (
        torch.randn(rows, width).tanh().requires_grad_(),
        (scale * torch.randn(words, width)).requires_grad_(),
    )
    targets = torch.randint(words, (rows,)).masked_fill(torch.rand(rows) < padded, -100)
    with patch.object(cross_entropy, "CPU_TILE", tile), nullcontext() if in_bits else plain_kernels():
        loss, scores = (
            cross_entropy.fused_loss(hidden, table, targets),
            cross_entropy.fused_log_probabilities(hidden, table, targets),
        )
    exact = cross_entropy.plain_loss(hidden.double(), table.double(), targets)
    rounding = 3e-6 * (1 + scale * width**0.5)  # of a float32 logit
    assert_close(loss, exact.float(), rtol=1e-5, atol=rounding)
    exact_scores = cross_entropy.plain_log_probabilities(hidden.double(), table.double(), targets)
    assert_close(scores, exact_scores.float(), rtol=1e-5, atol=rounding)
    found, expected = (torch.autograd.grad(upstream * value, (hidden, table)) for value in (loss, exact))
    for ours, theirs, size in zip(found, expected, (scale, 1), strict=True):
        assert_close(ours / upstream, theirs / upstream, rtol=1e-4, atol=rounding * size)


@pytest.mark.parametrize("logit", [-1e3, -90, -33, 33, 90, 1e3])
def test_logits_that_are_all_far_from_zero(logit):
    hidden = torch.ones(3, 1, requires_grad=True)
    table = torch.linspace(logit - 0.2, logit + 0.2, 200_000)[:, None].requires_grad_()
    targets = torch.tensor([0, 7, 199_999])
    loss, exact = (
        cross_entropy.fused_loss(hidden, table, targets),
        cross_entropy.plain_loss(hidden.double(), table.double(), targets),
    )
    assert_close(loss, exact.float(), rtol=0, atol=2e-4)
    assert_close(*(torch.autograd.grad(value, table) for value in (loss, exact)), rtol=1e-3, atol=0)
    assert_close(-cross_entropy.fused_log_probabilities(hidden, table, targets).mean(), loss, rtol=0, atol=2e-4)


def test_float16_products_keep_the_gradients_of_rare_words():
    hidden, table = torch.ones(512, 1), torch.tensor([[0.0], [-18.0]])
    targets, counted = torch.zeros(512, dtype=torch.int64), torch.ones(512)
    gradient = cross_entropy.gradients_by_softmax(hidden.half(), table.half(), targets, counted)[2]
    assert_close(gradient[1].float(), 512 * table[1].exp(), rtol=0.02, atol=0)
