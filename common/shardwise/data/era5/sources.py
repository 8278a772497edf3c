"""Finding the files and stores under a path, by their contents: the CDS has delivered zips that are named .nc."""

import shutil
import zipfile
import zlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple

import xxhash

from shardwise.cache import cached
from shardwise.errors import ShardwiseError

Format = Literal["netcdf", "grib", "zarr"]

SIGNATURES: dict[bytes, Format] = {
    b"CDF\x01": "netcdf",
    b"CDF\x02": "netcdf",
    b"CDF\x05": "netcdf",
    b"\x89HDF": "netcdf",
    b"GRIB": "grib",
}
ZIP_SIGNATURE = b"PK\x03\x04"
DATA_SUFFIXES = {".nc", ".nc4", ".netcdf", ".grib", ".grib1", ".grib2", ".grb", ".grb2", ".zip"}
ZARR_MARKERS = (".zgroup", ".zmetadata", "zarr.json")
MAX_STAMPED_CHUNKS = 5000


class Source(NamedTuple):
    location: str
    format: Format
    label: str
    """The name that the user knows it by."""
    stamp: str
    """Changes when the source does."""


def find_sources(path: str | Path) -> list[Source]:
    if url := as_url(path):
        return [Source(url, "zarr", url, "")]
    root = Path(path).expanduser()
    if not root.exists():
        raise ShardwiseError(f"{root} does not exist.")
    try:
        sources = list(_walk(root.resolve()))
    except OSError as error:
        raise ShardwiseError(f"{root} cannot be read: {error}.") from error
    if not sources:
        raise ShardwiseError(f"Found no NetCDF, GRIB or Zarr data in {root}.")
    return sources


def as_url(path: str | Path) -> str | None:
    scheme, separator, rest = str(path).partition(":/")  # a Path keeps only one of a URL's two slashes
    if not (separator and scheme.isalnum() and len(scheme) > 1):
        return None
    rest = rest.strip("/")
    # Public buckets, such as WeatherBench2's, need neither credentials nor Google's client this way.
    return f"https://storage.googleapis.com/{rest}" if scheme == "gs" else f"{scheme}://{rest}"


def _walk(path: Path) -> Iterator[Source]:
    if any((path / marker).exists() for marker in ZARR_MARKERS):
        yield Source(str(path), "zarr", str(path), _stamp(*path.iterdir(), *islice(_chunks(path), MAX_STAMPED_CHUNKS)))
    elif path.is_dir():
        for entry in sorted(path.iterdir()):
            if not entry.name.startswith("."):
                yield from _walk(entry)
    else:
        with path.open("rb") as file:
            signature = file.read(4)
        if signature in SIGNATURES:
            yield Source(str(path), SIGNATURES[signature], str(path), _stamp(path))
        elif signature == ZIP_SIGNATURE:
            yield from _unzip(path)
        elif path.suffix.lower() in DATA_SUFFIXES:
            raise ShardwiseError(f"{path} is not NetCDF, GRIB or a zip. If its download failed, repeat or remove it.")


def _chunks(folder: Path) -> Iterator[Path]:
    for entry in sorted(folder.iterdir()):
        yield from _chunks(entry) if entry.is_dir() else [entry]


def _stamp(*paths: Path) -> str:
    states = sorted((str(path), (status := path.stat()).st_size, status.st_mtime_ns) for path in paths)
    return xxhash.xxh3_64_hexdigest(repr(states).encode())


def _unzip(path: Path) -> Iterator[Source]:
    """Compressed members cannot be read in random order, so they are unpacked into the cache, once."""
    stamp = _stamp(path)
    try:
        with zipfile.ZipFile(path) as archive:
            for index, member in enumerate(archive.infolist()):
                with archive.open(member) as file:
                    signature = file.read(4)
                if signature in SIGNATURES:
                    copy = _unpack(archive, member, f"era5/unzipped/{stamp}-{index}")
                    yield Source(str(copy), SIGNATURES[signature], f"{member.filename} in {path}", stamp)
    except (zipfile.BadZipFile, zlib.error, RuntimeError) as error:
        raise ShardwiseError(f"{path} cannot be unzipped ({error}). If its download failed, repeat it.") from error


def _unpack(archive: zipfile.ZipFile, member: zipfile.ZipInfo, name: str) -> Path:
    def build(target: Path) -> None:
        with archive.open(member) as packed, target.open("wb") as unpacked:
            shutil.copyfileobj(packed, unpacked)

    return cached(name, build)
