"""With --ema_decay, a recipe validates and exports the moving average, on any backend."""

import pytest
import torch
from safetensors.torch import load_file

from launching import (
    GRAPHCAST,
    SEVERAL,
    TFNO,
    as_json,
    assert_same_model,
    assert_same_result,
    checkpoints,
    column,
    launcher,
    losses,
    run_here,
    succeed,
    summary,
)
from shardwise import ShardwiseError
from shardwise.checkpoints.store import Checkpoint

AVERAGED = [*TFNO, "--epochs", 2, "--ema_decay", 0.3]


@pytest.fixture(scope="module")
def averaged(tmp_path_factory):
    run = tmp_path_factory.mktemp("ema") / "run"
    run_here([*AVERAGED, "--output", run, "--checkpoint_every", 1, "--keep_checkpoints", 99])
    return run


def test_training_is_unchanged_and_the_average_is_validated_and_exported(averaged, tmp_path):
    run_here([*TFNO, "--epochs", 2, "--output", tmp_path])
    assert losses(averaged) == losses(tmp_path)
    assert column(averaged, "val/l2_16") != column(tmp_path, "val/l2_16")
    exported = load_file(averaged / "model.safetensors")
    steps = [Checkpoint.open(averaged / "checkpoints" / name) for name in checkpoints(averaged)]
    assert len(steps) == summary(averaged)["steps"]
    expected = {name: steps[0].tensors.read(f"model/{name}") for name in exported}
    for updates in range(1, steps[-1].manifest["progress"]["best"]["step"]):
        decay, tensors = min(0.3, (1 + updates) / (10 + updates)), steps[updates].tensors
        expected = {name: decay * old + (1 - decay) * tensors.read(f"model/{name}") for name, old in expected.items()}
    torch.testing.assert_close(exported, expected)
    with pytest.raises(ShardwiseError, match=r"ema_decay was None and is now 0\.3"):
        run_here([*AVERAGED, "--output", tmp_path])


def test_a_pipeline_carries_the_average_on(tmp_path):
    command, (whole, resumed) = [*GRAPHCAST, "--ema_decay", 0.3], (tmp_path / "whole", tmp_path / "resumed")
    run_here([*command, "--output", whole], [*command, "--output", resumed, "--stop_at_step", 2])
    succeed(*launcher("pipeline"), SEVERAL, as_json([[*command, "--output", resumed]]))
    assert_same_result(resumed, whole)
    assert_same_model(resumed, whole, 1e-4)
