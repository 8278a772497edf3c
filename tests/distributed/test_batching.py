"""How a global batch is cut into micro-batches."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from properties import quick
from shardwise.distributed.batching import BatchPlan


@quick
@given(st.integers(1, 40), st.integers(1, 9), st.integers(1, 12))
def test_micro_batches_make_up_the_batch_once(samples, processes, limit):
    batch = list(range(100, 100 + samples))
    by_rank = [list(BatchPlan(40, processes, limit, True).cut(batch, rank)) for rank in range(processes)]
    in_order = [micro for round_ in zip(*by_rank, strict=True) for micro in round_]
    assert [index for micro in in_order for index in micro.indices[: micro.samples]] == batch
    assert sum(micro.share for micro in in_order) == pytest.approx(1)
    assert all(1 <= len(micro.indices) <= limit for micro in in_order)
    assert all([m.is_last for m in micros] == [False] * (len(micros) - 1) + [True] for micros in by_rank)
