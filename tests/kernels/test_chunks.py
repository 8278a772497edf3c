"""A function of rows in recomputed chunks, against the whole."""

import pytest

from kernel_checks import assert_same_function, leaves
from shardwise.kernels.chunks import in_chunks


@pytest.mark.parametrize("chunks", [1, 3, 20])
def test_chunks_give_the_whole(chunks):
    *rows, weight = inputs = leaves((11, 2, 4), (11, 1, 4), (4, 4))

    def function(first, second):
        return (first @ weight).tanh() * second

    assert_same_function(in_chunks(function, chunks, *rows), function(*rows), inputs)
