"""Which Arrow type holds the values of two others unchanged, and conversion to it."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from asyncpipe.core.blocks import Path
from asyncpipe.core.errors import ElementError

_UNITS = ("s", "ms", "us", "ns")


def column_name(path: Path) -> str:
    return f"column {'.'.join(map(str, path))!r}"


def wider(old: Any, new: Any, path: Path = ()) -> Any:
    """Whether each value really fits, as a large integer may not in a float, shows in `fit`."""
    types = pa.types
    if old == new or types.is_null(new):
        return old
    if types.is_null(old):
        return new
    if types.is_struct(old) and types.is_struct(new):
        fields = {field.name: field.type for field in old}
        for field in new:
            known = fields.get(field.name, pa.null())
            fields[field.name] = wider(known, field.type, (*path, field.name))
        return pa.struct(fields)
    if types.is_list(old) and types.is_list(new):
        return pa.list_(wider(old.value_type, new.value_type, path))
    if all(types.is_integer(each) or types.is_floating(each) for each in (old, new)):
        if types.is_integer(old) and types.is_integer(new) and pa.uint64() in (old, new):
            return pa.uint64()
        return pa.from_numpy_dtype(np.promote_types(old.to_pandas_dtype(), new.to_pandas_dtype()))
    if types.is_decimal(old) and types.is_decimal(new):
        return pa.decimal128(38, max(old.scale, new.scale))
    if types.is_timestamp(old) and types.is_timestamp(new) and bool(old.tz) == bool(new.tz):
        return pa.timestamp(max(old.unit, new.unit, key=_UNITS.index), old.tz)
    if types.is_duration(old) and types.is_duration(new):
        return pa.duration(max(old.unit, new.unit, key=_UNITS.index))
    raise ElementError(f"{column_name(path)} has {new} here, but {old} before")


def fit(array: Any, kind: Any, path: Path = ()) -> Any:
    """The array in a type that `wider` gave. Missing fields are None."""
    if array.type == kind:
        return array
    if pa.types.is_null(array.type):
        return pa.nulls(len(array), kind)
    mask = array.is_null() if array.null_count else None
    if pa.types.is_struct(kind):
        given = dict(zip([field.name for field in array.type], array.flatten(), strict=True))
        none = pa.nulls(len(array))
        children = [fit(given.get(f.name, none), f.type, (*path, f.name)) for f in kind]
        return pa.StructArray.from_arrays(children, fields=list(kind), mask=mask)
    if pa.types.is_list(kind):
        offsets = array.offsets.to_numpy()
        values = fit(array.flatten(), kind.value_type, path)
        return pa.ListArray.from_arrays(offsets - offsets[0], values, mask=mask)
    try:
        return array.cast(kind)
    except pa.ArrowInvalid as error:
        raise ElementError(
            f"{column_name(path)} has both {array.type} and {kind}, and neither holds all its "
            f"values exactly ({error})"
        ) from None


def columns_of(kind: Any, path: Path = ()) -> dict[Path, Any]:
    """The innermost fields, with their types."""
    if pa.types.is_list(kind):
        return columns_of(kind.value_type, path)
    if not pa.types.is_struct(kind) or not kind.num_fields:
        return {path: kind}
    inner = (columns_of(field.type, (*path, field.name)) for field in kind)
    return {path: kind for columns in inner for path, kind in columns.items()}


def sizes_of(array: Any) -> NDArray[np.int64] | int:
    """The bytes of each element, or of any if all are alike."""
    kind = array.type
    if pa.types.is_struct(kind):
        return sum(map(sizes_of, array.flatten()))
    if pa.types.is_null(kind):
        return 0
    if not (pa.types.is_list(kind) or kind in (pa.string(), pa.binary())):
        return max(1, int(kind.bit_width) // 8)
    if not len(array):
        return 0
    offsets = np.frombuffer(array.buffers()[1], np.int32, len(array) + 1, 4 * array.offset)
    ends = offsets.astype(np.int64) - offsets[0]
    if pa.types.is_list(kind):
        inner = sizes_of(array.flatten())
        ends = ends * inner if isinstance(inner, int) else np.append(0, inner.cumsum())[ends]
    sizes: NDArray[np.int64] = np.diff(ends) + 4
    return sizes
