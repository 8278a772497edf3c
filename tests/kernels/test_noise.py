"""Masks and noise from coordinates, held against the distributions that they stand for."""

import pytest
import torch
from scipy import stats

from shardwise.kernels.noise import keep_mask, random_bits

CPU = torch.device("cpu")


def masks(keep, *shape, key=1):
    return keep_mask(key, [range(size) for size in shape], keep, CPU)


@pytest.mark.parametrize("shape", [(400_000,), (500, 800), (8, 5, 100, 100), (2,) * 18])
@pytest.mark.parametrize("keep", [0.001, 0.5, 0.9])
def test_the_rate_is_binomial(shape, keep):
    mask = masks(keep, *shape)
    assert stats.binomtest(int(mask.sum()), mask.numel(), keep).pvalue > 1e-4


def test_certain_outcomes():
    assert masks(1.0, 1000, 1000).all()
    assert not masks(0.0, 1000, 1000).any()


@pytest.mark.parametrize("keep", [0.5, 0.9])
def test_rows_columns_and_keys_are_uncorrelated(keep):
    mask = masks(keep, 200, 10_000)
    of_keys = torch.stack([masks(keep, 100, 100, key=key).flatten() for key in range(200)])
    for vectors in (mask, masks(keep, 10_000, 200).T, of_keys):
        scores = torch.corrcoef(vectors.double())[tuple(torch.triu_indices(200, 200, 1))] * 100
        assert abs(scores.mean()) < 0.03
        assert abs(scores.std() - 1) < 0.03
        assert scores.abs().max() < 5.5


def test_all_patterns_of_a_small_box_are_equally_likely():
    """A product of one number per axis would show its structure here, if anywhere."""
    boxes = masks(0.5, 100, 100, 100).view(50, 2, 50, 2, 50, 2).permute(0, 2, 4, 1, 3, 5).reshape(-1, 8)
    assert stats.chisquare((boxes << torch.arange(8)).sum(1).bincount(minlength=256)).pvalue > 1e-4


def test_bits_are_uniform_at_both_ends():
    bits = random_bits(3, [range(300), range(1000)], 63, CPU).flatten()
    for byte in (bits >> 55, bits & 255, bits[::2] >> 59 << 4 | bits[1::2] >> 59):
        assert stats.chisquare(byte.bincount(minlength=256)).pvalue > 1e-4


def test_a_slice_is_drawn_without_the_rest():
    part = keep_mask(1, [range(3, 5), range(6), range(2, 30)], 0.5, CPU)
    assert torch.equal(part, masks(0.5, 9, 8, 40)[3:5, :6, 2:30])


@pytest.mark.gpu
def test_a_gpu_draws_the_same():
    axes, gpu = [range(3, 9), range(50), range(70)], torch.device("cuda")
    assert torch.equal(keep_mask(1, axes, 0.7, gpu).cpu(), keep_mask(1, axes, 0.7, CPU))
    assert torch.equal(random_bits(1, axes, 52, gpu).cpu(), random_bits(1, axes, 52, CPU))
