"""Times in nanoseconds, which Python's own types cannot hold.

pyarrow gives timestamps and durations as pandas' types if that is installed. Otherwise, and for a
time of day, a column is Python's type if that loses nothing, and NumPy's if it would.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa


@functools.cache
def _has_pandas() -> bool:
    try:
        import pandas  # type: ignore[import-untyped,import-not-found,unused-ignore]  # noqa: F401
    except ImportError:
        return False
    return True


def _is_too_fine(kind: Any) -> bool:
    if getattr(kind, "unit", None) != "ns":
        return False
    return pa.types.is_time(kind) or not _has_pandas()


def has_nanoseconds(kind: Any) -> bool:
    if pa.types.is_dictionary(kind):
        return has_nanoseconds(kind.value_type)
    inner = (kind.field(i).type for i in range(kind.num_fields))
    return _is_too_fine(kind) or any(map(has_nanoseconds, inner))


def in_microseconds(column: Any) -> Any:
    """The same column in microseconds if that changes no value, and otherwise as it is."""
    try:
        return column.cast(_with_times(column.type, _coarser))
    except pa.ArrowException:
        return column


def to_list(column: Any) -> list[Any]:
    """`to_pylist()`, without losing or refusing nanoseconds."""
    kind = column.type
    if not has_nanoseconds(kind):
        return list(column.to_pylist())
    counts = column.cast(_with_times(kind, lambda _: pa.int64())).to_pylist()
    return list(map(_restorer(kind), counts))


def _coarser(kind: Any) -> Any:
    if pa.types.is_timestamp(kind):
        return pa.timestamp("us", kind.tz)
    return pa.time64("us") if pa.types.is_time(kind) else pa.duration("us")


def _with_times(kind: Any, change: Callable[[Any], Any]) -> Any:
    """The type with `change` applied to each time in it that is too fine."""
    if not has_nanoseconds(kind):
        return kind
    if pa.types.is_dictionary(kind):
        return _with_times(kind.value_type, change)
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_with_times(field.type, change)) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(_with_times(kind.key_type, change), _with_times(kind.item_type, change))
    if kind.num_fields:
        return pa.large_list(_with_times(kind.value_type, change))
    return change(kind)


def _restorer(kind: Any) -> Callable[[Any], Any]:
    """Turns the counts of nanoseconds in a value of this type into NumPy's times."""
    if not has_nanoseconds(kind):
        return lambda value: value
    if pa.types.is_dictionary(kind):
        return _restorer(kind.value_type)
    restore: Callable[[Any], Any]
    if pa.types.is_struct(kind):
        fields = {field.name: _restorer(field.type) for field in kind}
        restore = lambda value: {k: fields[k](v) for k, v in value.items()}  # noqa: E731
    elif pa.types.is_map(kind):
        key, item = _restorer(kind.key_type), _restorer(kind.item_type)
        restore = lambda pairs: [(key(k), item(v)) for k, v in pairs]  # noqa: E731
    elif kind.num_fields:
        each = _restorer(kind.value_type)
        restore = lambda values: list(map(each, values))  # noqa: E731
    else:
        scalar: Any = np.datetime64 if pa.types.is_timestamp(kind) else np.timedelta64
        restore = lambda count: scalar(count, "ns")  # noqa: E731
    return lambda value: None if value is None else restore(value)
