"""The LSTM block against nn.LSTM."""

import pytest
import torch
from torch import nn

from kernel_checks import assert_same_function, leaves
from shardwise.kernels.recurrence import Recurrence


# The least dropout drops nothing, but has the layers run one at a time.
@pytest.mark.parametrize(("layers", "dropout"), [(1, 0.5), (3, 0.0), (3, 1e-12)])
def test_the_block_is_torchs_lstm(layers, dropout):
    torch.manual_seed(0)
    block, (x, state) = Recurrence(5, layers, dropout), leaves((2, 6, 5), (2, 2, layers, 5))
    found, new_state = block(x, state)
    expected, last = nn.LSTM.forward(block, x, tuple(part.contiguous() for part in state.permute(1, 2, 0, 3)))
    assert_same_function(found, expected, [x, *block.parameters()])
    torch.testing.assert_close(new_state, torch.stack(last).permute(2, 0, 1, 3))
