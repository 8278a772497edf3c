"""Find the weather files and Zarr stores under a path. Contents decide, since the CDS has sent zips named .nc."""

import os
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from shardwise.data.listing import CLUTTER, children, report_unused
from shardwise.data.reading import unreadable
from shardwise.errors import ShardwiseError
from shardwise.utils.cache import cached
from shardwise.utils.fingerprint import stamp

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
GRIB_INDEX = ".idx"  # cfgrib leaves these beside the files that it opens


class Source(NamedTuple):
    """One NetCDF file, GRIB file or Zarr store."""

    location: str
    format: Format
    label: str
    """The name that the user knows it by."""
    stamp: str
    """Changes when the source does."""


def find_sources(path: str | Path) -> list[Source]:
    """Return the sources at a path or URL, unpacking zips into the cache. Other files are named in a warning."""
    if url := as_url(path):
        return [Source(url, "zarr", url, _remote_stamp(url))]
    root = Path(path).expanduser()
    if not root.exists():
        raise ShardwiseError(f"{root} does not exist.")
    unused: list[str] = []
    try:
        sources = list(_walk(root.resolve(), unused))
    except OSError as error:
        raise unreadable(error.filename or root, error) from error
    if not sources:
        raise ShardwiseError(f"Found no NetCDF, GRIB or Zarr data in {root}.")
    report_unused(unused, "not NetCDF, GRIB or the top level of a Zarr store")
    return sources


def as_url(path: str | Path) -> str | None:
    """Return `path` as a URL that fsspec can open, or None if it is local."""
    scheme, separator, rest = str(path).partition(":/")  # a Path keeps only one of a URL's two slashes
    if not (separator and scheme.isalnum() and len(scheme) > 1):
        return None
    rest = rest.strip("/")
    # Public buckets, such as WeatherBench2's, need neither credentials nor Google's client this way.
    return f"https://storage.googleapis.com/{rest}" if scheme == "gs" else f"{scheme}://{rest}"


def _walk(path: Path, unused: list[str], above: tuple[Path, ...] = ()) -> Iterator[Source]:
    if any((path / marker).exists() for marker in ZARR_MARKERS):
        # Not listing.walk, which passes over the metadata's dotted names.
        files = [f"{folder}/{name}" for folder, _, names in os.walk(path, followlinks=True) for name in names]
        unused += [entry.path for entry in children(path) if entry.is_dir() and _is_group(Path(entry.path))]
        yield Source(str(path), "zarr", str(path), stamp(sorted(files)))
    elif path.is_dir():
        if (real := path.resolve()) not in above:
            for entry in children(path):
                yield from _walk(path / entry.name, unused, (*above, real))
    else:
        with path.open("rb") as file:
            signature = file.read(4)
        if signature in SIGNATURES:
            yield Source(str(path), SIGNATURES[signature], str(path), stamp([path]))
        elif signature == ZIP_SIGNATURE:
            yield from _unzip(path, unused)
        else:
            _skip_file(path, str(path), unused)


def _is_group(folder: Path) -> bool:
    metadata = folder / "zarr.json"
    return (folder / ".zgroup").exists() or (metadata.exists() and b'"shape"' not in metadata.read_bytes())


def _skip_file(path: Path, label: str, unused: list[str]) -> None:
    if path.suffix.lower() in DATA_SUFFIXES:
        raise ShardwiseError(
            f"{label} is not NetCDF, GRIB or a zip of them. If its download failed, repeat or remove it."
        )
    if path.suffix != GRIB_INDEX:
        unused.append(label)


def _remote_stamp(url: str) -> str:
    """Return the size, ETag and date of a remote store's metadata. Asking for every chunk's would take hours."""
    import fsspec

    for marker in (".zmetadata", "zarr.json"):
        with suppress(OSError, ValueError, ImportError):  # opening the store says what is wrong
            filesystem, location = fsspec.url_to_fs(f"{url}/{marker}")
            facts = filesystem.info(location)
            return repr([facts.get(key) for key in ("size", "ETag", "Last-Modified", "LastModified", "Content-MD5")])
    return ""


def _unzip(path: Path, unused: list[str]) -> Iterator[Source]:
    """Yield a zip's members, unpacked once into the cache, since compressed ones cannot be read in random order."""
    state = stamp([path])
    try:
        with zipfile.ZipFile(path) as archive:
            for index, member in enumerate(archive.infolist()):
                name = Path(member.filename)
                if member.is_dir() or any(part[0] == "." or part.lower() in CLUTTER for part in name.parts):
                    continue
                with archive.open(member) as file:
                    signature = file.read(4)
                if signature in SIGNATURES:
                    copy = _unpack(archive, member, f"era5/unzipped/{state}-{index}")
                    yield Source(str(copy), SIGNATURES[signature], f"{member.filename} in {path}", state)
                else:
                    _skip_file(name, str(path / member.filename.lstrip("/")), unused)
    except (zipfile.BadZipFile, zlib.error, RuntimeError) as error:
        raise ShardwiseError(f"{path} cannot be unzipped ({error}). If its download failed, repeat it.") from error


def _unpack(archive: zipfile.ZipFile, member: zipfile.ZipInfo, name: str) -> Path:
    def build(target: Path) -> None:
        with archive.open(member) as packed, target.open("wb") as unpacked:
            shutil.copyfileobj(packed, unpacked)

    return cached(name, build)
