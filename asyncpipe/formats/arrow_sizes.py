"""How large the rows of an Arrow batch are once they are values, and pieces of a bounded size.

A batch's own size does not tell: a dictionary or a view holds a value once however often it
occurs, and a column of nulls holds nothing.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from asyncpipe.formats.arrow import are_null, is_number, stored, stored_numbers
from asyncpipe.formats.tables import Limits, Lost, Rows

Sizes = Any  # An array with the bytes of each row, or one number for all rows.

POINTER = 8  # The least that a value takes in a Python list.
_MOST_ROWS = 1 << 16  # Weighed at once.
_SHORT_OFFSETS = {pa.string().id, pa.binary().id}
_LONG_OFFSETS = {pa.large_string().id, pa.large_binary().id}
_VIEWS = {pa.string_view().id, pa.binary_view().id}


def can_swell(kind: Any) -> bool:
    """Whether values of this type may take over `POINTER` times the buffers that hold them."""
    types = pa.types
    if types.is_list(kind) or types.is_large_list(kind):
        return types.is_boolean(kind.value_type) or can_swell(kind.value_type)
    is_text = kind.id in _SHORT_OFFSETS or kind.id in _LONG_OFFSETS
    return not (is_text or is_number(kind) or types.is_temporal(kind))


def in_pieces(rows: Rows, limits: Limits, unit: int = 1) -> Iterator[Rows | Lost]:
    """Cut at multiples of `unit` rows. A unit is lost if one of its rows is over the limit."""
    step = max(1, _MOST_ROWS // unit) * unit
    for first in range(0, rows.size, step):
        batch = rows.data if rows.size <= step else rows.data[first : first + step]
        sizes = np.broadcast_to(sum(map(row_sizes, batch.columns)), len(batch))
        for start, stop in pairwise(_cuts(sizes, limits, unit)):
            place = rows.group, rows.start + first + start
            if (largest := int(sizes[start:stop].max())) > limits.row:
                yield Lost(*place, stop - start, limits.too_large("a row", largest))
            else:
                yield Rows(*place, batch if stop - start == len(batch) else batch[start:stop])


def _cuts(sizes: Sizes, limits: Limits, unit: int) -> list[int]:
    # A piece may be twice its size, so that a batch which was aimed at that size stays whole.
    if sizes.sum() <= 2 * limits.piece and sizes.max() <= limits.row:
        return [0, len(sizes)]
    starts = np.arange(0, len(sizes), unit)
    totals, too_large = np.add.reduceat(sizes, starts), np.maximum.reduceat(sizes, starts)
    too_large = too_large > limits.row
    piece = (np.cumsum(totals) - totals) // limits.piece
    is_cut = (np.diff(piece) > 0) | too_large[1:] | too_large[:-1]
    return [0, *starts[1:][is_cut].tolist(), len(sizes)]


def fixed_size(kind: Any) -> int:
    """Of a value whose type has a `bit_width`."""
    return POINTER if pa.types.is_null(kind) else max(1, int(kind.bit_width) // 8)


def row_sizes(column: Any) -> Sizes:
    """The column must have been validated."""
    kind, types = column.type, pa.types
    if not len(column) or types.is_null(kind):
        return POINTER
    if types.is_primitive(kind) or types.is_fixed_size_binary(kind):
        return fixed_size(kind)
    if kind.id in _SHORT_OFFSETS or kind.id in _LONG_OFFSETS:
        offsets = stored(column, "i4" if kind.id in _SHORT_OFFSETS else "i8", extra=1)
        return np.diff(offsets).astype(np.int64)
    if kind.id in _VIEWS:  # Each is 16 bytes, and starts with the length.
        return _if_present(column, stored(column, "V16").view("i4")[::4].astype(np.int64))
    if isinstance(kind, pa.BaseExtensionType):
        return row_sizes(column.storage)
    if types.is_struct(kind):
        fields = (row_sizes(column.field(i)) for i in range(kind.num_fields))
        return sum(fields, start=1)
    if types.is_dictionary(kind):
        sizes = row_sizes(column.dictionary)
        if np.ndim(sizes):
            indices = stored_numbers(column.indices).astype(np.int64)
            sizes = _if_present(column, sizes.take(indices, mode="clip"))
        return sizes
    if types.is_run_end_encoded(kind):
        return int(np.max(row_sizes(column.values)))
    if hasattr(kind, "value_type") or types.is_map(kind):
        return _list_sizes(column)
    return column.nbytes // len(column)


def _if_present(column: Any, sizes: Any) -> Any:
    """What is stored for a null means nothing."""
    return np.where(are_null(column), 0, sizes) if column.null_count else sizes


def _list_sizes(column: Any) -> Sizes:
    kind = column.type
    if pa.types.is_fixed_size_list(kind):
        starts = (column.offset + np.arange(len(column))) * kind.list_size
        stops = starts + kind.list_size
    elif pa.types.is_list_view(kind) or pa.types.is_large_list_view(kind):
        starts = stored_numbers(column.offsets).astype(np.int64)
        stops = starts + stored_numbers(column.sizes)
    else:
        edges = stored(column, "i8" if pa.types.is_large_list(kind) else "i4", extra=1)
        starts, stops = edges[:-1].astype(np.int64), edges[1:].astype(np.int64)
    first = starts.min()
    sizes = np.maximum(POINTER, row_sizes(column.values[first : stops.max()]))
    if not np.ndim(sizes):
        return (stops - starts) * sizes
    before = np.concatenate([[0], np.cumsum(sizes)])
    return before[stops - first] - before[starts - first]
