"""Whether a classic NetCDF file is whole. The NetCDF library reads a missing end as zeros, and tells no offsets."""

import os
from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import BinaryIO

_TYPE_BYTES = dict(enumerate((1, 1, 2, 4, 4, 8, 1, 2, 4, 8, 8), start=1))


def is_cut_short(path: Path) -> bool:
    """For a file that the library has opened, so that the header is sound as far as it goes."""
    with path.open("rb") as file:
        try:
            return _end_of_values(_Header(file)) > path.stat().st_size
        except EOFError:
            return True


class _Header:
    """Reads the fields of CDF-1, CDF-2 and CDF-5, which differ in their widths."""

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
        """Stops after the name of each entry in a list of dimensions, attributes or variables."""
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
