"""The TFNO recipe, launched as users launch it."""

import logging
import os
import pty
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from launching import (
    AWKWARD_TFNO,
    BIN,
    ROOT,
    TFNO,
    assert_same_model,
    assert_same_result,
    launcher,
    losses,
    rows,
    run_here,
    steps,
    succeed,
    summary,
)
from shardwise import ShardwiseError
from shardwise.checkpoints.model_file import load_model
from shardwise.data.darcy import DarcyConfig, Normalizer, load_darcy
from shardwise.models.tfno import TFNO as Model
from shardwise.models.tfno import TFNOConfig, to_neuralop
from shardwise.tasks.fields import predict


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    run = tmp_path_factory.mktemp("reference") / "a run"
    succeed(sys.executable, *AWKWARD_TFNO, "--output", run)
    return run


def test_the_first_command_with_an_empty_cache(reference, tmp_path):
    command = [BIN / "accelerate", "launch", *launcher(ROOT / "fsdp.yaml")[1:], *AWKWARD_TFNO, "--output", tmp_path]
    output = succeed(*command, SHARDWISE_CACHE=str(tmp_path / "cache"))
    assert_same_result(tmp_path, reference)
    assert_same_model(tmp_path, reference, tolerance=1e-4)
    assert "fsdp, 2 rank(s) on cpu" in output
    assert output.count("Generating") == 1
    assert "Warning" not in output


def test_a_run_goes_through_three_ranks_and_another_micro_batch(reference, tmp_path):
    run_here([*AWKWARD_TFNO, "--stop_at_step", 7, "--output", tmp_path])
    succeed(*launcher("zero2", 3), *AWKWARD_TFNO, "--micro_batch_size", 1, "--stop_at_step", 12, "--output", tmp_path)
    assert (summary(tmp_path)["steps"], summary(tmp_path)["status"]) == (12, "stopped")
    run_here([*AWKWARD_TFNO, "--output", tmp_path])
    assert_same_result(tmp_path, reference)


@pytest.mark.parametrize("backend", ["fsdp", "zero3"])
def test_bf16_with_recomputation_and_compilation(backend, tmp_path):
    # Micro-batches of one size on one grid, since each new shape is compiled anew.
    even = [*AWKWARD_TFNO, "--micro_batch_size", 2, "--data.test_resolutions=[16]", "--data.validation_fraction", 0.2]
    even += ["--data.generated_train_samples", 40, "--data.generated_test_samples", 8]
    run, plain = tmp_path / "run", tmp_path / "plain"
    run_here([*even, "--output", plain])
    flags = ["--mixed_precision", "bf16", "--dynamo_backend", "aot_eager"]
    output = succeed(*launcher(backend, 2, *flags), *even, "--activation_checkpointing=true", "--output", run)
    assert "bf16, activation checkpointing, compiled" in output
    assert_same_result(run, plain, rel=0.02)
    assert steps(run) == list(range(1, 13))
    assert losses(run) != pytest.approx(losses(plain), rel=1e-6)


def test_the_run_folder(reference):
    assert {path.name for path in reference.iterdir()} == {
        *(".lock", "checkpoints", "config.yaml", "launch.yaml", "run.json", "metrics.jsonl", "summary.json"),
        "times.jsonl",
        *("model.safetensors", "train.log", "curves.png", "predictions_16.png", "predictions_32.png"),
    }
    result = summary(reference)
    assert steps(reference) == list(range(1, 16))
    assert result["metrics"]["test/samples"] == 11
    assert all(result["seconds"][phase] > 0 for phase in ("data", "forward_backward", "optimizer"))
    assert result["samples_per_second"] > 0
    assert 2**27 < result["peak_memory_bytes"] < 2**32
    assert yaml.safe_load((reference / "launch.yaml").read_text())["versions"]["torch"] in torch.__version__
    assert "generated" in (reference / "train.log").read_text()


def test_the_exported_model_gives_the_reported_error_in_stock_neuraloperator(reference):
    weights, about = load_model(reference)
    model = Model(TFNOConfig(**about["config"]["model"]), about["in_channels"], about["out_channels"])
    model.load_state_dict(weights)
    normalizer = Normalizer.from_dict(about["normalizer"])
    x, y = load_darcy(DarcyConfig(**about["config"]["data"]), 2).test[32].tensors
    prediction = normalizer.decode_target(to_neuralop(model)(normalizer.encode_input(x)))
    in_physical_units = ((prediction - y).flatten(1).norm(dim=1) / y.flatten(1).norm(dim=1)).mean().item()
    assert summary(reference)["metrics"]["test/l2_32"] == pytest.approx(in_physical_units, rel=1e-4)


def test_predict_gives_the_reported_error_in_every_format(reference, tmp_path):
    x, y = load_darcy(DarcyConfig(**load_model(reference)[1]["config"]["data"]), 2).test[32].tensors
    torch.save({"x": x[:, 0], "y": y[:, 0]}, tmp_path / "in.pt")
    output = succeed(BIN / "shardwise", "predict", reference, tmp_path / "in.pt", "--output", tmp_path / "out.pt")
    assert f"{summary(reference)['metrics']['test/l2_32']:.4g}" in output
    expected = torch.load(tmp_path / "out.pt")["y"]
    assert expected.shape == (11, 32, 32)
    np.save(tmp_path / "one.npy", x[3, 0].double().numpy())
    np.savez(tmp_path / "all.npz", permeability=x.numpy())
    predict(reference, str(tmp_path / "one.npy"), tmp_path / "new/out.npz")
    predict(reference, str(tmp_path / "all.npz"), tmp_path / "out.npy")
    torch.testing.assert_close(torch.from_numpy(np.load(tmp_path / "new/out.npz")["y"]), expected[3])
    torch.testing.assert_close(torch.from_numpy(np.load(tmp_path / "out.npy")), expected[:, None])


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros((2, 3, 8, 8)), "1 channel"),
        (np.zeros(8), "2-D grid"),
        (np.full((8, 8), np.nan), "NaN"),
        (np.array([{}]), "plain arrays"),
    ],
)
def test_predict_refuses_other_fields(reference, tmp_path, array, message):
    np.save(tmp_path / "in.npy", array)
    with pytest.raises(ShardwiseError, match=message):
        predict(reference, str(tmp_path / "in.npy"), tmp_path / "out.npy")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"mask": np.ones(3)}, "'mask' in"),
        ({"names": np.array(["a", "b"])}, "'names' in"),
        ({"y": np.ones((2, 4, 4))}, "it has shape (2, 4, 4)"),
        ({"y": np.ones((8, 8, 2))}, "it has shape (8, 8, 2)"),
        ({"y": np.ones((2, 8, 8), complex)}, "not an array of real numbers"),
        ({"y": np.full((2, 8, 8), np.nan)}, "sample 0 has NaN"),
        ({"y": np.zeros((2, 8, 8))}, "sample 0 is all zero"),
        ({"x": np.arange(128).reshape(2, 8, 8) % 2}, "other units"),
    ],
)
def test_predict_names_what_it_cannot_use(reference, tmp_path, arrays, message, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("shardwise"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("shardwise"), "propagate", False)
    np.savez(tmp_path / "in.npz", **{"x": 3 + 9 * (np.arange(128).reshape(2, 8, 8) % 2), **arrays})
    assert "error" not in predict(reference, str(tmp_path / "in.npz"), tmp_path / "out.npy")
    (warning,) = caplog.messages
    assert message in warning


def test_no_result_depends_on_the_units(tmp_path):
    def results(x_unit, y_unit):
        (folder := tmp_path / f"{x_unit}").mkdir()
        for split in ("train", "test"):
            torch.save({"x": x * x_unit, "y": y * y_unit}, folder / f"darcy_{split}_8.pt")
        run = tmp_path / f"run {x_unit}"
        run_here([*TFNO, "--epochs", 1, "--data.path", folder, "--output", run])
        line = predict(run, str(folder / "darcy_test_8.pt"), tmp_path / "out.pt")
        return [*losses(run), *summary(run)["metrics"].values()], line, torch.load(tmp_path / "out.pt")["y"] / y_unit

    x, y = torch.rand(2, 20, 2, 8, 8, generator=torch.Generator().manual_seed(0))
    x[:, 1] = 0.3
    figures, line, prediction = results(1, 1)
    for units in ((1e30, 1e-30), (1e-30, 1e30)):
        other_figures, other_line, other_prediction = results(*units)
        assert other_figures == pytest.approx(figures, rel=1e-4)
        assert other_line == line
        torch.testing.assert_close(other_prediction, prediction)


@pytest.mark.parametrize("resolution", [16, 17])
def test_odd_and_even_grids_are_predicted_equally_well(resolution, tmp_path):
    data = ["--data.train_resolution", resolution, "--data.test_resolutions=[16,17,32,33]"]
    data += ["--data.generated_train_samples", 200, "--data.generated_test_samples", 20]
    run_here([*TFNO, *data, "--epochs", 6, "--output", tmp_path])
    errors = [summary(tmp_path)["metrics"][f"test/l2_{size}"] for size in (16, 17, 32, 33)]
    assert max(errors) < min(0.3, 1.3 * min(errors))


def test_a_run_s_config_reproduces_it_with_one_bar_on_a_terminal(reference, tmp_path):
    ours, theirs = pty.openpty()
    os.set_blocking(ours, False)
    subprocess.run(["stty", "cols", "100", "rows", "30"], stdin=theirs, check=True)
    command = [sys.executable, ROOT / "recipes/tfno.py", "--config", reference / "config.yaml"]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run(command, stdout=theirs, cwd=tmp_path, env=environment, check=True, timeout=120)
    screen = os.read(ours, 2**16).decode(errors="replace")
    (run,) = (tmp_path / "runs").iterdir()
    assert rows(run) == rows(reference)
    assert "step/s" in screen
    assert "step 1/15" not in screen
    assert "step 1/15" in (run / "train.log").read_text()


@pytest.mark.parametrize(
    "flags",
    [
        ["--model.n_modes=[8]", "--model.factorization=dense"],
        ["--model.n_modes=[4,4,4]", "--data.train_resolution=6", "--data.generated_train_samples=20"],
    ],
    ids=["1-D dense", "3-D"],
)
def test_other_dimensions_learn(flags, tmp_path):
    run_here([*TFNO, *flags, "--output", tmp_path], pictures=True)
    assert losses(tmp_path)[-1] < losses(tmp_path)[0]
    assert len(list(tmp_path.glob("predictions_*.png"))) == 2


@pytest.mark.skipif("SHARDWISE_DATA" not in os.environ, reason="needs the real Darcy files")
def test_real_data_are_used_whole(tmp_path):
    run_here([*TFNO, "--data.path", Path(os.environ["SHARDWISE_DATA"], "darcy"), "--output", tmp_path])
    assert summary(tmp_path)["steps"] == 3 * 113
    assert summary(tmp_path)["metrics"]["test/samples"] == 50
    assert summary(tmp_path)["metrics"]["test/l2_16"] < 0.3
