"""Darcy flow: the solver, generated data, the user's files, the download, normalisation and the picture."""

import hashlib
import io
import json
import logging
import os
import pickle
import shutil
import tarfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import xxhash
from PIL import Image

from shardwise.data.darcy import DarcyConfig, Normalizer, load_darcy
from shardwise.data.darcy.solver import draw_amplitudes, solve, threshold
from shardwise.errors import ShardwiseError
from shardwise.field_plot import plot_fields


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDWISE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def fields(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0)) + 0.5


def pair(*shape):
    return {"x": fields(*shape) > 1, "y": fields(*shape)}


def generated(dimensions=2, **options):
    return load_darcy(DarcyConfig(**{"generated_train_samples": 4, "generated_test_samples": 2, **options}), dimensions)


def same(first, second):
    return all(map(torch.equal, first.tensors, second.tensors))


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "my data"
    folder.mkdir()
    torch.save(pair(20, 8, 8), folder / "darcy_train_8.pt")
    torch.save(pair(3, 8, 8), folder / "darcy_test_8.pt")
    torch.save(pair(2, 16, 16), folder / "darcy_test_16.pt")
    return folder


@pytest.mark.parametrize("dimensions", [1, 2, 3])
def test_the_solver_is_second_order_with_a_variable_coefficient(dimensions):
    def error(cells):
        # u = prod sin(pi x_i) and a = exp(sum rate_i x_i), so f = -a (Laplacian u + sum rate_i du/dx_i).
        points = np.stack(np.meshgrid(*[np.linspace(0, 1, cells + 1)] * dimensions, indexing="ij"))
        rates = np.array([1.0, -0.5, 0.25][:dimensions])
        sines = np.sin(np.pi * points)
        exact = sines.prod(axis=0)
        gradient = [np.pi * np.cos(np.pi * x) * np.delete(sines, i, axis=0).prod(axis=0) for i, x in enumerate(points)]
        coefficient = np.exp(np.tensordot(rates, points, 1))
        forcing = coefficient * (dimensions * np.pi**2 * exact - np.tensordot(rates, gradient, 1))
        return np.abs(solve(coefficient, forcing) - exact).max()

    errors = np.array([error(cells) for cells in (8, 16, 32)])
    assert np.log2(errors[:-1] / errors[1:]) == pytest.approx(2, abs=0.1)
    assert errors[-1] < 2e-3


def test_the_solver_keeps_the_flux_continuous_across_a_jump():
    x = np.linspace(0, 1, 256)  # the jump lies midway between two nodes
    flux_at_0 = (1 / 3 + 3 / 12) / (4 * (1 / 3 + 1 / 12))
    exact = np.where(x < 0.5, (flux_at_0 * x - x**2 / 2) / 3, (flux_at_0 * (x - 1) - (x**2 - 1) / 2) / 12)
    assert solve(np.where(x < 0.5, 3.0, 12.0)) == pytest.approx(exact, abs=1e-6)


def test_a_random_field_is_the_same_on_every_grid():
    amplitudes = draw_amplitudes(np.random.RandomState(0), 16, 2)
    assert np.array_equal(threshold(amplitudes, 16), threshold(amplitudes, 48)[::3, ::3])


@pytest.mark.parametrize("dimensions", [1, 2, 3])
def test_generated_resolutions_sample_the_same_solutions(dimensions):
    data = generated(dimensions, train_resolution=8)
    x, y = data.train.tensors
    assert x.shape == y.shape == (3, 1, *[8] * dimensions)
    assert x.dtype == y.dtype == torch.float32
    assert x.unique().tolist() == [3, 12]
    assert (y[:, :, 0] == 0).all()
    assert (y[(..., *[slice(1, None)] * dimensions)] > 0).all()
    assert list(data.test) == [8, 16]
    for coarse, fine in zip(data.test[8].tensors, data.test[16].tensors, strict=True):
        assert torch.equal(coarse, fine[(..., *[slice(None, None, 2)] * dimensions)])
    assert "generated" in data.description


def test_resolutions_solved_on_different_grids_agree():
    data = generated(test_resolutions=[16, 24, 64])
    x, y = (tensor[..., ::2, ::2] for tensor in data.test[16].tensors)
    for size in (24, 64):
        other_x, other_y = (tensor[..., :: size // 8, :: size // 8] for tensor in data.test[size].tensors)
        assert torch.equal(x, other_x)
        assert (y - other_y).norm() / y.norm() < 0.03


def test_generation_is_deterministic_with_independent_streams(cache):
    first = generated()
    shutil.rmtree(cache)
    again, more_tests = generated(), generated(generated_test_samples=3)
    assert same(first.train, again.train) and same(first.test[32], again.test[32])
    assert first.fingerprint == again.fingerprint != more_tests.fingerprint
    assert same(first.train, more_tests.train)
    targets = torch.cat([part.tensors[1] for part in (first.train, first.validation, first.test[16])])
    assert len(targets.unique(dim=0)) == 6


def test_generation_is_announced_and_done_once(caplog):
    with caplog.at_level(logging.INFO, "shardwise.data.darcy.generate"):
        generated(), generated()
    assert [message.split()[0] for message in caplog.messages] == ["Generating"]


def test_a_damaged_cache_file_is_named(cache):
    generated()
    (path,) = cache.rglob("*.safetensors")
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(ShardwiseError, match=r"safetensors cannot be read.*delete it"):
        generated()


@pytest.mark.parametrize(
    ("dimensions", "options", "message"),
    [
        (2, {"path": Path("data"), "download": True}, "data.path and data.download"),
        (2, {"path": Path("~no-such-user/data")}, "data.path"),
        (2, {"train_resolution": 0}, "data.train_resolution"),
        (2, {"test_resolutions": []}, "data.test_resolutions"),
        (2, {"test_resolutions": [16, -1]}, "data.test_resolutions"),
        (2, {"validation_fraction": 0}, "data.validation_fraction"),
        (2, {"validation_fraction": 1}, "data.validation_fraction"),
        (2, {"validation_fraction": float("nan")}, "data.validation_fraction"),
        (2, {"generated_train_samples": 1}, "data.generated_train_samples"),
        (2, {"generated_test_samples": 0}, "data.generated_test_samples"),
        (1, {"generated_train_samples": 10**6}, "data.generated_train_samples"),
        (2, {"train_resolution": 10**6}, "data.train_resolution.*up to 512"),
        (3, {"train_resolution": 64}, "data.test_resolutions.*up to 64"),
        (3, {"generated_train_samples": 50_000}, "over the limit"),
        (4, {}, "model.n_modes"),
    ],
)
def test_bad_options_are_named(dimensions, options, message, cache):
    with pytest.raises(ShardwiseError, match=message):
        generated(dimensions, **options)
    assert not cache.exists()


@pytest.mark.parametrize("shared", [False, True])
def test_holding_out_in_place_keeps_every_pair_and_the_file(folder, monkeypatch, shared):
    monkeypatch.setattr("shardwise.data.darcy.load._MOVED_VALUES", 3 * 64)
    x = fields(20, 1, 8, 8)
    y = x if shared else 2 * x
    torch.save({"x": x, "y": y}, folder / "darcy_train_8.pt")
    held = torch.from_numpy(np.random.RandomState(0).permutation(20) < 6)
    for _ in range(2):
        data = load_darcy(DarcyConfig(folder, validation_fraction=0.3), 2)
        assert all(map(torch.equal, data.train.tensors, (x[~held], y[~held])))
        assert all(map(torch.equal, data.validation.tensors, (x[held], y[held])))


def test_files_are_used_whole_and_nothing_is_written(folder, cache, monkeypatch):
    torch.save(pair(5, 16, 16), folder / "darcy_train_16.pt")
    before = sorted(folder.iterdir())
    monkeypatch.setenv("HOME", str(folder.parent))
    data = load_darcy(DarcyConfig(Path("~/my data"), generated_train_samples=2, generated_test_samples=1), 2)
    assert (data.resolution, len(data.train), len(data.validation)) == (8, 18, 2)
    assert {size: len(samples) for size, samples in data.test.items()} == {8: 3, 16: 2}
    targets = torch.cat([data.train.tensors[1], data.validation.tensors[1]])
    assert torch.equal(targets.unique(dim=0), fields(20, 1, 8, 8).unique(dim=0))
    assert sorted(folder.iterdir()) == before
    assert not cache.exists()

    chosen = load_darcy(DarcyConfig(folder, train_resolution=16, test_resolutions=[8, 8]), 2)
    assert (chosen.resolution, list(chosen.test)) == (16, [8])


@pytest.mark.parametrize(
    ("dimensions", "dtype"), [(1, torch.float64), (2, torch.bfloat16), (2, torch.uint8), (3, torch.int64)]
)
def test_any_real_type_is_read_with_or_without_channels(tmp_path, dimensions, dtype):
    x, y = (4 * fields(4, 3, *[8] * dimensions)).to(dtype), (4 * fields(4, *[8] * dimensions)).to(dtype)
    for split in ("train", "test"):
        torch.save({"x": x, "y": y}, tmp_path / f"darcy_{split}_8.pt")
    data = load_darcy(DarcyConfig(tmp_path), dimensions)
    assert (data.in_channels, data.out_channels) == (3, 1)
    torch.testing.assert_close(data.test[8].tensors, (x.float(), y.float()[:, None]), rtol=0, atol=0)


@pytest.mark.parametrize(("fraction", "held"), [(0.001, 1), (0.25, 5), (0.999, 19)])
def test_the_split_is_fixed_and_leaves_a_sample_on_each_side(folder, fraction, held):
    def load(seed):
        torch.manual_seed(seed)
        np.random.seed(seed)
        return load_darcy(DarcyConfig(folder, validation_fraction=fraction), 2)

    first, second = load(0), load(1)
    assert (len(first.train), len(first.validation)) == (20 - held, held)
    assert same(first.validation, second.validation)


def test_the_fingerprint_follows_the_contents_and_not_the_path(folder, tmp_path):
    def fingerprint(path, **options):
        return load_darcy(DarcyConfig(path, **options), 2).fingerprint

    copy = shutil.copytree(folder, tmp_path / "copy")
    assert fingerprint(copy) == fingerprint(folder) != fingerprint(folder, validation_fraction=0.5)
    changed = pair(20, 8, 8)
    changed["y"][7, 1, 1] += 1
    torch.save(changed, copy / "darcy_train_8.pt")
    assert fingerprint(copy) != fingerprint(folder)


def test_the_fingerprint_is_the_one_that_runs_have_stored(folder):
    sets = [pair(20, 1, 8, 8), pair(3, 1, 8, 8), pair(2, 1, 16, 16)]
    parts = [str(tuple(t.shape)).encode() + t.float().numpy().tobytes() for both in sets for t in both.values()]
    expected = f"xxh3-{xxhash.xxh3_128_hexdigest(b''.join(parts))}-validation2"
    assert load_darcy(DarcyConfig(folder), 2).fingerprint == expected


def test_files_and_arrays_that_are_not_used_are_named(folder, caplog):
    (folder / "README.md").touch()
    (folder / ".DS_Store").touch()
    load_darcy(DarcyConfig(folder), 2)
    assert not caplog.messages
    names = ["darcy_train_16.pt", "darcy_train_8_part2.pt", "darcy_val_8.pt"]
    for name in names:
        torch.save(pair(2, 16, 16), folder / name)
    (folder / "more").mkdir()
    torch.save(pair(3, 8, 8) | {"mask": fields(3, 8, 8)}, folder / "darcy_test_8.pt")
    load_darcy(DarcyConfig(folder), 2)
    files, arrays = caplog.messages
    assert all(str(folder / name) in files for name in [*names, "more"])
    assert "darcy_train_8.pt" not in files and "darcy_test_16.pt" not in files
    assert f"'mask' in {folder / 'darcy_test_8.pt'}" in arrays


def spoiled(key, index, value):
    contents = {"x": fields(3, 8, 8).double(), "y": fields(3, 8, 8)}
    contents[key][index] = value
    return contents


@pytest.mark.parametrize(
    ("split", "contents", "message"),
    [
        ("train", [fields(3, 8, 8)], "holds a list"),
        ("train", {"x": fields(3, 8, 8), "u": fields(3, 8, 8)}, r"no key 'y'.*\['x', 'u'\]"),
        ("train", {"x": [1.0], "y": [1.0]}, "not a tensor"),
        ("train", {"x": np.ones((3, 8, 8)), "y": np.ones((3, 8, 8))}, "NumPy"),
        ("train", {"x": fields(3, 8, 8), "y": fields(3, 8, 8) * 1j}, "real and dense"),
        ("train", {"x": fields(3, 8, 8), "y": fields(4, 8, 8)}, "3 samples, but 'y' has 4"),
        ("train", {"x": fields(3, 8, 8), "y": fields(3, 8, 7)}, r"'y' has shape \(3, 8, 7\)"),
        ("train", pair(3, 16, 16), "resolution 8 in the file's name"),
        ("train", pair(3, 8, 8, 1), r"\(samples, channels, 8, 8\)"),
        ("train", pair(8, 8), "2-D model.n_modes"),
        ("train", pair(3, 8, 8, 8), "3-D fields.*model.n_modes is 2-D"),
        ("train", pair(1, 8, 8), "1 sample"),
        ("test", pair(0, 8, 8), "empty"),
        ("test", pair(3, 2, 8, 8), "2 channel.*1 in darcy_train_8.pt"),
        ("train", spoiled("y", (2, 3, 3), torch.nan), "sample 2 of 'y' has NaN"),
        ("test", spoiled("x", (1, 0, 0), 1e300), "sample 1 of 'x' has NaN or infinite"),
        ("test", spoiled("y", 1, 0), "sample 1 of 'y' is all zero"),
    ],
)
def test_bad_contents_name_the_file_and_cause(folder, split, contents, message):
    torch.save(contents, folder / f"darcy_{split}_8.pt")
    with pytest.raises(ShardwiseError, match=f"darcy_{split}_8.pt.*{message}"):
        load_darcy(DarcyConfig(folder), 2)


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda whole: whole[:50], lambda whole: whole[:-100], lambda _: b"<html>", lambda _: b"hello"],
)
def test_a_damaged_file_is_named_in_one_line(folder, damage):
    path = folder / "darcy_train_8.pt"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ShardwiseError, match=r"darcy_train_8.pt is .*not a torch file[^\n]*$"):
        load_darcy(DarcyConfig(folder), 2)


@pytest.mark.parametrize("dump", [torch.save, pickle.dump])
def test_code_in_a_file_is_not_run(folder, tmp_path, dump):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with (folder / "darcy_train_8.pt").open("wb") as file:
        dump({"x": MakesFolder()}, file)
    with pytest.raises(ShardwiseError, match=r"darcy_train_8.pt.*can run code"):
        load_darcy(DarcyConfig(folder), 2)
    assert not (tmp_path / "ran").exists()


def test_missing_data_are_never_replaced_by_generated_data(folder):
    def refused(message, path, **options):
        with pytest.raises(ShardwiseError, match=message):
            load_darcy(DarcyConfig(path, **options), 2)

    refused("absent does not exist", folder / "absent")
    refused("give the folder", folder / "darcy_train_8.pt")
    refused("no darcy_train_<resolution>.pt", folder.parent)
    refused(r"darcy_train_16.pt does not exist.*\[8\]", folder, train_resolution=16)
    refused(r"darcy_test_32.pt does not exist.*\[8, 16\]", folder, test_resolutions=[8, 32])
    for path in folder.glob("darcy_test_*"):
        path.unlink()
    refused("no darcy_test_<resolution>.pt", folder)


@pytest.mark.skipif("SHARDWISE_DATA" not in os.environ, reason="needs SHARDWISE_DATA")
def test_neuraloperators_own_files():
    data = load_darcy(DarcyConfig(Path(os.environ["SHARDWISE_DATA"]) / "darcy"), 2)
    assert data.train.tensors[0].shape == (900, 1, 16, 16)
    assert [samples.tensors[1].shape for samples in data.test.values()] == [(50, 1, 16, 16), (50, 1, 32, 32)]
    assert all(tensor.is_contiguous() for tensor in data.test[32].tensors)
    assert data.normalizer.to_dict()["target_mean"] == pytest.approx([0.386], abs=0.002)


@pytest.fixture
def zenodo(monkeypatch):
    """Stands in for the network beneath neuraloperator's own download code."""
    import requests

    server = SimpleNamespace(archives={}, fetched=[], fault=None)
    for size in (16, 32, 64):
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w:gz") as tar:
            for split in ("train", "test"):
                torch.save(pair(4, size, size), contents := io.BytesIO())
                member = tarfile.TarInfo(f"darcy_{split}_{size}.pt")
                member.size = contents.tell()
                tar.addfile(member, io.BytesIO(contents.getvalue()))
        server.archives[f"darcy_{size}.tgz"] = archive.getvalue()

    def get(url, **_):
        if server.fault == "offline":
            raise requests.ConnectionError("no route to host")
        if url in server.archives:
            server.fetched.append(url)
            body = server.archives[url][: 100 if server.fault == "cut short" else None]
        else:
            listing = [
                {"key": key, "links": {"self": key}, "size": len(data), "checksum": f"md5:{md5(data)}"}
                for key, data in server.archives.items()
            ]
            body = json.dumps({"files": [] if server.fault == "withdrawn" else listing}).encode()
        response = requests.Response()
        response.status_code, response.raw = 503 if server.fault == "down" else 200, io.BytesIO(body)
        return response

    monkeypatch.setattr(requests, "get", get)
    return server


def md5(data):
    return hashlib.md5(data, usedforsecurity=False).hexdigest()


def test_the_download_fetches_what_is_asked_for_once(zenodo, cache, capsys):
    first, second = (load_darcy(DarcyConfig(download=True), 2) for _ in range(2))
    assert zenodo.fetched == ["darcy_16.tgz", "darcy_32.tgz"]
    assert (first.resolution, list(first.test)) == (16, [16, 32])
    assert first.fingerprint == second.fingerprint
    assert not list(cache.rglob("*.tgz"))
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("fault", ["offline", "down", "cut short", "withdrawn"])
def test_a_failed_download_says_what_to_fetch_and_is_not_kept(zenodo, fault):
    zenodo.fault = fault
    with pytest.raises(ShardwiseError, match=r"Fetch darcy_16.tgz, darcy_32.tgz from https.*--data.path"):
        load_darcy(DarcyConfig(download=True), 2)
    zenodo.fault = None
    assert len(load_darcy(DarcyConfig(download=True), 2).train) == 3


def test_an_impossible_download_is_refused_before_it_starts(zenodo):
    with pytest.raises(ShardwiseError, match=r"data.test_resolutions asks for 20.*421"):
        load_darcy(DarcyConfig(download=True, test_resolutions=[16, 20]), 2)
    with pytest.raises(ShardwiseError, match=r"model.n_modes is 3-D"):
        load_darcy(DarcyConfig(download=True), 3)
    assert not zenodo.fetched


def test_statistics_come_from_the_training_part_alone(folder):
    data = load_darcy(DarcyConfig(folder, validation_fraction=0.5), 2)
    x, y = data.train.tensors
    for encoded in (data.normalizer.encode_input(x), data.normalizer.encode_target(y)):
        assert (encoded.mean().item(), encoded.std(correction=0).item()) == pytest.approx((0, 1), abs=1e-5)


def test_the_normalizer_handles_tiny_and_constant_channels_and_survives_json():
    y = fields(6, 4, 8, 8) * torch.tensor([1e-12, 1e6, 0, 0]).view(4, 1, 1)
    y[:, 2] = 0.1
    normalizer = Normalizer.fit(y[:, :1], y)
    encoded = normalizer.encode_target(y)
    assert encoded.std(dim=(0, 2, 3), correction=0).tolist() == pytest.approx([1, 1, 0, 0], abs=1e-5)
    restored = Normalizer.from_dict(json.loads(json.dumps(normalizer.to_dict())))
    assert restored == normalizer
    torch.testing.assert_close(restored.decode_target(encoded), y, rtol=1e-5, atol=0)
    assert restored.decode_target(encoded.bfloat16()).dtype == torch.float32
    assert restored.decode_target(encoded[:0]).shape == (0, 4, 8, 8)
    assert restored.decode_target(encoded.to("meta")).is_meta


@pytest.mark.parametrize("unit", [1e-30, 1e-12, 1e12, 1e30])
def test_the_normalizer_does_not_depend_on_units(unit):
    x = fields(6, 4, 8, 8)
    x[:, 1], x[:, 2], x[:, 3] = 0, 0.1, 1
    x[0, 3, 0, 0] = 1 + 2**-22  # constant but for rounding
    plain, scaled = Normalizer.fit(x, x), Normalizer.fit(x * unit, x * unit)
    for given in (x, fields(2, 4, 8, 8)):
        torch.testing.assert_close(scaled.encode_input(given * unit), plain.encode_input(given))
        torch.testing.assert_close(scaled.decode_target(given) / unit, plain.decode_target(given))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dimensions", [1, 2])
def test_the_picture_does_not_depend_on_units(tmp_path, dimensions):
    def colours(unit):
        truth = fields(1, 1, *[8] * dimensions) * unit
        plot_fields(tmp_path / "fields.png", torch.full_like(truth, unit), truth, truth.flip(2), "Darcy flow")
        pixels = np.asarray(Image.open(tmp_path / "fields.png").convert("RGB")).astype(int)
        return pixels * (np.ptp(pixels, axis=2, keepdims=True) > 0)  # without the labels, which are grey

    expected = colours(1)
    assert expected.any()
    for unit in (2.0**-100, 2.0**100):
        assert np.array_equal(colours(unit), expected)


def test_the_normalizer_trains_after_it_has_evaluated():
    y = fields(2, 1, 8)
    normalizer = Normalizer.fit(y, y)
    with torch.inference_mode():
        normalizer.decode_target(y)
    normalizer.decode_target(y.requires_grad_()).sum().backward()
    assert y.grad.unique().tolist() == normalizer.to_dict()["target_std"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dimensions", [1, 2, 3])
def test_perfect_and_diverged_predictions_are_drawn(tmp_path, dimensions):
    truth = fields(2, 2, *[8] * dimensions)
    prediction = torch.stack([truth[0], truth[1] * torch.nan])
    plot_fields(tmp_path / "fields.png", torch.ones_like(truth), truth, prediction, "Darcy flow")
    assert (tmp_path / "fields.png").read_bytes().startswith(b"\x89PNG")
