"""The rows of a .npy file, or of a file that is nothing but numbers. A group is a row."""

import io
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from asyncpipe.core.errors import FormatError
from asyncpipe.formats import compression, ranges
from asyncpipe.formats.ranges import Fetcher, Range
from asyncpipe.formats.tables import DAMAGE, Decoder, Extent, Limits, Lost, Rows, problem_of

_FIRST_READ = 4 << 10
_LARGEST_HEADER = 1 << 20
_MOST_ROWS = 1 << 20  # In a piece, for rows of no size.
_SMALLEST_RANGE, _LARGEST_STRIPE = 64 << 10, 32 << 20
# Token files from llm.c start with 256 int32s: one of these, a version, and the count of tokens.
_TOKEN_MAGIC, _TOKEN_HEADER = (20240520, 20240801), 1024
_PACKED_SUFFIXES = (".gz", ".zst", ".zstd", ".bz2", ".xz")


class _Header(NamedTuple):
    size: int
    dtype: Any
    shape: tuple[int, ...]
    by_columns: bool = False  # Fortran's order.


class Arrays(Decoder):
    def __init__(
        self, file: Fetcher, name: str, dtype: Any, length: int | None, writable: bool
    ) -> None:
        self._writable = writable
        head = ranges.read(file, 0, _FIRST_READ)
        if head.startswith(npy.MAGIC_PREFIX):
            header = _npy_header(file, head, dtype)
        else:
            header = _raw_header(file, head, name, dtype)
        count, *shape = header.shape
        self.left_over = 0  # Values at the end that fill no row.
        if length is not None and not shape:
            (count, self.left_over), shape = divmod(count, length), [length]
            header = header._replace(by_columns=False)
            if self.left_over and not count:  # To leave that out would lose the whole file.
                raise FormatError(
                    f"its {self.left_over:,} values fill no row of length={length}. Join short "
                    "files into longer ones, or give on_error='skip' to leave them out"
                )
        elif length is not None and shape != [length]:
            raise FormatError(
                f"length={length} cuts an array of one axis into rows, but this one has the shape "
                f"{header.shape}. Leave length= out"
            )
        self._header, self._count, self._shape = header, count, tuple(shape)
        self._row_bytes: int = math.prod(shape) * header.dtype.itemsize
        # In Fortran's order each value of a row lies elsewhere.
        self._stripes = math.prod(shape) if header.by_columns else 1

    def place(self, group: int, row: int) -> str:
        return f"row {group + row}"

    def extents(self, file: Fetcher, wanted: Callable[[int], int]) -> Iterator[Extent]:
        step = self._rows_in(wanted(file.size))
        for start in range(0, self._count, step):
            rows = min(step, self._count - start)
            yield Extent(start, start + rows, rows, rows * max(1, self._row_bytes))

    def _rows_in(self, size: int) -> int:
        if self._stripes > 1:
            size = max(size, min(_LARGEST_STRIPE, self._stripes * _SMALLEST_RANGE))
        return max(1, size // self._row_bytes) if self._row_bytes else _MOST_ROWS

    def read(
        self, file: Fetcher, limits: Limits, group: int, given: int, stop: int | None = None
    ) -> Iterator[Rows | Lost]:
        start, end = group + given, self._count if stop is None else stop
        if self._row_bytes > limits.row and start < end:
            yield Lost(group, given, end - start, limits.too_large("each row", self._row_bytes))
            return
        step = self._rows_in(limits.piece)
        parts = (range(first, min(end, first + step)) for first in range(start, end, step))
        for rows, pieces in ranges.ahead(file, parts, lambda r: ranges.merged(self._ranges(r))):
            try:
                views = [pieces.read(*span) for span in self._ranges(rows)]
            except DAMAGE as error:
                yield Lost(group, rows.start - group, end - rows.start, problem_of(error))
                return
            is_usable = len(views) == 1 and not (self._writable and views[0].readonly)
            data = views[0] if is_usable else ranges.joined(file, views)
            del pieces, views
            yield Rows(group, rows.start - group, self._as_array(data, len(rows)))

    def _ranges(self, rows: range) -> list[Range]:
        if not self._row_bytes:
            return []
        width = self._row_bytes // self._stripes
        starts = (self._header.size + n * self._count * width for n in range(self._stripes))
        return [(start + rows.start * width, start + rows.stop * width) for start in starts]

    def _as_array(self, data: Any, count: int) -> Any:
        dtype, order = self._header.dtype, "F" if self._header.by_columns else "C"
        array: Any = np.ndarray((count, *self._shape), dtype, data, order=order)  # type: ignore[arg-type]
        return array.astype(dtype.newbyteorder("="), order="C", copy=False)


def _npy_header(file: Fetcher, head: bytes, wanted: Any) -> _Header:
    version, _ = npy.read_magic(io.BytesIO(head))
    if version not in (1, 2, 3):
        raise FormatError(f"it is in version {version} of the .npy format, which is not known")
    start = 10 if version == 1 else 12
    size = start + int.from_bytes(head[8:start], "little")
    if size > min(file.size, _LARGEST_HEADER):
        raise FormatError("the header is damaged, or the file was cut short")
    text = (head + ranges.read(file, len(head), size))[start:size]
    if version == 3:  # It is version 2 in UTF-8, and NumPy has no public function for it.
        text = text.decode().encode("ascii", "backslashreplace")
    stream = io.BytesIO(len(text).to_bytes(4, "little") + text)
    try:
        shape, by_columns, dtype = npy.read_array_header_2_0(stream, len(text))
    except Exception as error:  # It is Python's syntax, which can fail in many ways.
        raise FormatError(f"the header is damaged ({str(error)[:200]})") from None
    if dtype.hasobject:
        raise FormatError("it holds Python objects, which are a pickle and are never loaded")
    if not shape or min(shape) < 0:
        raise FormatError(f"an array of the shape {shape} has no rows")
    if wanted is not None and wanted.newbyteorder("=") != dtype.newbyteorder("="):
        raise FormatError(f"it is a .npy file of {dtype}, not of {wanted}. Leave dtype= out")
    expected = size + math.prod(shape) * dtype.itemsize
    if expected != file.size:
        cause = "it was cut short" if file.size < expected else "more was saved after the array"
        raise FormatError(
            f"{shape} values of {dtype} make {expected:,} bytes, but it has {file.size:,}: {cause}"
        )
    return _Header(size, dtype, shape, by_columns)


def _raw_header(file: Fetcher, head: bytes, name: str, dtype: Any) -> _Header:
    # Any bytes may be numbers, so with a dtype the name has to agree with them.
    name = name.lower()
    codec = compression.recognise(head)
    if codec and (dtype is None or name.endswith(_PACKED_SUFFIXES)):
        raise FormatError(f"it is compressed with {codec}: inflate it first")
    if head.startswith(b"PK\3\4") and (dtype is None or name.endswith((".npz", ".zip"))):
        raise FormatError(
            "it is an archive of several arrays. Extract them, or give it a name that ends in .zip "
            "and name one, as in arrays.zip/x.npy"
        )
    if dtype is None:
        raise FormatError("it is not a .npy file. If it holds only numbers, give their dtype=")
    size = 0
    if int.from_bytes(head[:4], "little") in _TOKEN_MAGIC and not any(head[12:_TOKEN_HEADER]):
        size, count = _TOKEN_HEADER, int.from_bytes(head[8:12], "little")
        if size + count * dtype.itemsize != file.size:
            raise FormatError(
                f"its header promises {count:,} tokens, but {file.size - size:,} bytes follow: "
                f"the tokens are not {dtype}, or the file was cut short"
            )
    count, extra = divmod(file.size - size, dtype.itemsize)
    if extra:
        raise FormatError(
            f"{file.size:,} bytes are no whole number of {dtype} values: dtype= is wrong, or the "
            "file was cut short"
        )
    return _Header(size, dtype, (count,))
