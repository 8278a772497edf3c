"""Gradient compression: PowerSGD's arithmetic, and every mode on real ranks."""

import pytest
import torch

from launching import (
    GRAPHCAST,
    MNIST,
    RESNET,
    SEVERAL,
    TOY,
    as_json,
    assert_same_model,
    launcher,
    losses,
    run_here,
    steps,
    succeed,
    summary,
)
from shardwise.checkpoints.store import Checkpoint
from shardwise.distributed.compression import COMPRESSIONS
from shardwise.distributed.powersgd import PowerSGD

# The full-sized network, whose 4.8 MB of gradients fill more than one of DDP's buckets.
FULL = [*MNIST, "--model.channels=[32,64]", "--model.hidden", 128, "--epochs", 2, "--batch_size", 24]
FULL += ["--data.generated_train_samples", 150, "--lr", 0.003]
LOW_RANK = [name for name in COMPRESSIONS if "powersgd" in name]
POWERSGD = [*FULL, "--compression", "powersgd"]


def compressor(parameters, as_one_matrix=False):
    powersgd = PowerSGD(2, torch.float32, as_one_matrix, seed=0)
    powersgd.allocate(parameters)
    return powersgd


def test_a_matrix_of_rank_two_and_a_vector_arrive_exactly():
    torch.manual_seed(0)
    gradients = {"weight": (torch.randn(30, 2) @ torch.randn(2, 45)).view(30, 5, 3, 3), "bias": torch.randn(30)}
    sent = {name: gradient.clone() for name, gradient in gradients.items()}
    compressor(gradients).average(sent, loss_scale=1.0)
    torch.testing.assert_close(sent, gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("as_one_matrix", [False, True])
def test_what_is_left_out_is_sent_later(as_one_matrix):
    torch.manual_seed(0)
    gradient, steps = torch.randn(20, 31), 400
    powersgd, total = compressor({"weight": gradient}, as_one_matrix), 0
    for step in range(steps):
        scale = 2.0 ** (step % 3)
        powersgd.average({"weight": (sent := gradient * scale)}, scale)
        assert step or (sent - gradient).norm() > gradient.norm() / 2
        total += sent / scale
    assert (total / steps - gradient).norm() < 0.05 * gradient.norm()


def test_a_step_that_overflows_leaves_no_trace():
    gradient = torch.randn(20, 31, generator=torch.Generator().manual_seed(0))
    results = []
    for earlier in ([], [gradient * torch.inf]):
        powersgd = compressor({"weight": gradient})
        for sent in [*earlier, gradient.clone()]:
            powersgd.average({"weight": sent}, loss_scale=4.0)
        results.append(sent)
        assert not any(overflowed.isfinite().all() for overflowed in earlier)
    assert torch.equal(*results)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compression")

    def launch(start, runs):
        succeed(*start, SEVERAL, as_json([*command, "--output", folder / name] for name, command in runs))

    runs = [(name, [*FULL, "--compression", name]) for name in COMPRESSIONS]
    for name in LOW_RANK:
        dropout = [*MNIST, "--compression", name, "--model.linear_dropout", 0.3]
        runs += [
            (f"{name}-unbroken", dropout),
            *((f"{name}-resumed", [*dropout, "--stop_at_step", n]) for n in (7, 99)),
        ]
    runs += [(name, [*POWERSGD, "--stop_at_step", 8]) for name in ("to-three", "to-one")]
    runs += [
        ("from-the-start", [*TOY, "--compression", "powersgd", "--powersgd_start_step", 1, "--width", 70]),
        ("scaled", [*MNIST, "--compression", "powersgd", "--mixed_precision", "fp16", "--lr", 0.03]),
        ("unscaled", [*MNIST, "--compression", "powersgd"]),
        ("resnet", [*RESNET, "--compression", "powersgd", "--sorter", "D-RR"]),
        ("graphcast", [*GRAPHCAST, "--compression", "fp16", "--stop_at_step", 3]),
        ("refused-cd-grab", [*POWERSGD, "--sorter", "CD-GraB"]),
        ("refused-nccl", [*MNIST, "--communication", "nccl"]),
    ]
    launch(launcher("torchrun", 2), runs)
    launch(launcher("torchrun", 3), [("three", [*POWERSGD, "--communication", "gloo"]), ("to-three", POWERSGD)])
    run_here([*FULL, "--output", folder / "to-one"])
    return folder


@pytest.mark.parametrize(
    ("name", "fewer_bytes", "first_lossy_step"),
    [("fp16", 2, 1), ("bf16", 2, 1), ("powersgd", 58, 5), ("powersgd_fp16", 113, 5), (LOW_RANK[-1], 460, 5)],
)
def test_a_mode_sends_less_and_still_learns(folder, name, fewer_bytes, first_lossy_step):
    whole, compressed = summary(folder / "none"), summary(folder / name)
    assert whole["bytes_sent_per_step"] == pytest.approx(4 * whole["parameters"], rel=1e-3)
    assert whole["bytes_sent_per_step"] / compressed["bytes_sent_per_step"] == pytest.approx(fewer_bytes, rel=0.15)
    ours, exact = losses(folder / name), losses(folder / "none")
    assert ours[:first_lossy_step] == exact[:first_lossy_step]
    assert ours[first_lossy_step:] != exact[first_lossy_step:]
    assert ours == pytest.approx(exact, rel=0.02) or (first_lossy_step > 1 and ours[-1] < 0.8 * ours[4])


@pytest.mark.parametrize("name", LOW_RANK)
def test_resuming_keeps_the_error_feedback(folder, name):
    assert losses(folder / f"{name}-resumed") == losses(folder / f"{name}-unbroken")
    assert_same_model(folder / f"{name}-resumed", folder / f"{name}-unbroken")


@pytest.mark.parametrize("name", ["three", "to-three"])
def test_powersgd_does_not_depend_on_the_number_of_ranks(folder, name):
    assert losses(folder / name) == pytest.approx(losses(folder / "powersgd"), rel=1e-3)
    assert summary(folder / name)["metrics"]["test/samples"] == 50


def test_a_compressed_run_goes_on_without_compression_on_one_process(folder):
    assert steps(folder / "to-one") == list(range(1, 15))
    assert losses(folder / "to-one")[:9] == pytest.approx(losses(folder / "powersgd")[:9], rel=1e-4)


def test_powersgd_with_a_loss_scale_tied_weights_and_zero_gradients(folder):
    assert losses(folder / "scaled")[-1] < losses(folder / "scaled")[0]
    assert losses(folder / "scaled")[0] == pytest.approx(losses(folder / "unscaled")[0], rel=1e-2)
    for name in ("from-the-start", "resnet"):
        assert min(losses(folder / name)[-3:]) < losses(folder / name)[0]
        assert summary(folder / name)["bytes_sent_per_step"] < 0.8 * 4 * summary(folder / name)["parameters"]


def test_constant_buffers_are_not_sent(folder):
    result = summary(folder / "graphcast")
    newest = Checkpoint.open(max((folder / "graphcast/checkpoints").glob("step_*")))
    flags = 4 * len(newest.manifest["optimizer"]["counters"])  # one for each parameter: whether a rank used it
    assert result["bytes_sent_per_step"] == pytest.approx(2 * result["parameters"] + flags, rel=0.01)


def test_refusals(folder):
    assert "own gradient, and --compression powersgd" in (folder / "refused-cd-grab.txt").read_text()
    assert "nccl cannot serve ranks on cpu" in (folder / "refused-nccl.txt").read_text()


@pytest.mark.gpu
def test_every_mode_on_gpus(folder, tmp_path):
    commands = [[*FULL, "--compression", name, "--output", tmp_path / name] for name in COMPRESSIONS]
    succeed(*launcher("torchrun", torch.cuda.device_count()), SEVERAL, as_json(commands), gpu=True)
    for name in COMPRESSIONS:
        assert losses(tmp_path / name) == pytest.approx(losses(folder / name), rel=0.05)
