"""The pipeline engine on four real ranks, against the unsplit model in plain PyTorch."""

import math

import pipeline_contract as contract
import pytest
import torch
from safetensors.torch import load_file

from launching import assert_same_model, column, launcher, losses, rows, succeed, summary
from shardwise.models.layers import LayerStack


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipelines")
    succeed(*launcher("deepspeed", 4, "--no_local_rank"), contract.__file__, folder)
    return folder


def unsplit(clip_norm=math.inf, **_):
    model = LayerStack(contract.PLANS, seed=0)
    optimizer = torch.optim.SGD(model.parameters(), contract.LR, momentum=0.9)
    training, validation, weights = [], [], []
    for _ in range(3):
        for batch in torch.utils.data.DataLoader(contract.samples(17), contract.BATCH):
            loss = contract.loss_of(model, batch)
            loss.backward()
            assert torch.nn.utils.clip_grad_norm_(model.parameters(), clip_norm) > 0.1
            optimizer.step()
            optimizer.zero_grad()
            training.append(loss.item())
        validation.append(contract.loss_of(model, contract.samples(11).tensors).item())
        weights.append({name: tensor.clone() for name, tensor in model.state_dict().items()})
    return training, validation, weights[validation.index(min(validation))]


def assert_equals_unsplit(run, **settings):
    training, validation, best = unsplit(**settings)
    assert losses(run) == pytest.approx(training, rel=1e-5)
    assert column(run, "val/loss") == pytest.approx(validation, rel=1e-5)
    assert column(run, "val/samples") == [11] * 3
    torch.testing.assert_close(load_file(run / "model.safetensors"), best, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("stages", [2, 4])
@pytest.mark.parametrize("name", contract.SCENARIOS)
def test_every_stage_takes_the_unsplit_model_s_updates_around_ragged_evaluation(folder, stages, name):
    run = folder / f"{stages}-{name}"
    assert_equals_unsplit(run, **contract.SCENARIOS[name])
    assert (summary(run)["backend"], summary(run)["pipeline_stages"]) == ("pipeline", stages)
    assert (summary(run)["parameters"], summary(run)["local_parameters"]) == (115, 120 // stages)


def test_a_run_moves_between_stage_counts(folder):
    assert_equals_unsplit(folder / "restaged")


@pytest.mark.parametrize("precision", ["no", "bf16", "fp16"])
def test_resuming_is_bit_exact(folder, precision):
    unbroken, resumed = folder / f"{precision}-unbroken", folder / f"{precision}-resumed"
    assert rows(resumed) == rows(unbroken)
    assert_same_model(resumed, unbroken)
    compared = 1 if precision == "fp16" else None  # its first steps overflow on these data, and are skipped
    assert losses(unbroken)[:compared] == pytest.approx(losses(folder / "no-unbroken")[:compared], rel=0.1)
    assert column(unbroken, "val/loss")[-1] < column(unbroken, "val/loss")[0]
    assert (losses(unbroken) == losses(folder / "no-unbroken")) == (precision == "no")
