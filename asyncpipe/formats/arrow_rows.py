"""Rows that wait in Arrow's memory until they are due.

Dicts that are made long before their use take several times the memory, are walked by the garbage
collector meanwhile, and have left the processor's cache by then.
"""

from collections.abc import Sequence
from typing import Any, Self

import pyarrow as pa

from asyncpipe.core.blocks import Block, Columnar, Indices
from asyncpipe.elements.fields import Fields
from asyncpipe.formats import arrow


def to_late_rows(batch: Any) -> Block:
    """Values that Python may be unable to hold are made now, while a fault can still be skipped."""
    columns = [_Waiting(c) if _waits(c) else arrow.to_column(c) for c in batch.columns]
    return _LateRows.like(dict.fromkeys(batch.schema.names), columns)


def late_rows_at_once(batch: Any) -> int:
    return arrow.rows_at_once(len(batch), [c for c in batch.columns if not _waits(c)])


def _waits(column: Any) -> bool:
    is_plain = arrow.is_number(column.type) and not column.null_count
    return not is_plain and _always_converts(column.type)


def _always_converts(kind: Any) -> bool:
    types = pa.types
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        return _always_converts(kind.value_type)
    if types.is_struct(kind):
        has_names = len({field.name for field in kind}) == kind.num_fields
        return has_names and all(_always_converts(field.type) for field in kind)
    return arrow.is_number(kind) or kind in arrow.TEXT


class _LateRows(Fields):
    __slots__ = ()

    awaits_rows = True


class _Waiting(Columnar):
    """A column that has been validated."""

    __slots__ = ("_column", "_row_bytes", "_width")

    def __init__(self, column: Any, whole: "_Waiting | None" = None) -> None:
        """A part goes by the averages of the `whole`, which saves measuring it."""
        self._column = column
        if whole is None:
            self._row_bytes: float = column.nbytes / len(column)
            self._width: int = arrow.objects_in(column, as_rows=True) // len(column)
        else:
            self._row_bytes, self._width = whole._row_bytes, whole._width

    def __len__(self) -> int:
        return len(self._column)

    def __getitem__(self, part: slice) -> Self:
        return type(self)(self._column[part], self)

    @property
    def form(self) -> object:
        return self._column.type

    @property
    def nbytes(self) -> int:
        return int(self._row_bytes * len(self))

    @property
    def width(self) -> int:
        return self._width

    def rows(self) -> list[Any]:
        column = self._column
        rows: list[Any] = (
            column.to_pylist() if column.type in arrow.TEXT else arrow.to_column(column).rows()
        )
        return rows

    def take(self, indices: Indices) -> Self:
        buffers = [None, pa.py_buffer(indices.astype("i8"))]  # `pa.array` would import pandas.
        places = pa.Array.from_buffers(pa.int64(), len(indices), buffers)
        return type(self)(self._column.take(places), self)

    def concat(self, others: Sequence[Self]) -> Self:
        return type(self)(pa.concat_arrays([block._column for block in (self, *others)]))
