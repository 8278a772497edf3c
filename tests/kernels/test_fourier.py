"""The truncated transforms, as matrices and as FFTs, against torch's full ones."""

import pytest
import torch

from kernel_checks import assert_same_function, leaves
from shardwise.kernels import fourier

pytestmark = pytest.mark.parametrize(
    ("grid", "modes"), [((9,), (3,)), ((8,), (5,)), ((8, 8), (8, 5)), ((7, 6), (4, 2)), ((5, 4, 7), (3, 4, 4))]
)


@pytest.fixture(autouse=True, params=[0, fourier.MAX_MATRIX_MODES], ids=["fft", "matrices"])
def transform(request, monkeypatch):
    monkeypatch.setattr(fourier, "MAX_MATRIX_MODES", request.param)


def kept(modes, shift=0):
    """Index a full spectrum by the frequencies around zero, and by the first ones of the halved axis."""
    lines = [*(torch.arange(count) - count // 2 - shift for count in modes[:-1]), torch.arange(modes[-1])]
    return torch.meshgrid(*lines, indexing="ij")


def test_a_spectrum_is_a_part_of_rfftn(grid, modes):
    (field,) = leaves((*grid, 2, 3))
    full = torch.fft.rfftn(field, dim=tuple(range(len(grid))), norm="forward")
    expected = torch.view_as_real(full[kept(modes)]).movedim(-1, 0)
    assert_same_function(fourier.to_spectrum(field, modes), expected, [field])


@pytest.mark.parametrize("shift", [0, 1])
def test_a_field_is_irfftn_of_the_padded_spectrum(grid, modes, shift):
    (spectrum,) = leaves((2, *modes, 2, 3))
    full = torch.zeros(*grid[:-1], grid[-1] // 2 + 1, 2, 3, dtype=torch.cfloat)
    full[kept(modes, shift)] = torch.complex(*spectrum)
    expected = torch.fft.irfftn(full, grid, dim=tuple(range(len(grid))), norm="forward")
    assert_same_function(fourier.to_field(spectrum, grid, [shift] * (len(grid) - 1) + [0]), expected, [spectrum])
