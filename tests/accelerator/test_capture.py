"""CUDA graphs and TF32. Captured steps are held to plain PyTorch loops, and to the same runs without graphs."""

import copy
import os
import random
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from launching import LSTM, MNIST, RESNET, TFNO, as_a_rank, losses, run_here, several
from shardwise import Accelerator
from shardwise.accelerator.gpu.rehearsal import Rehearsal
from shardwise.accelerator.gpu.tf32 import set_tf32, tf32_is_on
from shardwise.accelerator.randomness import CapturedDraws
from shardwise.kernels import noise

CPU = torch.device("cpu")


@contextmanager
def on_the_gpu():
    with as_a_rank(), patch.dict(os.environ, ACCELERATE_USE_CPU="false"):
        several.forget_accelerator()
        yield


@pytest.fixture
def tf32_restored():
    before = torch.backends.cudnn.allow_tf32
    yield
    set_tf32(False)
    torch.backends.cudnn.allow_tf32 = before


def test_tf32_is_one_switch_and_off_unless_asked(tf32_restored):
    for wanted in (None, True, None, True, False):
        set_tf32(wanted)
        assert torch.backends.cuda.matmul.allow_tf32 == torch.backends.cudnn.allow_tf32 == tf32_is_on() == bool(wanted)


def test_tf32_stays_on_if_the_script_set_it_and_the_option_is_unset(tf32_restored):
    torch.backends.cuda.matmul.allow_tf32 = True
    set_tf32(None)
    assert torch.backends.cuda.matmul.allow_tf32
    set_tf32(False)
    assert not tf32_is_on()


@pytest.mark.gpu
@pytest.mark.parametrize("wanted", [None, True])
def test_products_and_convolutions_are_as_exact_as_stated(wanted, tf32_restored):
    with on_the_gpu():
        assert Accelerator(tf32=wanted).uses_tf32 == bool(wanted)
    x = torch.randn(64, 64, 32, 32, device="cuda")
    for operation in (lambda x: x.flatten(1) @ x.flatten(1).roll(1, 1).T, lambda x: F.conv2d(x, x[..., :3, :3])):
        exact = operation(x.double())
        assert ((operation(x) - exact).norm() / exact.norm() > 5e-5) == bool(wanted)


def test_a_run_resumes_with_other_values_of_the_three_options(tmp_path):
    options = ("--tf32", "true", "--cuda_graphs", "false", "--compile", "false")
    run_here([*TFNO, "--output", tmp_path / "whole"], [*TFNO, "--output", tmp_path / "cut", "--stop_at_step", 3])
    run_here([*TFNO, "--output", tmp_path / "cut", *options])
    assert losses(tmp_path / "cut") == losses(tmp_path / "whole")


@pytest.mark.parametrize("key", [0, 12345, 2**63 - 1])
@pytest.mark.parametrize("axes", [[], [range(3, 9), range(50), range(7)]])
def test_a_key_on_the_device_gives_the_same_noise(key, axes):
    for draw, amount in ((noise.keep_mask, 0.7), (noise.random_bits, 63)):
        assert torch.equal(draw(torch.tensor(key), axes, amount, CPU), draw(key, axes, amount, CPU))


def test_captured_draws_get_the_keys_of_each_later_batch():
    with as_a_rank():
        loader = Accelerator(seed=1).prepare(DataLoader(torch.ones(12, 40), 4))
        expected = [[F.dropout(x) > 0 for _ in range(3)] for x in loader]
        loader.set_epoch(0)
        draws, recorded = CapturedDraws(CPU), []
        for x, masks in zip(loader, expected, strict=True):
            if not recorded:
                with torch.random.fork_rng([]), draws.recording():
                    F.dropout(F.dropout(x))
                recorded = [draws.key_of(1), draws.key_of(2)]
            draws.advance()
            replayed = [noise.keep_mask(key, [range(4), range(40)], 0.5, CPU) > 0 for key in recorded]
            assert all(map(torch.equal, [*replayed, F.dropout(x) > 0], masks))


def test_a_rehearsal_can_undo_what_a_step_changed():
    model, counts = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), torch.zeros(4)
    before, x = copy.deepcopy(model.state_dict()), torch.randn(5, 3)
    with Rehearsal(CPU) as rehearsal:
        model(x).relu_().sum().backward()
        counts[1:] += 1
        counts.mul_(2)
    assert rehearsal.obstacle is None and counts.sum() == 6
    for tensor, earlier in reversed(rehearsal.changed):
        tensor.copy_(earlier)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not counts.any()


@pytest.mark.parametrize("read", [lambda x: x.sum().item(), lambda x: x[x > 0], torch.nonzero, lambda x: bool(x[0])])
def test_a_rehearsal_finds_reads_on_the_host(read):
    with Rehearsal(CPU) as rehearsal:
        read(torch.ones(3))
    assert "on the host" in rehearsal.obstacle


def train_both_ways(loss_of, **options):
    """Train with graphs and in a plain loop, with a ragged batch and a falling rate, and compare all the state."""
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(22, 5), torch.randn(22, 1))
    plain = nn.Sequential(nn.Linear(5, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1))
    plain.register_buffer("total", torch.zeros(()))
    model = copy.deepcopy(plain)
    optimizers = [torch.optim.SGD(own.parameters(), 0.1, 0.9) for own in (model, plain.cuda())]
    with on_the_gpu():
        accelerator = Accelerator(cuda_graphs=True, **options)
        model, _, loader = accelerator.prepare(model, optimizers[0], DataLoader(data, 4))
        for epoch in range(4):
            for own in optimizers:
                own.param_groups[0]["lr"] = 0.1 / (1 + epoch)
            for batch in loader:
                accelerator.train_step(batch, loss_of(epoch))
            for batch in DataLoader(data, 4):
                loss_of(epoch)(plain, [tensor.cuda() for tensor in batch]).backward()
                optimizers[1].step()
                optimizers[1].zero_grad()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-5)
    return accelerator


def squared_error(model, batch):
    loss = F.mse_loss(model(batch[0]), batch[1])
    model.total += loss.detach()
    return loss


@pytest.mark.gpu
def test_a_captured_step_trains_as_a_plain_loop_does():
    accelerator = train_both_ways(lambda _: squared_error)
    assert accelerator.captures and accelerator._capture.replays == 24 - 2


@pytest.mark.gpu
def test_a_variable_that_the_loss_reads_may_change():
    assert train_both_ways(lambda epoch: lambda *given: squared_error(*given) / (1 + epoch)).captures


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("extra", "reason"),
    [
        (lambda batch: batch[0].mean().item(), "on the host"),
        (lambda _: torch.cuda.current_stream().synchronize() or 0, "synchronizing"),
        (lambda batch: torch.ones(1).cuda().sum(), "on the host"),
        (lambda _: random.random() * 0, "generator"),
    ],
)
def test_a_step_that_cannot_be_captured_runs_without(extra, reason, caplog):
    assert not train_both_ways(lambda _: lambda model, batch: squared_error(model, batch) * (1 + extra(batch))).captures
    assert reason in caplog.text
    assert torch.rand(2, device="cuda").isfinite().all()


@pytest.mark.gpu
def test_a_number_that_changes_out_of_sight_fails_the_check(caplog):
    state = {"calls": 0}

    def loss_of(model, batch):
        return squared_error(model, batch) * state["factor"]

    def next_loss(_):
        state.update(calls=state["calls"] + 1, factor=1 + state["calls"] % 6 / 10)
        return loss_of

    assert not train_both_ways(next_loss).captures
    assert "a replay gave another loss" in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize(
    "recipe",
    [
        [*TFNO, "--data.generated_train_samples", 37, "--ema_decay", 0.9],
        [*LSTM, "--model.dropout", 0.3],
        [*MNIST, "--model.conv_dropout", 0.25, "--model.linear_dropout", 0.5],
        [*RESNET, "--lr", 1e-4],
    ],
    ids=["tfno", "lstm", "mnist", "resnet"],
)
def test_a_captured_recipe_gives_the_same_losses_and_resumes(recipe, tmp_path, caplog):
    captured = [*recipe, "--cuda_graphs", "true", "--output", tmp_path / "captured"]
    with on_the_gpu():
        several.run(*recipe, "--cuda_graphs", "false", "--output", tmp_path / "plain")
        several.run(*captured, "--stop_at_step", 7)
        several.run(*captured)
    assert "without CUDA graphs" not in caplog.text
    assert losses(tmp_path / "captured") == pytest.approx(losses(tmp_path / "plain"), rel=1e-4)
