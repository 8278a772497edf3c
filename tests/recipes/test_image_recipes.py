"""The image recipes on one process. test_backends.py has them on every backend."""

import csv
import os
from pathlib import Path

import pytest
from PIL import Image

from launching import BIN, MNIST, RESNET, ROOT, column, losses, run_here, succeed, summary
from shardwise.classification.predict import predict
from shardwise.data.images import ImageConfig, ImageFormat, load_images

FEW = ["--epochs", 1, "--batch_size", 4, "--data.generated_train_samples", 8, "--data.generated_test_samples", 4]
OTHER = [ROOT / "recipes/resnet.py", *FEW, "--lr", 1e-3, "--activation_checkpointing", "true", "--model.name"]
TARGET = [*RESNET, "--target_loss", 100, "--lr_batch_size", 8, "--schedule", "constant"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    runs = [
        ("resnet", RESNET),
        ("target", TARGET),
        ("target", [*TARGET, "--epochs", 4]),
        ("given", [*RESNET, "--model.stem", "small", "--model.weights", folder / "resnet/model.safetensors"]),
        ("one-left", [*RESNET, "--model.stem", "standard", "--data.generated_train_samples", 33]),
        ("densenet", [*OTHER, "densenet121"]),
        ("mnasnet", [*OTHER, "mnasnet0_5"]),
    ]
    if data := os.environ.get("SHARDWISE_DATA"):
        runs.append(("real", [*RESNET, "--epochs", 1, "--lr", 0.2, "--data.path", Path(data, "cifar10_subset")]))
    run_here([*MNIST, "--epochs", 12, "--lr", 0.03, "--output", folder / "mnist"], pictures=True)
    run_here(*([*command, "--output", folder / name] for name, command in runs))
    return folder


def test_predict_gives_the_reported_accuracy(folder, tmp_path):
    config = ImageConfig(generated_train_samples=320)
    data = load_images(config, "mnist", ImageFormat(1, 28, (0.1307,), (0.3081,)))
    (tmp_path / "in").mkdir()
    for image, label, number in data.test:
        Image.fromarray(image[0].numpy()).save(tmp_path / f"in/{data.classes[label]}_{number}.png")
    succeed(BIN / "shardwise", "predict", folder / "mnist", tmp_path / "in", "--output", tmp_path / "out.csv")
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text(encoding="utf-8-sig").splitlines()))
    right = sum(Path(row["file"]).name.rpartition("_")[0] == row["class"] for row in rows)
    metrics = summary(folder / "mnist")["metrics"]
    assert len(rows) == metrics["test/samples"] == 50
    assert metrics["test/top5"] >= metrics["test/top1"] == pytest.approx(right / 50)
    assert metrics["test/top1"] > 0.5
    assert {"confusion.png", "mistakes.png"} < {path.name for path in (folder / "mnist").iterdir()}


def test_one_cycle_starts_at_once_and_ends_with_the_run(folder):
    shares = [step / 4 for step in range(1, 5)] + [left / 12 for left in range(11, 0, -1)]
    assert column(folder / "resnet", "lr") == pytest.approx([0.02 * share for share in shares])


def test_a_scaled_rate_and_a_target_loss(folder):
    assert column(folder / "target", "lr") == pytest.approx([0.02 * 32 / 8] * 5)
    assert summary(folder / "target")["status"] == "finished"


def test_given_weights_are_where_training_starts(folder):
    assert losses(folder / "given")[0] < losses(folder / "resnet")[0] - 0.02


def test_a_last_batch_of_one_pixel_a_channel_trains(folder):
    assert len(losses(folder / "one-left")) == 6


@pytest.mark.parametrize("name", ["resnet", "densenet", "mnasnet"])
def test_other_classifiers_train_and_predict(folder, tmp_path, name):
    Image.new("RGBA", (50, 41), "red").save(tmp_path / "red.png")
    assert "with probability" in predict(folder / name, str(tmp_path / "red.png"), tmp_path / "out.json")


@pytest.mark.skipif("SHARDWISE_DATA" not in os.environ, reason="needs the CIFAR-10 subset")
def test_real_data_are_used_whole(folder):
    result = summary(folder / "real")
    assert (result["steps"], result["metrics"]["test/samples"]) == (149, 1000)
    assert result["metrics"]["test/top1"] > 0.2
