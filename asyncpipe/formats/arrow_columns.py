"""From the batches that a Parquet or Arrow file stores to the columns that the user asked for."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from asyncpipe.core.errors import FormatError
from asyncpipe.formats import tables
from asyncpipe.formats.arrow import are_null, stored_numbers
from asyncpipe.formats.arrow_sizes import POINTER, can_swell, in_pieces
from asyncpipe.formats.arrow_times import has_nanoseconds, in_microseconds
from asyncpipe.formats.partitions import Partition
from asyncpipe.formats.tables import Limits, Lost, Rows, check_columns

DAMAGE = (*tables.DAMAGE, pa.ArrowException)

_NUMPY_FLOATS = ("float16", "float32", "float64")


class Columns:
    """`stored` are those to read from the file. The others are in the names of its folders."""

    def __init__(
        self, schema: Any, wanted: list[str] | None, partitions: Mapping[str, Partition]
    ) -> None:
        own: list[str] = schema.names
        outer = {name: value for name, value in partitions.items() if name not in own}
        self._names = wanted or [*own, *outer]
        check_columns(self._names, [*own, *outer])
        if not self._names:
            raise FormatError("it has no columns")
        self.stored = [name for name in self._names if name not in outer]
        from_pandas = _pandas_columns(schema)
        self._constants = {
            name: pa.scalar(outer[name].value(from_pandas.get(name, {})))
            for name in self._names
            if name in outer
        }
        self._can_swell = any(can_swell(schema.field(name).type) for name in self.stored)
        self._repairs: dict[str, Callable[[Any], Any]] = {}
        for name in self.stored:
            if has_nanoseconds(schema.field(name).type):
                self._repairs[name] = in_microseconds
            elif _held_nan(from_pandas.get(name, {})):
                self._repairs[name] = _with_nan

    def pieces(
        self, rows: Rows, limits: Limits, unit: int = 1, *, as_stored: bool = True
    ) -> Iterator[Rows | Lost]:
        """Of a batch that has been validated. Unless `as_stored`, its types are not the file's."""
        size = rows.data.get_total_buffer_size()
        is_plain = as_stored and not self._can_swell
        is_a_piece = limits.rows or size <= 2 * limits.piece  # Who counts rows cuts them too.
        is_small = is_plain and 0 < size <= limits.row // POINTER and is_a_piece and rows.size
        for piece in [rows] if is_small else in_pieces(rows, limits, unit):
            yield piece._replace(data=self._of(piece.data)) if isinstance(piece, Rows) else piece

    def _of(self, batch: Any) -> Any:
        names = batch.schema.names
        if names == self._names and not self._repairs:
            return batch
        columns = dict(zip(names, batch.columns, strict=True))
        columns |= {name: repair(columns[name]) for name, repair in self._repairs.items()}
        columns |= {name: pa.repeat(value, len(batch)) for name, value in self._constants.items()}
        return pa.RecordBatch.from_arrays([columns[name] for name in self._names], self._names)


def _pandas_columns(schema: Any) -> dict[str, dict[str, Any]]:
    """What pandas noted about each column of the frame that it saved."""
    try:
        noted = json.loads((schema.metadata or {})[b"pandas"])["columns"]
        return {column.get("field_name", column["name"]): column for column in noted}
    except (KeyError, ValueError, TypeError, AttributeError):  # Any program may write anything.
        return {}


def _held_nan(noted: dict[str, Any]) -> bool:
    """pandas saves NaN as null. Only its nullable types, such as Float64, have real nulls."""
    if noted.get("numpy_type") == "object":
        return noted.get("pandas_type") in [f"list[{name}]" for name in _NUMPY_FLOATS]
    return noted.get("numpy_type") in _NUMPY_FLOATS


def _with_nan(column: Any) -> Any:
    kind = column.type
    if pa.types.is_list(kind) and column.values.null_count:
        values, buffers = _with_nan(column.values), column.buffers()[:2]
        return pa.Array.from_buffers(kind, len(column), buffers, -1, column.offset, [values])
    if not (pa.types.is_floating(kind) and column.null_count):
        return column
    numbers = np.where(are_null(column), np.nan, stored_numbers(column))
    return pa.Array.from_buffers(kind, len(column), [None, pa.py_buffer(numbers)])
