"""The tiled pointwise layers against their plain forms."""

import pytest

from kernel_checks import assert_same_function, handwritten_steps, leaves
from shardwise.kernels import plain_kernels, pointwise

MLP = (4, 7), (4,), (7, 4), (7,)


@pytest.fixture(autouse=True, params=[100, pointwise.TILE_NUMBERS_PER_THREAD], ids=["uneven tiles", "one tile"])
def tiles(request, monkeypatch):
    monkeypatch.setattr(pointwise, "TILE_NUMBERS_PER_THREAD", request.param)


def assert_as_plain(compute, inputs):
    tiled = compute()
    with plain_kernels():
        plain = compute()
    assert handwritten_steps(tiled) and not handwritten_steps(plain)
    assert_same_function(tiled, plain, inputs)


def test_the_mlp():
    points, *weights = inputs = leaves((61, 7), *MLP)
    assert_as_plain(lambda: pointwise.mlp(points, weights), inputs)


@pytest.mark.parametrize("activate", [True, False])
def test_the_rest_of_a_fourier_layer(activate):
    points, convolved, *weights = inputs = leaves((61, 7), (61, 7), (7, 7), (7,), (7,), *MLP)
    assert_as_plain(lambda: pointwise.finish_layer(points, convolved, weights, activate, 0.0), inputs)
