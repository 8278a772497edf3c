"""The gradient norm that clipping uses."""

import pytest
import torch

from shardwise.kernels.norms import clip_gradients


def test_the_norm_of_a_large_gradient_is_exact():
    generator = torch.Generator().manual_seed(0)
    gradients = [torch.randn(33_278, 32, generator=generator) * 1e-4, torch.zeros(0), torch.ones(3)]
    gradients[0][:5] = 1
    exact = torch.cat([gradient.double().flatten() for gradient in gradients]).norm().item()
    assert clip_gradients(gradients, 0.25, are_shards=False).item() == pytest.approx(exact, rel=1e-6)
    assert gradients[2][0].item() == pytest.approx(0.25 / exact, rel=1e-6)
