"""The products in real numbers against their plain, complex forms."""

import math

import pytest

from kernel_checks import assert_same_function, leaves
from shardwise.kernels.spectral_product import dense_product, plain_dense_product, plain_tucker_product, tucker_product

pytestmark = pytest.mark.parametrize("modes", [(5,), (4, 3), (2, 4, 3)])


def test_the_dense_product(modes):
    inputs = leaves((2, *modes, 3, 7), (math.prod(modes) * 2 * 7, 7))
    assert_same_function(dense_product(*inputs), plain_dense_product(*inputs), inputs)


def test_the_tucker_product(modes):
    core = (2 * math.prod(count - 1 for count in modes) * 4, 5)
    inputs = leaves((2, *modes, 3, 7), core, (7, 5, 2), (7, 4, 2), *((count, count - 1, 2) for count in modes))
    arguments = *inputs[:4], inputs[4:]
    assert_same_function(tucker_product(*arguments), plain_tucker_product(*arguments), inputs)
