import csv
import gzip
import io
import json
import logging
import os
import pickle
import shutil
import struct
import sys
import tarfile
import zlib
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pyarrow.parquet import write_table
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.transforms import functional as stock

from shardwise.classification.predict import predict
from shardwise.data.images import ImageConfig, ImageFormat, Transform, load_images, store
from shardwise.data.images.load import read_images
from shardwise.data.images.pixels import Encoded, decode, training_whites
from shardwise.errors import ShardwiseError
from shardwise.utils.formatting import csv_text

GREY = ImageFormat(1, 8, (0.1307,), (0.3081,))
COLOUR = ImageFormat(3, 16, (0.4, 0.5, 0.6), (0.2, 0.25, 0.3))
SPLITS = ("train", "validation", "test")


def load(path, format=COLOUR, stock="cifar10", **options):
    return load_images(ImageConfig(path, **options), stock, format)


def lengths(images):
    return tuple(len(getattr(images, split)) for split in SPLITS)


def noise(*shape, seed=0):
    return np.random.RandomState(seed).randint(256, size=shape).astype(np.uint8)


def encode(image, format="PNG", **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, format, **options)
    return file.getvalue()


def read(data, channels, size):
    return decode(Encoded("x", data), channels, size, {"integer": 65535, "float": 1})


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def class_folders(root, count=10, classes=("cat", "dog"), seed=0):
    for label, name in enumerate(classes):
        for number in range(count):
            put(root / name / f"{number}.png", encode(noise(8, 8, 3, seed=seed + 100 * label + number)))
    return root


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.tobytes()


def idx_folder(raw, suffix="", pack=bytes):
    for stem, count in (("train", 40), ("t10k", 10)):
        put(raw / f"{stem}-images-idx3-ubyte{suffix}", pack(idx(noise(count, 8, 8, seed=count))))
        put(raw / f"{stem}-labels-idx1-ubyte{suffix}", pack(idx(np.arange(count, dtype=np.uint8) % 10)))
    return raw


def cifar_folder(folder):
    for seed, name in enumerate([*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]):
        data = np.asarray(noise(4, 3072, seed=seed), order="CF"[seed % 2])
        put(folder / name, pickle.dumps({b"data": data, b"labels": [0, 1, 0, 1]}, protocol=4))
    put(folder / "batches.meta", pickle.dumps({b"label_names": [b"cat", b"dog"]}))
    return folder


def table(labels, column="img", names=None):
    images = [{"bytes": encode(noise(8, 8, 3, seed=row)), "path": None} for row in range(len(labels))]
    features = {column: {"_type": "Image"}, "label": {"names": names, "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if names else None
    return pa.table({column: images, "label": labels}, metadata=metadata)


def parquet(path, *arguments, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    write_table(table(*arguments, **options), path)
    return path


def palette():
    image = Image.new("P", (4, 4), 1)
    image.putpalette([0, 0, 0, 9, 9, 9])
    return encode(image, transparency=1)


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (encode(Image.new("L", (5, 9), 70)), (70, 70, 70)),
        (encode(Image.new("1", (4, 4), 1)), (255, 255, 255)),
        (encode(Image.new("RGBA", (4, 4), (200, 0, 0, 128))), (227, 127, 127)),
        (encode(Image.new("LA", (4, 4), (0, 0))), (255, 255, 255)),
        (palette(), (255, 255, 255)),
        (encode(np.full((4, 4), 100 * 257, np.uint16)), (100, 100, 100)),
        (encode(np.full((4, 4), 0.2, np.float32), "TIFF"), (51, 51, 51)),
        (encode(Image.new("CMYK", (40, 30), (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
        (encode(Image.new("RGB", (1, 5000), (1, 2, 3))), (1, 2, 3)),
    ],
    ids=["grey", "bits", "rgba", "grey-alpha", "palette", "16-bit", "float", "cmyk", "sliver"],
)
def test_every_mode_is_read_as_it_looks(data, colour):
    pixels = read(data, 3, 6)
    assert pixels.shape == (3, 6, 6)
    assert np.abs(pixels.transpose(1, 2, 0) - np.array(colour)).max() <= 1
    assert abs(read(data, 1, 6).mean() - np.dot(colour, [0.299, 0.587, 0.114])) <= 1


def test_a_photo_is_turned_upright():
    upright, exif = noise(8, 8, 3), Image.Exif()
    exif[0x0112] = 6
    assert (read(encode(np.rot90(upright), exif=exif), 3, 8) == upright.transpose(2, 0, 1)).all()


@pytest.mark.parametrize("shape", [(50, 31), (20, 67), (7, 9), (40, 40)])
def test_reading_is_torchvisions_resize_and_centre_crop(shape):
    image = Image.fromarray(noise(*shape, 3))
    expected = stock.pil_to_tensor(stock.center_crop(stock.resize(image, 16), 16)).int().numpy()
    assert np.abs(read(encode(image), 3, 16) - expected).max() <= 1


def test_an_untidy_folder(tmp_path):
    class_folders(tmp_path)
    put(tmp_path / "cat/trip/day 1/IMG.JPG", encode(noise(30, 50), "JPEG"))
    (tmp_path / "cat/trip/loop").symlink_to(tmp_path / "cat")
    for name in [".DS_Store", "cat/._0.png", "dog/Thumbs.db", "dog/notes.txt", ".ipynb_checkpoints/a.png"]:
        put(tmp_path / name, b"clutter")
    put(tmp_path / "__MACOSX/cat/0.png", b"clutter")
    before = sorted(os.walk(tmp_path))
    images = load(tmp_path)
    assert (images.classes, lengths(images), images.workers) == (["cat", "dog"], (18, 1, 2), 0)
    assert "validation and test images held out" in images.description
    pixels, labels, numbers = images.train.tensors
    assert (pixels.shape, pixels.dtype, labels.dtype) == ((18, 3, 16, 16), torch.uint8, torch.int64)
    assert numbers.tolist() == list(range(18))
    assert sorted(os.walk(tmp_path)) == before


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        ({"train": 10, "test": 3}, (19, 1, 6)),
        ({"Train": 10, "val": 3}, (19, 1, 6)),
        ({"set/train": 10, "set/validation": 2, "set/test": 3}, (20, 4, 6)),
        ({"train": 10}, (17, 1, 2)),
    ],
)
def test_the_users_splits_are_kept(tmp_path, folders, expected):
    for name, count in folders.items():
        class_folders(tmp_path / name, count)
    images = load(tmp_path, generated_train_samples=5)
    assert lengths(images) == expected
    assert images.test[0][0].shape == (3, 8, 8)


def test_a_class_may_be_called_train_and_be_missing_from_the_test_set(tmp_path):
    assert load(class_folders(tmp_path / "a", classes=["bus", "train"])).classes == ["bus", "train"]
    class_folders(tmp_path / "b/train")
    class_folders(tmp_path / "b/test", 2, ["dog"])
    assert load(tmp_path / "b").test.tensors[1].tolist() == [1, 1]


def test_held_out_images_are_spread_over_the_classes_and_never_trained_on(tmp_path):
    images = load(parquet(tmp_path / "all.parquet", [0] * 100 + [1] * 50 + [2]), validation_fraction=0.2)
    counts = [Counter(getattr(images, split).tensors[1].tolist()) for split in SPLITS]
    assert counts == [{0: 72, 1: 36, 2: 1}, {0: 18, 1: 9}, {0: 10, 1: 5}]
    assert len(torch.cat([getattr(images, split).tensors[0] for split in SPLITS]).unique(dim=0)) == 151


def test_a_streamed_folder_gives_the_same_samples(tmp_path):
    root = class_folders(tmp_path / "set")
    held, streamed = load(root), load(root, memory_gb=0, workers=1)
    assert isinstance(held.train, TensorDataset)
    assert streamed.workers == 1
    assert load(root, memory_gb=0).workers >= 1
    for split in SPLITS:
        (batch,) = DataLoader(getattr(streamed, split), 100)
        torch.testing.assert_close(batch, list(getattr(held, split).tensors), rtol=0, atol=0)
    assert load(shutil.copytree(root, tmp_path / "copy"), memory_gb=0).fingerprint == streamed.fingerprint

    for file in root.glob("cat/*"):
        file.write_bytes(file.read_bytes()[:100])
    batches = iter(DataLoader(streamed.train, 100, num_workers=1))
    with pytest.raises(ShardwiseError, match=r"\A\S+cat/\d\.png cannot be read as an image: .*truncated.*\Z"):
        next(batches)
    assert not list(batches)  # this stops the worker, for which the garbage collector would wait 5 s


def test_the_cache_follows_the_files_and_the_fingerprint_their_contents(tmp_path, monkeypatch):
    root = class_folders(tmp_path / "set")
    first = load(root)
    assert load(shutil.copytree(root, tmp_path / "copy")).fingerprint == first.fingerprint
    with monkeypatch.context() as patch:
        patch.setattr(Image, "open", None)
        assert load(root).fingerprint == first.fingerprint != load(root, validation_fraction=0.3).fingerprint
    put(root / "cat/0.png", encode(noise(8, 8, 3, seed=999)))
    assert load(root).fingerprint != first.fingerprint


def test_a_streamed_fingerprint_covers_contents_and_labels_and_is_remembered(tmp_path, monkeypatch):
    for label, name in enumerate(["cat", "dog"]):
        for number in range(10):  # of one size, and named alike in both classes
            put(tmp_path / name / f"{number}.bmp", encode(noise(8, 8, 3, seed=10 * label + number), "BMP"))
    first = load(tmp_path, memory_gb=0).fingerprint
    with monkeypatch.context() as patch:
        patch.setattr(store, "file_contents", None)
        patch.setattr(Image, "open", None)
        assert load(tmp_path, memory_gb=0).fingerprint == first
    for old, new in [("cat", "x"), ("dog", "cat"), ("x", "dog")]:
        (tmp_path / old).rename(tmp_path / new)
    swapped = load(tmp_path, memory_gb=0).fingerprint
    put(tmp_path / "cat/0.bmp", encode(noise(8, 8, 3, seed=99), "BMP"))
    assert len({first, swapped, load(tmp_path, memory_gb=0).fingerprint}) == 3


def test_fingerprints_are_those_that_stored_runs_have():
    stored, format = Path(__file__).parents[1] / "stored", ImageFormat(1, 28, (0.1307,), (0.3081,))
    assert (
        load(stored / "data/images", format, memory_gb=0).fingerprint.in_format_1()
        == "xxh3-9de104da5491bd3aaccc616d14f1fac5"
    )
    assert load(stored / "data/images", format).fingerprint == "xxh3-f8d4938072c1763498819539c2c5a7d9"
    assert load(None, format, generated_train_samples=20).fingerprint == "xxh3-4a5c796808060e99d13dd9354795a179"


@pytest.mark.parametrize(
    "names",
    [
        "training_set val_set test_set",
        "TrainSet ValSet TestSet",
        "seg_train/seg_train seg_val/seg_val seg_test/seg_test",
        "train2017 eval holdout",
        "Training valdata Testing",
        "train pets_dev held-out",
    ],
)
def test_split_names_in_any_spelling(tmp_path, names, caplog):
    for name, count in zip(names.split(), (10, 2, 3), strict=True):
        class_folders(tmp_path / "folders" / name, count)
        parquet(tmp_path / "tables" / f"{Path(name).name}.parquet", ["cat", "dog"] * count)
    for images in (load(tmp_path / "folders"), load(tmp_path / "tables")):
        assert (images.classes, lengths(images)) == (["cat", "dog"], (20, 4, 6))
    assert "Not using" not in caplog.text


@pytest.mark.parametrize(
    "names", ["learn exam", "a/a b/b", "training_set exam", "seg_train other", "val_set test_set", "train1 train2"]
)
def test_splits_never_become_the_classes(tmp_path, names):
    for name in names.split():
        class_folders(tmp_path / name)
    with pytest.raises(ShardwiseError, match=f" {Path(names.split()[0]).name}/|test_set/ but no train"):
        load(tmp_path)


def test_splits_without_class_folders_are_refused(tmp_path):
    with pytest.raises(ShardwiseError, match="has no class"):
        load(class_folders(tmp_path, classes=["training_set", "test_set"]))


@pytest.mark.parametrize(
    "classes", ["test_tube train training_shoes", "test_tube/glass training_shoes/red", "cat/images dog/images"]
)
def test_classes_may_look_like_splits(tmp_path, classes):
    images = load(class_folders(tmp_path, classes=classes.split()))
    assert images.classes == [name.split("/")[0] for name in classes.split()]


def test_what_is_not_used_is_named_at_every_start(tmp_path, caplog):
    for name in ("train", "test", "train2", "extra"):
        class_folders(tmp_path / "a" / name)
        parquet(tmp_path / "b" / f"{name}.parquet", ["cat", "dog"] * 10)
    put(tmp_path / "a/train/cat/scan.dcm", b"")
    parquet(tmp_path / "b/val.parquet", [-1])
    for folder, names in 2 * [("a", "extra, train2, scan.dcm,"), ("b", "extra.parquet train2.parquet val.parquet")]:
        caplog.clear()
        assert lengths(load(tmp_path / folder)) == (19, 1, 20)
        assert all(name in caplog.text.replace(": not", ",") for name in names.split())
    caplog.clear()
    assert len(list(read_images(tmp_path / "a", COLOUR))) == 80
    assert "scan.dcm" in caplog.text


def test_options_without_effect_are_named(tmp_path, caplog):
    for name in SPLITS:
        class_folders(tmp_path / name, 2)
    load(tmp_path, generated_train_samples=5, workers=0)
    assert "no effect" not in caplog.text
    load(tmp_path, validation_fraction=0.3, workers=2)
    assert "data.validation_fraction 0.3 has no effect" in caplog.text
    assert "data.workers 2 has no effect" in caplog.text


def test_a_class_in_two_unicode_forms_is_one(tmp_path):
    composed, decomposed = "caf\u00e9", "cafe\u0301"
    for split, names in {"train": [composed, decomposed, "tea"], "test": [composed, "tea"]}.items():
        class_folders(tmp_path / "a" / split, classes=names)
        parquet(tmp_path / "b" / f"{split}.parquet", names * 10)
    for images in (load(tmp_path / "a"), load(tmp_path / "b")):
        assert images.classes == [decomposed, "tea"]
        assert Counter(images.test.tensors[1].tolist()) == {0: 10, 1: 10}


RAMP = np.linspace(0, 1, 64).reshape(8, 8)


def deep(values):
    """A float or 32-bit TIFF, or a 16-bit PNG. Pillow cannot write one in colour."""
    if values.ndim == 2:
        return encode(values, "PNG" if values.dtype == np.uint16 else "TIFF")
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", 8, 8, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND"]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def deep_folders(root, values):
    for name in ("train/a/0", "train/a/1", "train/b/0", "train/b/1", "test/a/0"):
        put(root / f"{name}.png", deep(values))
    return root


@pytest.mark.parametrize("memory_gb", [0, 1])
@pytest.mark.parametrize(
    ("white", "dtype", "channels"),
    [
        *[(2**bits - 1, np.uint16, channels) for bits in (8, 10, 12, 14, 16) for channels in (1, 3)],
        (2**20 - 1, np.int32, 1),
        *[(white, np.float32, 1) for white in (0.01, 1, 1.02, 255, 3000)],
    ],
)
def test_deep_images_keep_their_picture_and_brightness_in_training_and_predict(
    tmp_path, white, dtype, channels, memory_gb
):
    picture = RAMP if channels == 1 else np.stack([RAMP, RAMP.T, 1 - RAMP], 2)
    format = ImageFormat(channels, 8, (0.5,), (0.5,))
    deep_folders(tmp_path, (picture * white).astype(dtype))
    dark = put(tmp_path / "test/b/0.png", deep((picture * white / 20).astype(dtype)))
    test = load(tmp_path, format, memory_gb=memory_gb).test
    expected = np.atleast_3d(picture).transpose(2, 0, 1) * 255
    assert np.abs(test[0][0].numpy() - expected).max() <= 1
    assert np.abs(test[1][0].numpy() - expected / 20).max() <= 1
    ((_, pixels),) = read_images(dark, ImageFormat.from_dict(json.loads(json.dumps(format.to_dict()))))
    assert (pixels == test[1][0].numpy()).all()


@pytest.mark.parametrize("memory_gb", [0, 1])
@pytest.mark.parametrize(
    ("usual", "odd", "dtype", "message"),
    [
        (RAMP, RAMP - 0.5, np.float32, "values from -0.5 to 0.5"),
        (RAMP, RAMP * np.nan, np.float32, "NaN"),
        (RAMP, RAMP * 255, np.float32, "nearly black"),
        (RAMP * 4095, RAMP * 65535, np.uint16, "nearly black"),
        (RAMP * 3000, RAMP * 3000 - 1000, np.int32, "values from -1000"),
    ],
)
def test_values_that_one_scale_cannot_show_are_refused(tmp_path, usual, odd, dtype, message, memory_gb):
    put(deep_folders(tmp_path, usual.astype(dtype)) / "test/b/odd.png", deep(odd.astype(dtype)))
    with pytest.raises(ShardwiseError, match=rf"\A\S+odd\.png.*{message}"):
        load(tmp_path, memory_gb=memory_gb)


@pytest.mark.parametrize("memory_gb", [0, 1])
@pytest.mark.parametrize(("train", "test", "dtype"), [(255, 1, np.float32), (65535, 4095, np.uint16)])
def test_a_split_on_another_scale_is_refused(tmp_path, train, test, dtype, memory_gb):
    deep_folders(tmp_path, (RAMP * train).astype(dtype))
    for name in "ab":
        put(tmp_path / f"test/{name}/0.png", deep((RAMP * test).astype(dtype)))
    with pytest.raises(ShardwiseError, match=rf"test/a/0\.png and the rest of its split stay within {test},"):
        load(tmp_path, memory_gb=memory_gb)


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("compression", [1, 8], ids=["raw", "deflate"])
def test_a_colour_tiff_of_12_bit_values(order, compression):
    values = np.random.RandomState(0).randint(4096, size=(8, 8, 3))
    strip = values.astype(f"{order}u2").tobytes()
    strip = zlib.compress(strip) if compression == 8 else strip
    tags = {256: 8, 257: 8, 258: 16, 259: compression, 262: 2, 273: 122, 277: 3, 278: 8, 279: len(strip)}
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, len(tags))
    entries = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    image = Encoded("x", header + entries + bytes(4) + strip)
    pixels = decode(image, 3, 8, training_whites([image]))
    assert np.abs(pixels.transpose(1, 2, 0) - values / 4095 * 255).max() <= 0.51


def test_predict_refuses_a_scale_that_the_model_does_not_know(tmp_path, caplog):
    twelve, sixteen = (put(tmp_path / f"{top}.png", deep((RAMP * top).astype(np.uint16))) for top in (4095, 65535))
    assert next(read_images(sixteen, ImageFormat(1, 8, (0,), (1,))))[1].max() == 255
    with pytest.raises(ShardwiseError, match=r"4095\.png .*no scale"):
        next(read_images(twelve, ImageFormat(1, 8, (0,), (1,))))
    with pytest.raises(ShardwiseError, match=r"65535\.png .*4095 as white"):
        next(read_images(sixteen, ImageFormat(1, 8, (0,), (1,), {"integer": 4095})))
    assert next(read_images(twelve, ImageFormat(1, 8, (0,), (1,), {"integer": 65535})))[1].max() == 16
    assert "nearly black" in caplog.text


def test_a_damaged_cache_entry_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDWISE_CACHE", str(tmp_path / "cache"))
    load(class_folders(tmp_path / "set"))
    next(store.cache_folder().rglob("train.uint8")).write_bytes(b"x")
    with pytest.raises(ShardwiseError, match="delete it"):
        load(tmp_path / "set")


@pytest.mark.parametrize("memory_gb", [0, 1])
@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("train/dog/bad.jpg", b"<html>", r"dog/bad\.jpg is damaged"),
        ("train/dog/phone.HEIC", b"ftypheic", r"phone\.HEIC .* none of the formats"),
        ("train/bird/.DS_Store", b"", "bird holds no images"),
        ("train/loose.png", b"", r"loose\.png has no class"),
        ("test/fox/0.png", b"", "test has images of the class 'fox'"),
        ("test/0.png", b"", r"0\.png has no class"),
        ("extra/0.png", b"", "train/ beside extra/"),
    ],
)
def test_a_bad_folder_is_refused_by_name(tmp_path, name, data, message, memory_gb):
    class_folders(tmp_path / "train", 2)
    put(tmp_path / name, data)
    with pytest.raises(ShardwiseError, match=message):
        load(tmp_path, memory_gb=memory_gb)


def test_a_path_with_too_little_is_refused(tmp_path):
    for path, message in [
        (tmp_path / "absent", "does not exist"),
        (put(tmp_path / "a/notes.txt", b"").parent, "no training images"),
        (tmp_path / "a/notes.txt", "neither a Parquet file"),
        (class_folders(tmp_path / "b", 3, ["cat"]), "from 2 to"),
        (class_folders(tmp_path / "c", 1), "too few"),
        (class_folders(tmp_path / "d/test", 1).parent, "no train/"),
    ]:
        with pytest.raises(ShardwiseError, match=message):
            load(path)


def test_torchvisions_mnist_layouts(tmp_path):
    raw = idx_folder(tmp_path / "MNIST/raw", ".gz", gzip.compress)
    fashion = idx_folder(tmp_path / "FashionMNIST/raw")
    images = load(tmp_path, GREY, "mnist")
    assert (lengths(images), images.classes) == ((38, 2, 10), list("0123456789"))
    assert (images.test.tensors[0][:, 0].numpy() == noise(10, 8, 8, seed=10)).all()
    for path in (raw, raw.parent, idx_folder(raw), idx_folder(tmp_path / "unpacked", ".gz")):
        assert load(path, GREY).fingerprint == images.fingerprint
    assert load(fashion.parent, GREY).classes[9] == "Ankle boot"
    assert load(raw).test.tensors[0].equal(images.test.tensors[0].expand(-1, 3, -1, -1))
    with pytest.raises(ShardwiseError, match="several sets"):
        load(tmp_path)
    with pytest.raises(ShardwiseError, match=r"data\.memory_gb"):
        load(raw, memory_gb=1e-6)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (idx(noise(40, 8, 8))[:-1], "is truncated"),
        (gzip.compress(idx(noise(40, 8, 8)), mtime=0)[:-4], "is truncated"),
        (b"<html>", "is not an IDX file"),
        (bytes([0, 0, 8, 3]) + b"\xff" * 12, "the limit"),
        (idx(noise(39, 8, 8)), "has 39 images"),
    ],
    ids=["cut", "cut-gzip", "html", "huge", "short"],
)
def test_a_bad_idx_file_is_named(tmp_path, data, message):
    put(idx_folder(tmp_path) / "train-images-idx3-ubyte", data)
    with pytest.raises(ShardwiseError, match=f"train-images-idx3-ubyte.* {message}"):
        load(tmp_path)


def test_cifars_batches_packed_or_not(tmp_path):
    format = ImageFormat(3, 224, (0.5,), (0.5,))
    folder = cifar_folder(tmp_path / "a/cifar-10-batches-py")
    images = load(folder.parent, format)
    assert (images.classes, lengths(images)) == (["cat", "dog"], (19, 1, 4))
    assert (images.test.tensors[0].numpy() == noise(4, 3, 32, 32, seed=5)).all()
    assert load(folder, GREY, "mnist").test[0][0].shape == (1, 8, 8)
    archive = put(tmp_path / "b/cifar-10-python.tar.gz", b"")
    with tarfile.open(archive, "w:gz") as file:
        file.add(folder, folder.name)
    assert load(archive, format).fingerprint == load(archive.parent, format).fingerprint == images.fingerprint
    with pytest.raises(ShardwiseError, match="damaged"):
        load(put(archive, archive.read_bytes()[:30_000]))


def test_a_pickle_runs_nothing(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    put(cifar_folder(tmp_path) / "test_batch", pickle.dumps(MakesAFolder()))
    with pytest.raises(ShardwiseError, match=r"test_batch .*mkdir"):
        load(tmp_path)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("layout", ["{}.parquet", "plain_text/{}-00000-of-00001.parquet", "default/{}/0000.parquet"])
def test_the_hubs_parquet_layouts(tmp_path, layout):
    parquet(tmp_path / layout.format("train"), [0, 1] * 10, "image", ["dog", "cat"])
    parquet(tmp_path / layout.format("validation"), [0, 0, 1], "image", ["cat", "dog"])
    parquet(tmp_path / layout.format("test"), [-1] * 5, "image", ["dog", "cat"])
    put(tmp_path / "banner.png", b"")
    images = load(tmp_path)
    assert (images.classes, lengths(images)) == (["dog", "cat"], (19, 1, 3))
    assert images.test.tensors[1].tolist() == [1, 1, 0]


def test_bad_parquet_files_are_named(tmp_path):
    parquet(tmp_path / "train.parquet", ["b", "a"] * 5)
    assert load(tmp_path).classes == ["a", "b"]
    test = tmp_path / "test.parquet"
    for write, message in [
        (lambda: parquet(test, ["c"]), "has images of the class 'c'"),
        (lambda: parquet(test, [7]), "has the label 7"),
        (lambda: parquet(test, ["a", None]), "#1 has the label None"),
        (lambda: parquet(test, ["a"], "photo"), "needs a column named img or image"),
        (lambda: write_table(pa.table({"img": [b"?"], "label": ["a"]}), test), "#0 is damaged"),
        (lambda: put(test, b"<html>"), "not a Parquet file"),
    ]:
        write()
        with pytest.raises(ShardwiseError, match=rf"test\.parquet.*{message}"):
            load(tmp_path)
    with pytest.raises(ShardwiseError, match="1 of the 2 train"):
        load(parquet(tmp_path / "shards/train-00000-of-00002.parquet", [0, 1]).parent)


def test_the_download_happens_once(tmp_path, monkeypatch):
    import datasets

    def load_dataset(name):
        assert name == "uoft-cs/cifar10"
        return {split: datasets.Dataset(table([0, 1] * 10, names=["cat", "dog"])) for split in ("train", "test")}

    monkeypatch.setenv("SHARDWISE_CACHE", str(tmp_path))
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    images = load(None)
    assert (images.classes, lengths(images)) == (["cat", "dog"], (19, 1, 20))
    monkeypatch.setitem(sys.modules, "datasets", None)
    assert load(None).fingerprint == images.fingerprint


def test_a_failed_download_says_what_to_do_and_nothing_else(monkeypatch, capsys, caplog):
    def load_dataset(name):
        logging.getLogger("huggingface_hub.utils._http").warning("Retrying in 1s")
        raise ConnectionError("Couldn't reach the Hub")

    monkeypatch.setitem(sys.modules, "datasets", SimpleNamespace(load_dataset=load_dataset))
    with pytest.raises(ShardwiseError, match=r"reach the Hub.*ylecun/mnist.*--data\.path.*mnist/tiny\.yaml"):
        load(None, GREY, "mnist")
    assert not capsys.readouterr().err
    assert "Retrying" not in caplog.text


def test_generated_images_can_be_learned():
    format = ImageFormat(3, 224, (0.5,), (0.5,))
    images = load(None, format, generated_train_samples=100)
    assert "generated" in images.description
    assert (lengths(images), images.train[0][0].shape) == ((100, 50, 50), (3, 32, 32))
    assert images.train.tensors[0].equal(load(None, format, generated_train_samples=100).train.tensors[0])
    (train, labels, _), (test, answers, _) = images.train.tensors, images.test.tensors
    centres = torch.stack([train[labels == label].float().mean(0).flatten() for label in range(10)])
    assert (torch.cdist(test.flatten(1).float(), centres).argmin(1) == answers).float().mean() > 0.9


@pytest.mark.parametrize(
    "options",
    [{"validation_fraction": 0}, {"memory_gb": float("nan")}, {"workers": -1}, {"generated_train_samples": 10**9}],
)
def test_bad_options_are_refused(options):
    with pytest.raises(ShardwiseError, match=f"data.{next(iter(options))} must"):
        ImageConfig(**options)


def per_image(image, format):
    resized = stock.resize(image / 255, [format.size, format.size])
    return stock.normalize(resized, format.mean, format.std)


@pytest.mark.parametrize("format", [GREY, COLOUR])
@pytest.mark.parametrize("side", [5, 8, 16, 21])
def test_the_transform_is_torchvisions(format, side):
    images = torch.from_numpy(noise(3, format.channels, side, side))
    inputs = Transform(ImageFormat.from_dict(json.loads(json.dumps(format.to_dict()))), "cpu")(images)
    torch.testing.assert_close(inputs, torch.stack([per_image(image, format) for image in images]))
    assert inputs.stride() == torch.empty(inputs.shape, memory_format=torch.channels_last).stride()


def crops(image, padding, flip):
    padded, shifts = stock.pad(image, padding, padding_mode="reflect"), range(2 * padding + 1)
    plain = [stock.crop(padded, top, left, *image.shape[1:]) for top in shifts for left in shifts]
    return plain + [stock.hflip(crop) for crop in plain if flip]


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(
    format=st.sampled_from([GREY, COLOUR]),
    seed=st.integers(-(2**63), 2**64),
    epoch=st.integers(0, 1000),
    numbers=st.lists(st.integers(0, 2**40), min_size=1, max_size=4),
    padding=st.integers(0, 2),
    flip=st.booleans(),
    cutout=st.integers(0, 4),
)
def test_augmentation_is_torchvisions_and_ignores_the_batch(format, seed, epoch, numbers, padding, flip, cutout):
    images = torch.from_numpy(noise(len(numbers), format.channels, format.size, format.size))
    numbers, untouched, state = torch.tensor(numbers), images.clone(), torch.get_rng_state()
    batch = Transform(format, "cpu", seed, padding, flip, cutout).augmented(images, numbers, epoch)
    assert images.equal(untouched)
    assert torch.get_rng_state().equal(state)
    for image, number, inputs in zip(images, numbers, batch, strict=True):
        alone = Transform(format, "cpu", seed, padding, flip, cutout).augmented(image[None], number[None], epoch)
        assert alone[0].equal(inputs)
        cut = (inputs == 0).all(0)
        assert ((cutout + 1) // 2) ** 2 <= cut.sum() <= cutout**2
        candidates = torch.stack([per_image(crop, format) for crop in crops(image, padding, flip)])
        assert ((candidates - inputs) * ~cut).abs().amax((1, 2, 3)).min() < 1e-5


def test_every_crop_is_as_likely_and_epochs_and_seeds_are_unrelated():
    image, count = torch.from_numpy(noise(1, 8, 8)), 3600
    candidates = torch.stack([per_image(crop, GREY).flatten() for crop in crops(image, 1, True)])

    def choices(seed, epoch):
        inputs = Transform(GREY, "cpu", seed, 1, True).augmented(
            image.repeat(count, 1, 1, 1), torch.arange(count), epoch
        )
        return torch.cdist(inputs.flatten(1), candidates).argmin(1)

    first = choices(0, 0)
    assert (first.bincount(minlength=18) - 200).abs().max() < 60
    for other in (choices(0, 1), choices(1, 0), first.roll(1)):
        assert abs((first == other).sum() - 200) < 60


@pytest.mark.gpu
def test_a_gpu_augments_alike_and_never_waits():
    images, numbers = torch.from_numpy(noise(64, 3, 8, 8)), torch.arange(64)
    on_cpu, on_gpu = (Transform(COLOUR, device, 1, 2, True, 3) for device in ("cpu", "cuda"))
    batch = images.cuda(), numbers.cuda()
    torch.testing.assert_close(on_gpu.augmented(*batch, 0).cpu(), on_cpu.augmented(images, numbers, 0))
    torch.cuda.set_sync_debug_mode("error")
    try:
        on_gpu.augmented(*batch, 1)
    finally:
        torch.cuda.set_sync_debug_mode("default")


CLASSES = ["=1+1", "b", "c", "d", "e", "f"]


def classifier(about=None):
    return nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(3 * 16 * 16, len(CLASSES)))


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "shardwise.models.classifiers", SimpleNamespace(rebuild_classifier=classifier))
    torch.manual_seed(0)
    model, folder = classifier().eval(), tmp_path / "run"
    folder.mkdir()
    about = {"classes": CLASSES, "image_format": COLOUR.to_dict()}
    save_file(model.state_dict(), folder / "model.safetensors", {"shardwise": json.dumps(about)})
    return SimpleNamespace(folder=folder, probabilities=lambda x: model(Transform(COLOUR, "cpu")(x)).softmax(1))


def test_predict_sees_images_as_training_does(run, tmp_path, monkeypatch):
    monkeypatch.setattr("shardwise.classification.predict.BATCH_IMAGES", 3)
    for path, file in [
        (tmp_path / "a", parquet(tmp_path / "a/test.parquet", [0, 1] * 4)),
        (idx_folder(tmp_path / "b"), tmp_path / "b/t10k-images-idx3-ubyte"),
    ]:
        parquet(tmp_path / "a/train.parquet", [0, 1] * 4)
        values, labels = run.probabilities(load(path).test.tensors[0]).topk(5)
        assert f"{len(values)} images" in predict(run.folder, str(file), tmp_path / "new/out.json")
        rows = json.loads((tmp_path / "new/out.json").read_text())
        assert [row["file"] for row in rows] == [f"{file}#{row}" for row in range(len(values))]
        assert [row["class"] for row in rows] == [CLASSES[label] for label in labels[:, 0]]
        torch.testing.assert_close(torch.tensor([[top["probability"] for top in row["top5"]] for row in rows]), values)


def test_predict_takes_a_folder_of_mixed_images(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shapes = {"=x/a.png": (8, 8), "=x/b/c.PNG": (30, 20, 3), "=x/d.png": (4, 4, 4), "=x/e.png": (8, 8, 3)}
    for name, shape in shapes.items():
        put(Path(name), encode(noise(*shape)))
    put(Path("=x/.DS_Store"), b"")
    predict(run.folder, "=x", Path("out.csv"))
    rows = list(csv.DictReader(Path("out.csv").read_text().splitlines()))
    assert [row["file"] for row in rows] == [f"'{name}" for name in shapes]
    assert list(rows[0])[:4] + list(rows[0])[-1:] == ["file", "class", "probability", "class_2", "probability_5"]
    for name, row in zip(shapes, rows, strict=True):
        assert "with probability" in predict(run.folder, name, Path("one.json"))
        (alone,) = json.loads(Path("one.json").read_text())
        assert alone["probability"] == pytest.approx(float(row["probability"]), abs=1e-5)


def test_a_failed_prediction_leaves_the_last_one(run, tmp_path, monkeypatch):
    monkeypatch.setattr("shardwise.classification.predict.BATCH_IMAGES", 2)
    folder, output = class_folders(tmp_path / "in", 2), put(tmp_path / "out/old.csv", b"old")
    put(folder / "dog/z.png", b"?")
    for source, target, message in [
        (folder, output, r"z\.png is damaged"),
        (run.folder, output, "holds no images"),
        (folder, folder / "out.csv", "join the input"),
        (folder, output.with_suffix(".xlsx"), r"\.csv or \.json"),
    ]:
        with pytest.raises(ShardwiseError, match=message):
            predict(run.folder, str(source), target)
    assert [file.read_bytes() for file in output.parent.iterdir()] == [b"old"]


def test_text_stays_text_in_a_spreadsheet():
    assert csv_text([{"@a": "=1+1", "b": -1.5}, {"b": " +x,y"}]) == "'@a,b\r\n'=1+1,-1.5\r\n,\"' +x,y\"\r\n"
    assert csv_text([["-a", -1, None]]) == "'-a,-1,\r\n"


@pytest.mark.skipif("SHARDWISE_DATA" not in os.environ, reason="needs SHARDWISE_DATA")
def test_the_real_sets():
    data, format = Path(os.environ["SHARDWISE_DATA"]), ImageFormat(1, 28, (0.1307,), (0.3081,))
    mnist = load(data / "mnist", format, "mnist")
    assert lengths(mnist) == (57_000, 3_000, 10_000)
    assert mnist.test.tensors[1][:5].tolist() == [7, 2, 1, 0, 4]
    inputs = Transform(format, "cpu")(mnist.validation.tensors[0])
    assert (inputs.mean(), inputs.std()) == pytest.approx((0, 1), abs=0.02)
    cifar = load(data / "cifar10_subset", ImageFormat(3, 224, (0.5,), (0.5,)))
    assert (lengths(cifar), cifar.classes[0], cifar.train[0][0].shape) == ((4_750, 250, 1_000), "airplane", (3, 32, 32))
