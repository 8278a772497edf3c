"""A run of several models and optimizers resumes all of them, and exports the first."""

from contextlib import suppress

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from launching import as_a_rank
from scripts.several import without_pictures
from shardwise import Accelerator, Run, RunConfig, ShardwiseError
from shardwise.checkpoints.model_file import load_model
from shardwise.run.stopping import Stop


def train(group_options=(), **options):
    """Returns both models' weights after each epoch and, last, after load_best. The second epoch is the best."""
    config, history = RunConfig(epochs=3, **options), []
    with as_a_rank(), without_pictures(), suppress(Stop), Run(accelerator := Accelerator(seed=0), config) as run:
        data = DataLoader(TensorDataset(torch.randn(8, 3)), 4, shuffle=True)
        first, second, scale = nn.Linear(3, 2), nn.Linear(2, 2), nn.Parameter(torch.ones(()))
        adam = torch.optim.Adam([{"params": [*first.parameters(), scale], **dict(group_options)}], 0.1)
        data, first, second, *optimizers = accelerator.prepare(
            data, first, second, adam, torch.optim.Adafactor(second.parameters(), 0.1)
        )

        def record():
            history.append([tensor.detach().clone() for tensor in (first.weight, second.weight, scale)])

        run.start()
        for epoch in run.epochs():
            for (x,) in run.batches(data):
                accelerator.backward((second(first(x)) * scale - 1).square().mean())
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
            run.validate({"score": abs(epoch - 2)}, "score")
            record()
        run.load_best()
        record()
    return history


def test_all_models_resume_and_return_to_the_best_epoch(tmp_path):
    whole = train(output=tmp_path / "whole")
    resumed = train(output=tmp_path / "resumed", stop_at_step=3) + train(output=tmp_path / "resumed")
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    torch.testing.assert_close(whole[-1], whole[1], rtol=0, atol=0)
    weights, _ = load_model(tmp_path / "resumed")
    assert weights.keys() == {"weight", "bias"}
    assert torch.equal(weights["weight"], whole[1][0])
    assert train(output=tmp_path / "next", init_from=tmp_path / "whole")


def test_an_option_that_cannot_be_saved_is_refused_at_the_start(tmp_path):
    with pytest.raises(ShardwiseError, match=r"Adam cannot be saved.*function"):
        train({"rule": lambda: 0}, output=tmp_path)
