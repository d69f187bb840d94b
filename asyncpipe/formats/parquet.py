"""Parquet through pyarrow, by the ranges of the chosen columns and row groups."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from asyncpipe.core.errors import FormatError
from asyncpipe.formats import ranges
from asyncpipe.formats.arrow_columns import DAMAGE, Columns
from asyncpipe.formats.arrow_sizes import POINTER, row_sizes
from asyncpipe.formats.partitions import Partition
from asyncpipe.formats.ranges import AsFile, Fetcher, Range, Sequential
from asyncpipe.formats.tables import (
    TEXT_OVERHEAD,
    Decoder,
    Extent,
    Limits,
    Lost,
    Rows,
    problem_of,
    without_first,
)

Read = Callable[[int, int], Any]  # The bytes from one offset to another.

_TAIL = 32 << 10  # Holds most footers, which saves a request.
_MOST_BATCH_ROWS = 1 << 14
_MOST_BATCH_CELLS = 3 << 17
_SMALLEST_BLOCK, _LARGEST_BLOCK = 256 << 10, 4 << 20
_HARMLESS = 8  # A batch may turn out this many times as large as it was meant to be.
_GROWTH = 8
_FEW_ROWS = 1024  # Writers put at least so many values in a dictionary before they give it up.
_SMALL_CHUNK = 2 << 20
_SMALL_GROUP = 64 << 20
_MOST_INFLATION = 1000
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "BYTE_ARRAY": 4}  # The others take 8 bytes.
# Until this version, parquet-mr left the dictionary page's header out of a column's size, so
# pyarrow reads a little past each column in its files.
_SIZES_FIXED_IN = [1, 2, 9]
_OVERREAD = 100


class _Leaf(NamedTuple):
    """A column as it is stored. A nested one is several."""

    number: int
    width: int  # Of a decoded value, without any text.
    is_text: bool
    is_nested: bool


class RowGroup(NamedTuple):
    number: int
    rows: int
    chunks: list[Any]  # pyarrow's description of each leaf.
    ranges: list[Range]  # Of each leaf, in the file's order.
    decoded: int  # Bytes, if text is not repeated.
    listed: int  # How many values stand in lists, where each takes at least a pointer.


class _Plan(NamedTuple):
    """How to decode one row group."""

    rows: int  # In the first batch.
    most: int  # In any.
    is_uneven: bool  # The footer's averages may hide much, so each batch is sized by the last.
    coded: list[int]  # The leaves to read as dictionaries, which hold a repeated text once.


class Parquet(Decoder):
    """Gives multiples of `unit` rows, from the row groups in `share`."""

    def __init__(
        self,
        file: Fetcher,
        columns: list[str] | None,
        partitions: Mapping[str, Partition],
        unit: int = 1,
        share: slice = slice(None),
    ) -> None:
        self._unit = unit
        self._metadata, self._whole = _read_footer(file)
        metadata = self._metadata
        schema = self._open(file, _nothing, 0, []).schema_arrow
        self._columns = Columns(schema, columns, partitions)
        prefixes = tuple(f"{name}." for name in self._columns.stored)
        stored = map(metadata.schema.column, range(metadata.num_columns))
        self._leaves = [
            _Leaf(
                number,
                leaf.length or _WIDTHS.get(leaf.physical_type, 8),
                leaf.physical_type == "BYTE_ARRAY",
                leaf.path not in self._columns.stored,
            )
            for number, leaf in enumerate(stored)
            if f"{leaf.path}.".startswith(prefixes)
        ]
        self.width = len(self._leaves)
        self._overread = _OVERREAD if _understates_sizes(metadata.created_by or "") else 0
        self._counts = _counts(metadata)
        self._own = range(len(self._counts))[share]

    def place(self, group: int, row: int) -> str:
        return f"row group {group}"

    def _describe(self, number: int) -> RowGroup:
        group = self._metadata.row_group(number)
        chunks = [group.column(leaf.number) for leaf in self._leaves]
        places = sorted((max(0, _start(chunk)), chunk.total_compressed_size) for chunk in chunks)
        decoded = sum(
            chunk.num_values * leaf.width + (chunk.total_uncompressed_size if leaf.is_text else 0)
            for leaf, chunk in zip(self._leaves, chunks, strict=True)
        )
        spans = [(start, start + size + self._overread) for start, size in places]
        listed = sum(max(0, chunk.num_values - group.num_rows) for chunk in chunks)
        return RowGroup(number, group.num_rows, chunks, spans, decoded, listed)

    def extents(self, file: Fetcher, wanted: Callable[[int], int]) -> Iterator[Extent]:
        for group in map(self._describe, self._own):
            pairs = zip(self._leaves, group.chunks, strict=True)
            texts = sum(chunk.num_values for leaf, chunk in pairs if leaf.is_text)
            weight = group.decoded + TEXT_OVERHEAD * texts
            yield Extent(group.number, group.number + 1, group.rows, weight)

    def read(
        self, file: Fetcher, limits: Limits, group: int, given: int, stop: int | None = None
    ) -> Iterator[Rows | Lost]:
        own = self._own if stop is None else range(group, stop)
        left = (n for n in own if self._counts[n] > 0 and (n, self._counts[n]) > (group, given))

        def at_once(each: RowGroup) -> list[Range]:
            is_wanted = not (self._whole or _is_large(each, file) or _refusal(each, limits))
            return ranges.merged(each.ranges) if is_wanted else []

        for each, pieces in ranges.ahead(file, map(self._describe, left), at_once):
            outputs = self._read_group(file, each, pieces.read, limits)
            del pieces
            yield from without_first(given if each.number == group else 0, outputs)

    def _read_group(
        self, file: Fetcher, group: RowGroup, read: Read, limits: Limits
    ) -> Iterator[Rows | Lost]:
        seen = 0
        try:
            if refusal := _refusal(group, limits):
                raise FormatError(refusal)
            if self._whole:
                read = self._read_whole
            elif _is_large(group, file):
                read = _ColumnByColumn(file, group.ranges).read
            plan = self._plan(file, group, read, limits)
            for batch in self._batches(file, group, read, plan, limits):
                batch.validate(full=True)  # Or bad text would fail later, among good rows.
                rows = Rows(group.number, seen, batch)
                yield from self._columns.pieces(rows, limits, self._unit, as_stored=not plan.coded)
                seen += len(batch)
            if seen != group.rows:
                raise FormatError(f"it should have {group.rows} rows, but has {seen}")
        except DAMAGE as error:
            yield Lost(group.number, seen, max(0, group.rows - seen), problem_of(error))

    def _read_whole(self, start: int, stop: int) -> Any:
        return memoryview(self._whole)[start:stop]

    def _open(self, file: Fetcher, read: Read, buffer_size: int, coded: list[int]) -> Any:
        return pq.ParquetFile(
            AsFile(file.size, read),
            metadata=self._metadata,
            pre_buffer=False,
            page_checksum_verification=True,
            buffer_size=buffer_size,
            read_dictionary=coded,
        )

    def _plan(self, file: Fetcher, group: RowGroup, read: Read, limits: Limits) -> _Plan:
        """As many rows at a time as make a piece, and never so many that they could swell far."""
        harmless, pairs = (
            _HARMLESS * limits.piece,
            list(zip(self._leaves, group.chunks, strict=True)),
        )
        most = limits.rows or min(_MOST_BATCH_ROWS, _MOST_BATCH_CELLS // (len(pairs) or 1))
        rows = limits.rows or limits.piece * group.rows // (group.decoded or 1)
        is_uneven = group.decoded > harmless and any(
            leaf.is_nested or leaf.is_text for leaf in self._leaves
        )
        coded, worst = [], 0.0
        for leaf, chunk in pairs:
            # Text that is stored once may stand in every row.
            if not leaf.is_text or _worst_size(chunk, group) * most <= harmless / len(pairs):
                continue
            if any(name.startswith("DELTA") for name in chunk.encodings):
                is_uneven = True  # pyarrow cannot read it as a dictionary.
            elif group.rows <= _FEW_ROWS or chunk.total_uncompressed_size <= _SMALL_CHUNK:
                coded.append(leaf.number)
            else:  # Its dictionary would grow by each value that the writer left out of it.
                probe = self._open(file, read, _buffer_size(group, file), [leaf.number])
                worst += _longest(probe.reader, group, leaf) * chunk.num_values / group.rows
        most = min(most, int(harmless / worst)) if worst else most
        return _Plan(1 if is_uneven else min(rows, most), most, is_uneven, coded)

    def _batches(
        self, file: Fetcher, group: RowGroup, read: Read, plan: _Plan, limits: Limits
    ) -> Iterator[Any]:
        source = self._open(file, read, _buffer_size(group, file), plan.coded)
        rows = self._in_units(plan.rows)
        for batch in source.iter_batches(
            rows, [group.number], self._columns.stored, use_threads=False
        ):
            if plan.is_uneven:
                fitting = limits.piece * len(batch) // (batch.nbytes or 1)
                rows = self._in_units(min(plan.most, _GROWTH * rows, fitting))
                source.reader.set_batch_size(rows)
            yield batch

    def _in_units(self, rows: int) -> int:
        return max(1, rows // self._unit) * self._unit


def row_counts(file: Fetcher) -> list[int]:
    """Of each row group."""
    return _counts(_read_footer(file)[0])


def _counts(metadata: Any) -> list[int]:
    return [metadata.row_group(n).num_rows for n in range(metadata.num_row_groups)]


def _nothing(start: int, stop: int) -> bytes:
    return b""


def _read_footer(file: Fetcher) -> tuple[Any, bytes]:
    """The metadata, and the whole file if that came with it."""
    tail = ranges.read(file, max(0, file.size - _TAIL), file.size)
    if tail[-4:] == b"PARE":
        raise FormatError("the file is encrypted, which is not supported")
    size = int.from_bytes(tail[-8:-4], "little") + 8
    if tail[-4:] != b"PAR1" or size + 4 > file.size:
        raise FormatError("there is no Parquet footer: the file was cut short, or is not Parquet")
    if size > len(tail):
        tail = ranges.read(file, file.size - size, file.size - len(tail)) + tail
    metadata = pq.read_metadata(pa.BufferReader(b"PAR1" + tail[-size:]))
    return metadata, tail if len(tail) == file.size else b""


def _understates_sizes(writer: str) -> bool:
    application, _, version = writer.partition(" version ")
    numbers = [int(digits) for digits in re.findall("[0-9]{1,9}", version.partition("(")[0])]
    return application.strip() == "parquet-mr" and numbers[:3] < _SIZES_FIXED_IN


def _start(chunk: Any) -> int:
    start: int = chunk.data_page_offset
    return min(start, chunk.dictionary_page_offset or start)


def _is_large(group: RowGroup, file: Fetcher) -> bool:
    """Whether it takes less memory to read column by column, and that matters."""
    return ranges.size_of(group.ranges) > max(file.share, 2 * _SMALLEST_BLOCK * len(group.ranges))


def _buffer_size(group: RowGroup, file: Fetcher) -> int:
    """With 0, pyarrow asks for each column whole."""
    return _SMALLEST_BLOCK if _is_large(group, file) else 0


def _refusal(group: RowGroup, limits: Limits) -> str:
    """Why the footer alone shows that the group must not be decoded."""
    total = max(group.decoded, POINTER * group.listed)
    if total <= _SMALL_GROUP:  # It does no harm to find the very rows that are too large.
        return ""
    if total // group.rows > limits.row:
        return limits.too_large("its average row", total // group.rows)
    for chunk in group.chunks:
        # A page is inflated whole, and the footer does not say how many there are.
        size = chunk.total_uncompressed_size
        if size > max(limits.row, _MOST_INFLATION * chunk.total_compressed_size):
            what = f"{chunk.path_in_schema}, inflated from {chunk.total_compressed_size:,} bytes,"
            return limits.too_large(what, size)
    return ""


def _worst_size(chunk: Any, group: RowGroup) -> float:
    """Of a row of text, if all its values repeat the longest that the chunk could hold."""
    repeats = any("DICTIONARY" in name or name == "DELTA_BYTE_ARRAY" for name in chunk.encodings)
    return float(repeats and chunk.total_uncompressed_size * chunk.num_values / group.rows)


def _longest(reader: Any, group: RowGroup, leaf: _Leaf) -> int:
    """The bytes of the longest value in the dictionary, which comes with the first that is read."""
    for batch in reader.iter_batches(_FEW_ROWS // 4, [group.number], [leaf.number], False):
        for values in _innermost(batch.column(0)):
            if not pa.types.is_dictionary(values.type):  # The file's schema has overruled us.
                return int(np.max(row_sizes(values)))
            if len(values.dictionary):
                return int(np.max(row_sizes(values.dictionary)))
    return 0


def _innermost(column: Any) -> Iterable[Any]:
    column = getattr(column, "storage", column)
    if pa.types.is_struct(column.type):
        return [values for field in column.flatten() for values in _innermost(field)]
    return _innermost(column.values) if column.type.num_fields else [column]


class _ColumnByColumn:
    """A row group that is too large to hold. pyarrow reads each of its columns in order."""

    def __init__(self, file: Fetcher, columns: list[Range]) -> None:
        share = file.share // len(columns)
        block = max(_SMALLEST_BLOCK, min(_LARGEST_BLOCK, share // 4))
        self._starts = [start for start, _ in columns]
        self._columns = [Sequential(file, start, stop, block, share) for start, stop in columns]

    def read(self, start: int, stop: int) -> Any:
        number = max(0, bisect_right(self._starts, start) - 1)
        return self._columns[number].read(start, stop)
