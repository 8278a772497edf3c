"""Every recipe with tiny.yaml on a user's small and untidy files, alone and on three ranks."""

import numpy as np
import pytest
import torch
import xarray as xr
from PIL import Image

from launching import (
    GRAPHCAST,
    LSTM,
    MNIST,
    RESNET,
    SEVERAL,
    TFNO,
    TOY,
    as_json,
    assert_same_model,
    column,
    launcher,
    losses,
    rows,
    run_here,
    succeed,
    summary,
)
from shardwise.data.era5.simulate import simulate_atmosphere

SPLITS = {"train": 17, "val": 1, "test": 11}  # the last training batch has one sample
SPLIT_TIMES = ["--data.validation_start", "2000-01-05T18:00", "--data.test_start", "2000-01-06T00:00"]
# Options, and the name of the data.
RECIPES = {
    "mnist": ([*MNIST, "--model.hidden", 7], "images"),
    "resnet": (RESNET, "images"),
    "tfno": ([*TFNO, "--data.validation_fraction", 0.05], "fields"),
    "lstm": ([*LSTM, "--data.window", 9], "text"),
    "graphcast": ([*GRAPHCAST, *SPLIT_TIMES, "--test_steps", 1], "weather"),
}
DROPOUT = {
    "mnist": ["--model.conv_dropout", 0.3, "--model.linear_dropout", 0.3],
    "tfno": ["--model.channel_mlp_dropout", 0.3],
    "lstm": ["--model.dropout", 0.3, "--schedule", "plateau"],
}
OTHER_DATA = {
    "mnist": "classes was ['cat', 'dog'] and is now ['cow', 'dog']",
    "resnet": "classes was ['cat', 'dog'] and is now ['cow', 'dog']",
    "tfno": "data was",
    "lstm": "was cat and is now cow",
    "graphcast": "data was",
}


def write_images(folder, animal, random):
    for split, count in SPLITS.items():
        for number in range(count):
            within = folder / split / (animal, "dog")[number % 2]
            within.mkdir(parents=True, exist_ok=True)
            (within / ".DS_Store").write_bytes(b"\0")
            mode, suffix = (("L", "png"), ("RGBA", "png"), ("RGB", "JPG"))[number % 3]
            pixels = random.integers(256, size=(20 + number, 45 - number, 3), dtype=np.uint8)
            Image.fromarray(pixels).convert(mode).save(within / f"{number}.{suffix}")


def write_data(folder, animal, seed):
    random = np.random.default_rng(seed)
    write_images(folder / "images", animal, random)
    for kind in ("fields", "text", "weather"):
        (folder / kind).mkdir()
    for split, count in (("train", 18), ("test", 11)):
        x, y = torch.from_numpy(random.random((2, count, 8, 8), np.float32))
        torch.save({"x": x, "y": y}, folder / f"fields/darcy_{split}_8.pt")
    line = f"the {animal} sat on a mat and then it left\n"
    for split, text in (("train", line * 17), ("valid", "the\n"), ("test", line)):
        (folder / f"text/{split}.txt").write_text(text)
    weather = xr.load_dataset(simulate_atmosphere(13, 41)).isel(time=slice(31)).drop_attrs(deep=False)
    weather["2m_temperature"] += seed
    weather.to_netcdf(folder / "weather/all.nc")


def own(name, data="my data"):
    options, kind = RECIPES[name]
    return [*options, "--batch_size", 8, "--epochs", 2, "--clip_norm", 0.01, "--data.path", f"~/{data}/{kind}"]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    write_data(home / "my data", "cat", 0)
    write_data(home / "other data", "cow", 1)
    return home


def launch(ranks, home, folder, runs):
    """With a cache that is empty."""
    commands = [[*command, "--output", f"~/{folder}/{name}"] for name, command in runs]
    environment = {"HOME": str(home), "SHARDWISE_CACHE": f"~/{folder}/cache"}
    if ranks == 1:
        run_here(*commands, **environment)
    else:
        succeed(*launcher("torchrun", ranks), SEVERAL, as_json(commands), **environment)
    return home / folder


@pytest.fixture(scope="module")
def alone(home):
    runs = [(name, own(name)) for name in RECIPES]
    for name in RECIPES:
        runs += [(f"refused-{name}", [*own(name), "--stop_at_step", 1]), (f"refused-{name}", own(name, "other data"))]
    small, standard = home / "one rank/resnet/model.safetensors", home / "one rank/standard"
    runs += [
        ("one-stream", [*own("lstm"), "--batch_size", 1]),
        ("standard", [*own("resnet"), "--model.stem", "standard", "--stop_at_step", 1]),
        ("refused-standard", [*own("resnet"), "--init_from", standard]),
        ("refused-small", [*own("resnet"), "--model.weights", small]),
        ("refused-classes", [*RESNET, "--init_from", small]),
    ]
    return launch(1, home, "one rank", runs)


@pytest.fixture(scope="module")
def three(home):
    runs = [(name, own(name)) for name in RECIPES]
    with_dropout = {name: [*own(name), *flags] for name, flags in DROPOUT.items()}
    with_dropout["toy"] = [*TOY, "--dropout", 0.3, "--width", 301, "--epochs", 2, "--batch_size", 8]
    for name, command in with_dropout.items():
        runs += [(f"{name}-unbroken", command)]
        runs += [(f"{name}-resumed", [*command, "--stop_at_step", stop]) for stop in (4, 99)]
    return launch(3, home, "three ranks", runs)


@pytest.mark.parametrize("name", RECIPES)
def test_three_ranks_count_each_sample_once_and_give_one_process_s_result(alone, three, name):
    run, one = three / name, alone / name
    for folder in (run, one):
        assert column(folder, "val/samples") == [2 if name == "lstm" else 1] * 2  # a line has <eos> too
        assert summary(folder)["metrics"]["test/samples"] == 11
    assert len(losses(run)) == 6
    assert losses(run) == pytest.approx(losses(one), rel=1e-4)
    assert column(run, "lr") == column(one, "lr")
    assert summary(run)["metrics"] == pytest.approx(summary(one)["metrics"], rel=1e-4)


@pytest.mark.parametrize("name", [*DROPOUT, "toy"])
def test_resuming_mid_epoch_with_dropout_is_bit_exact_on_three_ranks(three, name):
    assert rows(three / f"{name}-resumed") == rows(three / f"{name}-unbroken")
    assert_same_model(three / f"{name}-resumed", three / f"{name}-unbroken")
    assert losses(three / f"{name}-unbroken") != losses(three / name)


@pytest.mark.parametrize("name", RECIPES)
def test_resuming_on_other_data_is_refused_by_name(alone, name):
    assert OTHER_DATA[name] in (alone / f"refused-{name}.txt").read_text()
    assert summary(alone / f"refused-{name}")["steps"] == 1


def test_an_lstm_trains_on_fewer_streams_than_the_sorter_has_workers(alone):
    assert len(losses(alone / "one-stream")) == 2 * 21


@pytest.mark.parametrize(
    ("name", "advice"),
    [("standard", "--model.stem standard"), ("small", "--model.stem small"), ("classes", "as --model.weights")],
)
def test_weights_that_do_not_fit_a_resnet_are_refused_with_the_option_that_they_need(alone, name, advice):
    assert advice in (alone / f"refused-{name}.txt").read_text()
