"""Tensors and registered state come back from a checkpoint as they went in."""

import math
import tempfile
from collections import Counter
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from properties import quick
from shardwise import ShardwiseError
from shardwise.checkpoints.model_file import export_model
from shardwise.checkpoints.registered import decode, encode
from shardwise.checkpoints.store import Checkpoint
from shardwise.checkpoints.tensors import TensorReader, TensorWriter, merge_indexes


def divisions(length):
    return st.lists(st.integers(0, length), max_size=4).map(lambda cuts: list(pairwise([0, *sorted(cuts), length])))


@quick
@given(
    st.lists(st.integers(0, 5), max_size=4),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.uint8, torch.bool]),
    st.data(),
)
def test_any_division_reads_what_any_other_wrote(shape, dtype, data):
    whole = torch.arange(math.prod(shape)).to(dtype)
    with tempfile.TemporaryDirectory() as name:
        folder, indexes = Path(name), []
        for rank, (start, end) in enumerate(data.draw(divisions(len(whole)))):
            writer = TensorWriter(folder, rank, file_bytes=128)
            writer.add("model/w", whole[start:end], shape, start)
            writer.flush()
            indexes.append(writer.index)
        reader = TensorReader(folder, merge_indexes(indexes))
        for start, end in data.draw(divisions(len(whole))):
            strided = torch.empty(end - start, 2, dtype=dtype)[:, 0]
            reader.fill(strided, "model/w", start)
            assert torch.equal(strided, whole[start:end])
        export_model(Checkpoint(folder, {"tensors": reader.index, "aliases": {"tied": "w"}}), folder / "model", {})
        torch.testing.assert_close(load_file(folder / "model"), dict.fromkeys(("w", "tied"), whole.view(shape)))


def test_parts_that_leave_a_gap_are_not_published(tmp_path):
    writer = TensorWriter(tmp_path, 0)
    writer.add("model/w", torch.ones(3), [4])
    with pytest.raises(RuntimeError, match="model/w"):
        merge_indexes([writer.index])


leaves = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5)
keys = st.integers() | st.sampled_from(["tensor", "dict"]) | st.tuples(st.integers())
nested = st.recursive(leaves, lambda item: st.lists(item) | st.tuples(item, item) | st.dictionaries(keys, item))


@quick
@given(nested)
def test_state_comes_back_as_it_was(value):
    assert repr(decode(encode(value, None), None)) == repr(value)


def test_tensors_arrays_and_counters_come_back_and_other_objects_are_refused():
    stored = []
    encoded = encode([torch.ones(2), np.arange(3), Counter([5, 5])], lambda t: stored.append(t) or str(len(stored)))
    tensor, array, counter = decode(encoded, lambda key: stored[int(key) - 1])
    assert (tensor.tolist(), array.dtype, list(counter.elements())) == ([1, 1], np.int64, [5, 5])
    with pytest.raises(ShardwiseError, match="cannot hold a PosixPath"):
        encode(Path(), None)
