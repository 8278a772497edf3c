"""Open NetCDF, Zarr and GRIB files with xarray, and keep the recently used ones open.

All are closed before a fork, since parent and child would share a file's position.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO, Literal

import numpy as np
import xarray as xr

from shardwise.data.era5.sources import Source
from shardwise.errors import ShardwiseError

MAX_OPEN = 128
MAX_DECODED = 4096
LAZY: dict[str, Any] = {"cache": False, "decode_timedelta": False}

lock = threading.RLock()  # the NetCDF library is not thread-safe
_open: dict[Source, xr.Dataset] = {}  # the least recently used first
_TYPE_BYTES = dict(enumerate((1, 1, 2, 4, 4, 8, 1, 2, 4, 8, 8), start=1))


@contextmanager
def reading(source: Source) -> Iterator[list[xr.Dataset]]:
    """Yield a source's lazy datasets (GRIB may hold several). An error in the body is reported as the source's."""
    with lock:
        try:
            yield _open_grib(source) if source.format == "grib" else [_dataset(source)]
        except (ShardwiseError, MemoryError):
            raise
        except Exception as error:  # every format, codec and transport has exceptions of its own
            raise ShardwiseError(f"{source.label} cannot be read ({type(error).__name__}: {error}).") from error


def close_all() -> None:
    """Close every open file. Each is opened again when it is next read."""
    with lock:
        while _open:
            _open.popitem()[1].close()


def _dataset(source: Source) -> xr.Dataset:
    if source in _open:
        _open[source] = _open.pop(source)
    else:
        if len(_open) >= MAX_OPEN:
            _open.pop(next(iter(_open))).close()
        _open[source] = _open_netcdf(source) if source.format == "netcdf" else _open_zarr(source)
    return _open[source]


def _open_netcdf(source: Source) -> xr.Dataset:
    dataset, store = _decode_netcdf(source)
    dataset.set_close(store.close)  # a dataset that has been closed once forgets how
    return dataset


@lru_cache(maxsize=MAX_DECODED)  # decoding the metadata costs more than opening the file again
def _decode_netcdf(source: Source) -> tuple[xr.Dataset, xr.backends.NetCDF4DataStore]:
    """Return a lazy dataset and its store. After it is closed, the store opens the file again when it is read."""
    store = xr.backends.NetCDF4DataStore(xr.backends.CachingFileManager(_netcdf_handle, source.location, mode="r"))
    if store.format.startswith("NETCDF3") and _is_truncated(Path(source.location)):
        store.close()
        raise ShardwiseError(f"{source.label} is cut short. Download it again.")
    return xr.open_dataset(store, engine="store", create_default_indexes=False, **LAZY), store


def _netcdf_handle(location: str, mode: Literal["r"]) -> Any:
    import netCDF4

    file = netCDF4.Dataset(location, mode)
    if file.data_model.startswith("NETCDF4"):
        for variable in file.variables.values():
            if variable.ndim > 1:  # HDF5 would keep many megabytes for each variable of each open file
                variable.set_var_chunk_cache(size=0)
    return file


def _open_zarr(source: Source) -> xr.Dataset:
    import zarr

    # A web server lists no folders, so there the consolidated metadata is a must; on disk it may be out of date.
    options = {"engine": "zarr", "consolidated": "://" in source.location, "create_default_indexes": False, **LAZY}
    dataset = xr.open_dataset(source.location, **options)
    if unmarked := [
        name
        for name, array in dataset.data_vars.items()
        if array.ndim > 1 and not _missing_chunks_are_nan(array.encoding)
    ]:
        with zarr.config.set({"array.read_missing_chunks": False}):
            strict = xr.open_dataset(source.location, **options)
        dataset.update({name: strict.variables[name] for name in unmarked})
    return dataset


def _missing_chunks_are_nan(encoding: dict[Any, Any]) -> bool:
    """Return whether a chunk that a Zarr array lacks is read as NaN, rather than as a real value."""
    fill = encoding.get("fill_value", encoding.get("_FillValue"))  # Zarr 2 has one value for both
    marks = [mark for key in ("_FillValue", "missing_value") for mark in np.ravel(encoding.get(key, []))]
    return fill is not None and bool(fill != fill or fill in marks)


@cache  # opening scans the whole file, and the result holds no handle
def _open_grib(source: Source) -> list[xr.Dataset]:
    try:
        import cfgrib
    except ImportError as error:
        raise ShardwiseError(f'{source.label} is GRIB, which needs an extra: pip install ".[grib]"') from error

    with TemporaryDirectory() as folder:
        # Accumulations are stored by forecast start and lead time; valid_time puts them on the analyses' axis.
        options = {"indexpath": f"{folder}/{{short_hash}}.idx", "time_dims": ["valid_time"], "errors": "raise"}
        return cfgrib.open_datasets(source.location, backend_kwargs=options, **LAZY)


def _before_fork() -> None:
    lock.acquire()
    close_all()


os.register_at_fork(before=_before_fork, after_in_parent=lock.release, after_in_child=lock.release)


def _is_truncated(path: Path) -> bool:
    """Return whether a classic NetCDF file, which the NetCDF library can open, is shorter than its header says.

    The library itself reads the missing end as zeros, and does not give the variables' offsets.
    """
    with path.open("rb") as file:
        try:
            return _end_of_values(_Header(file)) > path.stat().st_size
        except EOFError:
            return True


class _Header:
    """A reader of the header fields of CDF-1, CDF-2 and CDF-5, which differ in their widths."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        version = self.integer(4) & 0xFF
        self._count_bytes, self.offset_bytes = 8 if version == 5 else 4, 4 if version == 1 else 8

    def integer(self, size: int) -> int:
        if len(data := self._file.read(size)) < size:
            raise EOFError
        return int.from_bytes(data, "big")

    def count(self) -> int:
        return self.integer(self._count_bytes)

    def entries(self) -> Iterator[None]:
        """Go through a list of dimensions, attributes or variables, pausing after each entry's name."""
        self.integer(4)  # which of the three it is
        for _ in range(self.count()):
            self._skip(self.count())
            yield

    def skip_attributes(self) -> None:
        for _ in self.entries():
            self._skip(_TYPE_BYTES[self.integer(4)] * self.count())

    def _skip(self, size: int) -> None:
        self._file.seek(_padded(size), os.SEEK_CUR)


def _end_of_values(header: _Header) -> int:
    records = header.count()
    lengths = [header.count() for _ in header.entries()]  # 0 for the unlimited dimension
    header.skip_attributes()
    ends, in_a_record = [], []
    for _ in header.entries():
        shape = [lengths[header.count()] for _ in range(header.count())]
        header.skip_attributes()
        size = _TYPE_BYTES[header.integer(4)] * prod(filter(None, shape))
        header.count()  # the size again, but clipped if it is large
        end = header.integer(header.offset_bytes) + size
        if 0 in shape:
            in_a_record.append((end, size))
        else:
            ends.append(end)
    if records:
        # A record has one slice of each variable, and is padded unless there is only one.
        stride = sum(_padded(size) if len(in_a_record) > 1 else size for _, size in in_a_record)
        ends += [end + (records - 1) * stride for end, _ in in_a_record]
    return max(ends, default=0)


def _padded(size: int) -> int:
    return size + -size % 4
