"""Arrow arrays as blocks, whose rows are what `to_pylist()` gives."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from asyncpipe.core.blocks import Block
from asyncpipe.elements.columnar import Ragged, Values, pieces
from asyncpipe.elements.fields import Fields, matrix_groups
from asyncpipe.formats.arrow_times import to_list

TEXT = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
_TIMES = (pa.date32(), pa.timestamp("s"), pa.timestamp("ms"), pa.timestamp("us"))
_PLAIN = {
    pa.type_for_alias(name).id: name
    for name in (
        "int8",
        "int16",
        "int32",
        "int64",
        "uint8",
        "uint16",
        "uint32",
        "float32",
        "float64",
    )
}
_MOST_OBJECTS = 1 << 15
_FIRST_DAY, _LAST_DAY = np.datetime64("0001-01-01"), np.datetime64("9999-12-31")  # Python's.


def to_block(batch: Any, *, by_rows: bool) -> Block:
    """With `by_rows`, the numbers of a row lie side by side, where a shuffle finds them fastest."""
    return _to_table(batch, to_column, by_rows)


def to_lasting_block(batch: Any, texts: dict[Any, Any], *, is_swollen: bool) -> Block:
    """One that keeps nothing of the batch alive.

    Equal texts become the one object in `texts`: those from a dictionary, and all if `is_swollen`.
    """

    def copied(column: Any) -> Block:
        block = to_column(column)
        if _repeats_text(column.type, is_swollen):
            return Values.of_objects(_shared(block.rows(), texts))
        return block.take(np.arange(len(block)))

    return _to_table(batch, copied, by_rows=True)


def _to_table(batch: Any, convert: Callable[[Any], Block], by_rows: bool) -> Block:
    """pyarrow copies all the columns of a matrix in one call, and frees the GIL only once."""
    columns = batch.columns
    groups = matrix_groups(None if c.null_count else _PLAIN.get(c.type.id) for c in columns)
    matrices = [batch.select(group).to_tensor(row_major=by_rows).to_numpy() for group in groups]
    return Fields.of_matrices(batch.schema.names, groups, matrices, lambda n: convert(columns[n]))


def _repeats_text(kind: Any, is_swollen: bool) -> bool:
    if hasattr(kind, "value_type"):
        return _repeats_text(kind.value_type, is_swollen or pa.types.is_dictionary(kind))
    return is_swollen and kind in TEXT


def _shared(values: list[Any], texts: dict[Any, Any]) -> list[Any]:
    return [_shared(v, texts) if type(v) is list else texts.setdefault(v, v) for v in values]


def to_column(column: Any) -> Block:
    kind = column.type
    if kind.id in _PLAIN and not column.null_count:  # The usual case, of which there may be many.
        return Values(stored(column, _PLAIN[kind.id]))
    if pa.types.is_dictionary(kind) and kind.value_type in TEXT:
        if column.null_count or len(column.dictionary) > len(column):
            return to_column(column.dictionary_decode())
        return Values(to_column(column.dictionary).array.take(stored_numbers(column.indices)))
    if kind in _TIMES:
        unit = getattr(kind, "unit", "D")
        times = stored(column, f"i{kind.byte_width}").astype(f"M8[{unit}]")
        if column.null_count:
            times[are_null(column)] = "NaT"
        days = times.astype("M8[D]")
        if not ((days < _FIRST_DAY) | (days > _LAST_DAY)).any():
            return Values(times)
    elif (numbers := _numbers(column)) is not None:
        return Values(numbers)
    elif is_number(kind):
        objects = stored_numbers(column).astype(object)
        if column.null_count:
            objects[are_null(column)] = None
        return Values(objects)
    elif is_ragged(column):
        return _lists(column)
    elif pa.types.is_struct(kind) and not column.null_count:
        names = [field.name for field in kind]
        if names and len(set(names)) == len(names):
            return Fields.table(names, list(map(to_column, column.flatten())))
    return Values.of_objects(to_list(column))


def _numbers(column: Any) -> Any:
    """An array whose `tolist()` gives the values, or None if there is none."""
    kind = column.type
    if column.null_count:
        return None
    if pa.types.is_fixed_size_list(kind) and kind.list_size:
        inner = _numbers(column.flatten())
        return None if inner is None else inner.reshape(-1, kind.list_size, *inner.shape[1:])
    if not is_number(kind):
        return None
    numbers = stored_numbers(column)
    return None if kind == pa.uint64() and numbers.max(initial=0) >> 63 else numbers


def stored_numbers(column: Any) -> Any:
    """Read from Arrow's memory, since `to_numpy` first imports pandas. Gaps have any value."""
    kind = column.type
    if kind == pa.bool_():
        return _bits(column, column.buffers()[1])
    letter = "f" if pa.types.is_floating(kind) else "i" if pa.types.is_signed_integer(kind) else "u"
    return stored(column, f"{letter}{kind.byte_width}")


def stored(column: Any, dtype: str, extra: int = 0) -> Any:
    if not len(column):
        return np.zeros(extra, dtype)
    stop = column.offset + len(column) + extra
    return np.frombuffer(column.buffers()[1], dtype, stop)[column.offset :]


def are_null(column: Any) -> Any:
    return ~_bits(column, column.buffers()[0])


def _bits(column: Any, buffer: Any) -> Any:
    first, skip = divmod(column.offset, 8)
    packed = np.frombuffer(buffer or b"", np.uint8)[first:]
    return np.unpackbits(packed, count=skip + len(column), bitorder="little")[skip:].view(bool)


def _lists(column: Any) -> Block:
    values, edges = to_column(column.flatten()), edges_of(column)
    if type(values) is Values and values.array.ndim == 1 and values.array.dtype.kind in "biuf":
        return Ragged.cut(values.array.copy(), edges)  # A view would keep the whole batch.
    return Values.of_objects(pieces(values.rows(), edges))


def edges_of(column: Any) -> list[int]:
    """Where each list begins and ends among the flattened values."""
    offsets = stored(column, "i4" if pa.types.is_list(column.type) else "i8", extra=1)
    edges: list[int] = (offsets - offsets[0]).tolist()
    return edges


def is_number(kind: Any) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == pa.bool_())


def is_ragged(column: Any) -> bool:
    kind = column.type
    return (pa.types.is_list(kind) or pa.types.is_large_list(kind)) and not column.null_count


def rows_at_once(rows: int, columns: list[Any]) -> int:
    """How many of their `rows` can be made blocks without holding up the loop."""
    objects = sum(objects_in(column, as_rows=False) for column in columns)
    return max(1, _MOST_OBJECTS * rows // max(1, objects))


def objects_in(column: Any, as_rows: bool) -> int:
    """About how many Python objects it becomes, which is what takes long."""
    kind = column.type
    if ((kind.id in _PLAIN or is_number(kind)) and not column.null_count) or kind in _TIMES:
        return len(column) if as_rows else 0
    if is_ragged(column) or (pa.types.is_fixed_size_list(kind) and not column.null_count):
        return len(column) + objects_in(column.flatten(), as_rows)
    is_quick = kind in TEXT or is_number(kind) or pa.types.is_dictionary(kind)
    return int(len(column) * (1 if is_quick else 8) + column.nbytes // 64)


def to_arrays(batch: Any) -> dict[str, Any]:
    """Writable arrays where they can hold the values unchanged, and otherwise lists."""
    return dict(zip(batch.schema.names, map(_to_array, batch.columns), strict=True))


def _to_array(column: Any) -> Any:
    kind = column.type
    if is_number(kind) and not column.null_count:
        return stored_numbers(column).copy()
    if is_ragged(column):
        return pieces(_to_array(column.flatten()), edges_of(column))
    if pa.types.is_fixed_size_list(kind) and not column.null_count:
        values = _to_array(column.flatten())
        if isinstance(values, np.ndarray):
            return values.reshape(len(column), kind.list_size, *values.shape[1:])
    return to_column(column).rows()
