"""The gradient norm that clipping uses."""

import pytest
import torch

from shardwise import Accelerator


def test_the_norm_of_a_large_gradient_is_exact():
    generator = torch.Generator().manual_seed(0)
    gradients = [torch.randn(33_278, 32, generator=generator) * 1e-4, torch.zeros(0), torch.ones(3)]
    gradients[0][:5] = 1
    exact = torch.cat([gradient.double().flatten() for gradient in gradients]).norm().item()
    parameters = [torch.nn.Parameter(torch.zeros_like(gradient)) for gradient in gradients]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    assert Accelerator(cpu=True).clip_grad_norm_(parameters, 0.25).item() == pytest.approx(exact, rel=1e-6)
    assert gradients[2][0].item() == pytest.approx(0.25 / exact, rel=1e-6)
