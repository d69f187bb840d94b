"""Blocks as Arrow arrays, with no value changed.

pyarrow's own inference will not do: it takes True for 1.0, text for bytes and a time for a date,
depending on which values happen to stand together.
"""

import datetime
import decimal
import os
from collections.abc import Mapping
from functools import reduce
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa

from asyncpipe.core import blocks
from asyncpipe.core.arrays import from_numbers
from asyncpipe.core.blocks import Block, Path, Stacking
from asyncpipe.core.errors import ElementError
from asyncpipe.writing.encoders.arrow_types import column_name, fit, wider
from asyncpipe.writing.encoders.base import unmasked

_NONE = type(None)
_SCALARS: dict[type, Any] = {
    bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string(), bytes: pa.binary(),
    bytearray: pa.binary(), memoryview: pa.binary(), datetime.date: pa.date32(),
}  # fmt: skip
# Arrow holds these just as NumPy does. `pa.array` is slow to find that out, and imports pandas.
_NUMBERS = {kind: pa.from_numpy_dtype(kind) for kind in map(np.dtype, "bhiqBHIQfd")}


def to_arrow(block: Block) -> Any:
    """Columns go over as arrays. Their types are those that their rows would give."""
    stacked = blocks.stack(block, Stacking(np.empty, _of_values))
    try:
        return _of_stacked(stacked, ())
    except _NotATable:
        return _of_values(blocks.rows(block), ())


class _NotATable(Exception):
    """The block has tuples or other records."""


def _of_stacked(stacked: Any, path: Path) -> Any:
    if isinstance(stacked, pa.Array):
        return stacked
    if isinstance(stacked, np.ndarray):
        return _of_array(stacked, path)
    if not isinstance(stacked, Mapping):
        raise _NotATable
    children = [_of_stacked(part, (*path, name)) for name, part in stacked.items()]
    return pa.StructArray.from_arrays(children, _checked_names(list(stacked)))


def _of_array(array: Any, path: Path) -> Any:
    if array.ndim > 1:
        count, width = array.shape[:2]
        values = _of_array(array.reshape(count * width, *array.shape[2:]), path)
        return pa.ListArray.from_arrays(np.arange(count + 1) * width, values)
    if array.dtype.kind in "OSUT":
        return _of_values(array.tolist(), path)
    if (kind := _NUMBERS.get(array.dtype)) and array.flags.c_contiguous:
        return pa.Array.from_buffers(kind, len(array), [None, pa.py_buffer(array)], 0)
    if array.dtype == "M8[s]":  # Parquet has no seconds.
        array = array.astype("M8[ms]")
    return pa.array(array if array.dtype.isnative else array.astype(array.dtype.newbyteorder()))


def _of_values(values: list[Any], path: Path) -> Any:
    kinds = set(map(type, values))
    has_gaps = _NONE in kinds
    kinds.discard(_NONE)
    if not kinds:
        return pa.nulls(len(values))
    kind = kinds.pop()
    if kinds or (has_gaps and kind not in _SCALARS):
        return _of_groups(values, list(map(type, values)), path)
    try:
        if kind in (int, float) and not has_gaps:
            numbers = from_numbers(values, kind)
            return _of_scalars(values, kind) if numbers is None else _of_array(numbers, path)
        return _of_scalars(values, kind) if kind in _SCALARS else _of_objects(values, kind, path)
    except (pa.ArrowException, OverflowError, UnicodeError) as error:
        name = column_name(path)
        raise ElementError(f"{name} cannot hold this {kind.__name__}: {error}") from None


def _of_scalars(values: list[Any], kind: type) -> Any:
    try:
        return pa.array(values, _SCALARS[kind])
    except OverflowError:  # Hashes often need all 64 bits.
        return pa.array(values, pa.uint64())


def _of_objects(values: list[Any], kind: type, path: Path) -> Any:
    """All are of this one class."""
    if issubclass(kind, Mapping):
        return _of_dicts(values if kind is dict else list(map(dict, values)), path)
    if issubclass(kind, list | tuple):
        return _lists(values, _of_values(list(chain.from_iterable(values)), path))
    if issubclass(kind, os.PathLike):
        return pa.array(list(map(os.fsdecode, values)), pa.string())
    if issubclass(kind, np.number | np.bool_) and not issubclass(kind, np.timedelta64):
        return pa.array(np.array(values, kind))
    if issubclass(kind, datetime.datetime | datetime.time | datetime.timedelta):
        return _of_times(values, path)
    if issubclass(kind, decimal.Decimal):
        array = pa.array(values)
        return array.cast(pa.decimal128(38, array.type.scale))
    for base in filter(lambda base: issubclass(kind, base), _SCALARS):
        return _of_scalars(values, base)
    if hasattr(kind, "__array__"):
        return _of_arrays(values if kind is np.ndarray else list(map(unmasked, values)), path)
    raise ElementError(f"{column_name(path)} holds {kind.__name__}, which Parquet has no type for")


def _of_dicts(rows: list[dict[Any, Any]], path: Path) -> Any:
    names = list(rows[0])
    try:
        is_regular = sum(map(len, rows)) == len(rows) * len(names)
        columns = [list(map(itemgetter(name), rows)) for name in names]
    except KeyError:
        is_regular = False
    if not is_regular:
        names = list(dict.fromkeys(chain.from_iterable(rows)))
        columns = [[row.get(name) for row in rows] for name in names]
    if not _checked_names(names):
        return pa.array(rows, pa.struct([]))
    children = [_of_values(c, (*path, name)) for name, c in zip(names, columns, strict=True)]
    return pa.StructArray.from_arrays(children, names)


def _checked_names(names: list[Any]) -> list[str]:
    for name in names:
        if not isinstance(name, str):
            raise ElementError(f"the key {name!r} cannot name a column, since it is not text")
    return names


def _of_arrays(arrays: list[Any], path: Path) -> Any:
    forms = [(array.dtype, array.shape[1:], array.ndim) for array in arrays]
    if len(set(forms)) > 1:
        return _of_groups(arrays, forms, path)
    if not arrays[0].ndim:
        return _of_array(np.array(arrays), path)
    return _lists(arrays, _of_array(np.concatenate(arrays), path))


def _of_times(values: list[Any], path: Path) -> Any:
    zones = [getattr(value, "tzinfo", None) is not None for value in values]
    if len(set(zones)) > 1:
        return _of_groups(values, zones, path)
    if zones[0] and isinstance(values[0], datetime.time):
        raise ElementError(f"{column_name(path)} would lose the zone of this time of day")
    # pandas counts nanoseconds, which pyarrow would drop unless it is told.
    if any(getattr(v, "nanosecond", 0) or getattr(v, "nanoseconds", 0) for v in values):
        found = pa.array(values).type
        is_span = pa.types.is_duration(found)
        return pa.array(values, pa.duration("ns") if is_span else pa.timestamp("ns", found.tz))
    return pa.array(values)


def _lists(rows: list[Any], values: Any) -> Any:
    lengths = np.fromiter(chain([0], map(len, rows)), np.int64, len(rows) + 1)
    return pa.ListArray.from_arrays(lengths.cumsum(), values)


def _of_groups(values: list[Any], labels: list[Any], path: Path) -> Any:
    """Values of several kinds: each kind is converted by itself, and then all to one type."""
    groups: dict[Any, list[int]] = {}
    for place, label in enumerate(labels):
        groups.setdefault(label, []).append(place)
    arrays = [_of_values([values[place] for place in group], path) for group in groups.values()]
    kind = reduce(lambda old, new: wider(old, new, path), [array.type for array in arrays])
    together = pa.concat_arrays([fit(array, kind, path) for array in arrays])
    return together.take(np.argsort(np.concatenate(list(groups.values()))))
