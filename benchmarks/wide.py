"""All that is not the training step, at one size and at ten times it: data preparation, `predict` and `--help`.

Each figure is a whole new process, imports included. The inputs are generated, and deleted afterwards.
"""

import gzip
import io
import os
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
import xarray as xr
from PIL import Image
from pyarrow.parquet import write_table

from measuring import BIN, ROOT, gibibytes, print_header, print_row

Writer = Callable[[Path, int], None]
SCALES = (1, 10)
RANDOM = np.random.default_rng(0)
# A process inherits its parent's peak, so a small one stands between this one and the command.
PEAK = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL); "
    "print(1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)
DARCY = "from shardwise.data.darcy import *; load_darcy(DarcyConfig({}), 2)"
TEXT = "from shardwise.data.text import *; load_text(TextConfig({})).windows('train', 16)"
IMAGES = "from shardwise.data.images import *; load_images(ImageConfig({}), 'mnist', ImageFormat(3, 32, (0,), (1,)))"
WEATHER = "from shardwise.data.weather import *; load_weather(WeatherConfig({}))"


def darcy_files(folder: Path, samples: int) -> None:
    for split, count in (("train", samples), ("test", samples // 10)):
        torch.save({key: torch.rand(count, 43, 43) for key in "xy"}, folder / f"darcy_{split}_43.pt")


def text_files(folder: Path, tokens: int) -> None:
    """With a word of the vocabulary for every hundred tokens."""
    words = np.array([f"w{number:x} " for number in range(tokens // 100)], object)
    for split, count in (("train", tokens), ("valid", tokens // 10), ("test", tokens // 10)):
        text = words[(len(words) * RANDOM.random(count) ** 4).astype(int)]
        text[::57] = "\n"
        (folder / f"{split}.txt").write_text("".join(text))


def idx_files(folder: Path, count: int) -> None:
    images, labels = RANDOM.integers(0, 256, (count, 32, 32), np.uint8), RANDOM.integers(0, 10, count, np.uint8)
    for name, array in (("images-idx3", images), ("labels-idx1", labels)):
        header = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape)
        (folder / f"train-{name}-ubyte.gz").write_bytes(gzip.compress(header + array.tobytes(), 0))


def encoded_images(count: int, form: str, height: int, width: int) -> list[bytes]:
    files = [io.BytesIO() for _ in range(101)]
    for file in files:
        Image.fromarray(RANDOM.integers(0, 256, (height, width, 3), np.uint8)).save(file, form)
    return list(islice(cycle([file.getvalue() for file in files]), count))


def parquet_file(folder: Path, count: int) -> None:
    images = [{"bytes": data} for data in encoded_images(count, "png", 32, 32)]
    write_table(pa.table({"image": images, "label": RANDOM.integers(0, 10, count)}), folder / "train.parquet")


def class_folders(folder: Path, count: int) -> None:
    for number, data in enumerate(encoded_images(count, "jpeg", 45, 61)):
        (inner := folder / f"class{number % 37}").mkdir(exist_ok=True)
        (inner / f"{number}.jpg").write_bytes(data)


def weather(times: int) -> xr.Dataset:
    axes = {
        "time": xr.date_range("2000-01-01", periods=times, freq="6h"),
        "level": [250, 500, 850],
        "lat": np.linspace(90, -90, 31),
        "lon": np.arange(60) * 6.0,
    }
    layouts = dict.fromkeys(("t2m", "msl"), ("time", "lat", "lon")) | dict.fromkeys("tz", tuple(axes))
    fields = {
        name: (dims, RANDOM.random([len(axes[dim]) for dim in dims], np.float32)) for name, dims in layouts.items()
    }
    return xr.Dataset(fields, axes)


def netcdf_files(folder: Path, times: int) -> None:
    record = weather(times)
    for start in range(0, times, 10):
        record.isel(time=slice(start, start + 10)).to_netcdf(folder / f"{start}.nc")


def zarr_store(folder: Path, times: int) -> None:
    record = weather(times)
    chunks = {name: {"chunks": (1, *variable.shape[1:])} for name, variable in record.data_vars.items()}
    record.to_zarr(folder, mode="w", zarr_format=2, encoding=chunks)


def story(folder: Path, words: int) -> None:
    (folder / "story.txt").write_text(" ".join(f"w{number}" for number in RANDOM.integers(0, 30_000, words)))


# The name, the size at 1x, what writes the files (None: the recipe generates them), and the code that loads them.
SOURCES: list[tuple[str, int, Writer | None, str]] = [
    ("Darcy, generated: {:,} samples", 100, None, DARCY),
    ("Darcy files: {:,} samples at 43x43", 1000, darcy_files, DARCY),
    ("text: {:,} tokens, a word for each 100", 2_000_000, text_files, TEXT),
    ("IDX: {:,} images", 20_000, idx_files, IMAGES),
    ("Parquet: {:,} PNGs", 2000, parquet_file, IMAGES),
    ("class folders: {:,} JPEGs", 2000, class_folders, IMAGES),
    ("NetCDF: {:,} times at 31x60, 10 a file", 100, netcdf_files, WEATHER),
    ("Zarr: {:,} times at 31x60, 1 a chunk", 100, zarr_store, WEATHER),
]
# The flags of a run that is over in a few steps.
TRAINING = {
    "mnist": "--data.generated_train_samples=64",
    "resnet": "--config=recipes/configs/resnet/cpu.yaml --data.generated_train_samples=64",
    "tfno": "--data.generated_train_samples=16 --data.generated_test_samples=4",
    "lstm": "--data.generated_tokens=3000 --data.generated_words=200000",
    "graphcast": "--data.path={weather} --test_steps=1",
}
# The recipe, the name, the size at 1x, what writes the input, and the arguments of predict.
PREDICTIONS: list[tuple[str, str, int, Writer | None, str]] = [
    ("mnist", "{:,} PNGs", 300, parquet_file, "{input}/train.parquet --output={output}.csv"),
    ("resnet", "{:,} JPEGs, `cpu.yaml`", 300, class_folders, "{input} --output={output}.json"),
    ("tfno", "{:,} fields at 43x43", 100, darcy_files, "{input}/darcy_train_43.pt --output={output}.npy"),
    ("lstm", "{:,} tokens, 200,000 words", 1000, story, "{input}/story.txt --output={output}.json"),
    ("graphcast", "{:,} steps at 31x60", 10, None, "{weather} --steps={size} --output={output}.nc"),
]


def measure(*command: object) -> str:
    started = time.perf_counter()
    result = subprocess.run(
        [sys.executable, "-c", PEAK, *map(str, command)], cwd=ROOT, capture_output=True, text=True, check=False
    )
    if result.returncode:
        sys.exit(f"failed: {' '.join(map(str, command))}\n{result.stderr[-2000:]}")
    return f"{time.perf_counter() - started:.1f} s, {gibibytes(int(result.stdout))}"


def written(scratch: Path, write: Writer | None, size: int) -> Path:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    if write:
        write(folder, size)
    return folder


def time_data(scratch: Path) -> None:
    for name, size, write, code in SOURCES:
        cells = []
        for count in (scale * size for scale in SCALES):
            options = repr(str(written(scratch, write, count))) if write else f"generated_train_samples={count}"
            cells.append([measure(sys.executable, "-c", code.format(options)) for _ in range(2)])
        first, cached = zip(*cells, strict=True)
        print_row(name.format(size), *first)
        print_row("the same, again", *cached)


def time_predictions(scratch: Path) -> None:
    record = written(scratch, netcdf_files, 20)
    for recipe, name, size, write, arguments in PREDICTIONS:
        flags = [flag.format(weather=record) for flag in TRAINING[recipe].split()]
        measure(sys.executable, f"recipes/{recipe}.py", *flags, "--epochs=1", f"--output={scratch / recipe}")
        cells = []
        for count in (scale * size for scale in SCALES):
            values = {"input": written(scratch, write, count), "output": scratch / "out", "weather": record}
            words = [word.format(size=count, **values) for word in arguments.split()]
            cells.append(measure(BIN / "shardwise", "predict", scratch / recipe, *words))
        print_row(f"`predict`, {recipe}: {name.format(size)}", *cells)


def time_help() -> None:
    commands = ("init", "compare", "sweep", "tune", "predict", "import-graphcast")
    groups = {
        "command": [(BIN / "shardwise",), *((BIN / "shardwise", command) for command in commands)],
        "recipe": [(sys.executable, f"recipes/{recipe}.py") for recipe in TRAINING],
    }
    for kind, group in groups.items():
        cells = [measure(*command, "--help") for command in group]
        print_row(f"`--help`, the slowest {kind}", max(cells, key=lambda cell: float(cell.split()[0])), "")


def main() -> None:
    # Not the system's temporary folder, which may lie in memory.
    (ROOT / "runs").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ROOT / "runs") as scratch:
        os.environ["SHARDWISE_CACHE"] = str(Path(scratch, "cache"))
        print_header("job, with its size at 1x", "1x: time, peak GiB", "10x: time, peak GiB")
        print_row("`import torch` alone", measure(sys.executable, "-c", "import torch"), "")
        time_data(Path(scratch))
        time_predictions(Path(scratch))
        time_help()


if __name__ == "__main__":
    main()
