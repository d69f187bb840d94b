"""Parquet through pyarrow, from the byte ranges that it is handed."""

import io
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from asyncpipe.core.errors import FormatError

Pieces = dict[int, bytes]  # Parts of a file, by offset.

DAMAGE = (FormatError, pa.ArrowException, OSError, ValueError, OverflowError)

_BATCH_BYTES = 4 << 20
_MOST_BATCH_ROWS = 1 << 14
_MOST_BATCH_CELLS = 3 << 17
_LARGEST_GAP = 1024  # Ranges this close are read as one.
# Until this version, parquet-mr left the dictionary page's header out of a column's size, so
# pyarrow reads a little past each column in its files.
_SIZES_FIXED_IN = [1, 2, 9]
_OVERREAD = 100


class RowGroup(NamedTuple):
    number: int
    rows: int
    ranges: list[tuple[int, int]]
    row_bytes: int

    @property
    def size(self) -> int:
        return sum(stop - start for start, stop in self.ranges)


def footer_size(tail: bytes, file_size: int) -> int:
    """How many bytes at the end of the file are its footer."""
    if tail[-4:] == b"PARE":
        raise FormatError("the file is encrypted, which is not supported")
    size = int.from_bytes(tail[-8:-4], "little") + 8
    if tail[-4:] != b"PAR1" or size + 4 > file_size:
        raise FormatError("there is no Parquet footer: the file was cut short, or is not Parquet")
    return size


class Decoder:
    """One file. Everything here blocks, and mostly releases the GIL."""

    def __init__(self, footer: bytes, file_size: int, columns: list[str] | None) -> None:
        metadata = pq.read_metadata(pa.BufferReader(b"PAR1" + footer))
        self._source = _Sparse(file_size)
        self._file = pq.ParquetFile(
            self._source, metadata=metadata, pre_buffer=False, page_checksum_verification=True
        )
        self._columns, names = columns, self._file.schema_arrow.names
        for name in columns or names:
            if names.count(name) != 1:
                how_many = "more than one" if name in names else "no"
                raise FormatError(f"there is {how_many} column {name!r} among {names[:50]}")
        prefixes = tuple(f"{name}." for name in columns or names)
        paths = (f"{metadata.schema.column(i).path}." for i in range(metadata.num_columns))
        leaves = [i for i, path in enumerate(paths) if path.startswith(prefixes)]
        self._width = len(leaves) or 1
        overread = _OVERREAD if _understates_sizes(metadata.created_by or "") else 0
        self.groups = [
            _describe(number, metadata.row_group(number), leaves, overread)
            for number in range(metadata.num_row_groups)
        ]

    def batches(self, group: RowGroup, pieces: Pieces, skip: int, size: int) -> Iterator[Any]:
        """The group's rows after the first `skip`, in tables of a multiple of `size` rows."""
        self._source.pieces = pieces
        fitting = min(_MOST_BATCH_CELLS // self._width, _BATCH_BYTES // group.row_bytes)
        rows = max(1, min(_MOST_BATCH_ROWS, fitting) // size) * size
        seen = 0
        for batch in self._file.iter_batches(
            rows, [group.number], self._columns, use_threads=False
        ):
            batch.validate(full=True)  # Or bad text would fail later, in the midst of good rows.
            seen += len(batch)
            if seen > skip:
                batch = batch.slice(max(0, len(batch) - (seen - skip)))
                yield batch.select(self._columns) if self._columns else batch
        if seen != group.rows:
            raise FormatError(f"it should have {group.rows} rows, but has {seen}")


def _understates_sizes(writer: str) -> bool:
    application, _, version = writer.partition(" version ")
    numbers = [int(digits) for digits in re.findall("[0-9]{1,9}", version.partition("(")[0])]
    return application.strip() == "parquet-mr" and numbers[:3] < _SIZES_FIXED_IN


def _describe(number: int, group: Any, leaves: list[int], overread: int) -> RowGroup:
    chunks = [group.column(leaf) for leaf in leaves]
    ranges: list[tuple[int, int]] = []
    for start, size in sorted((_start(chunk), chunk.total_compressed_size) for chunk in chunks):
        stop = start + size + overread
        if ranges and start - ranges[-1][1] <= _LARGEST_GAP:
            ranges[-1] = ranges[-1][0], max(ranges[-1][1], stop)
        else:
            ranges.append((max(0, start), stop))
    inflated = sum(chunk.total_uncompressed_size for chunk in chunks)
    return RowGroup(number, group.num_rows, ranges, max(1, inflated // max(1, group.num_rows)))


def _start(chunk: Any) -> int:
    start: int = chunk.data_page_offset
    return min(start, chunk.dictionary_page_offset or start)


class _Sparse(io.RawIOBase):
    """A file of which only some pieces are here."""

    def __init__(self, size: int) -> None:
        self.pieces: Pieces = {}
        self._size, self._at = size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def read(self, size: int = -1, /) -> Any:
        for start, piece in self.pieces.items():
            if start <= self._at and self._at + size <= start + len(piece):
                part = memoryview(piece)[self._at - start :][:size]
                self._at += size
                return part
        raise FormatError(f"the footer places a column beyond the data, at offset {self._at}")
