"""Rows that are Python objects already, turned into columns where that changes nothing."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from asyncpipe.core.arrays import from_numbers
from asyncpipe.core.blocks import Block
from asyncpipe.elements.columnar import Values
from asyncpipe.elements.fields import Fields

_NUMBERS = (int, float, bool)
_SCALARS = frozenset({*_NUMBERS, str, bytes, type(None)})


def as_table(rows: list[Any], *, flat: bool = False) -> Block:
    """Dicts with the same keys in the same order as columns; anything else as it is.

    With `flat`, only if all their values are numbers or text.
    """
    if type(rows[0]) is not dict or set(map(type, rows)) != {dict}:
        return rows
    keys = list(rows[0])
    if not keys or set(map(type, keys)) != {str} or list(map(list, rows)).count(keys) < len(rows):
        return rows
    columns = [list(map(itemgetter(key), rows)) for key in keys]
    if flat and not all(_SCALARS.issuperset(map(type, column)) for column in columns):
        return rows
    return Fields.table(keys, list(map(as_column, columns)))


def as_column(values: Sequence[Any], kind: type | None = None) -> Values:
    """`kind` is the type of all the values, if that is known."""
    if kind is None and type(values[0]) in _NUMBERS and len(set(map(type, values))) == 1:
        kind = type(values[0])
    numbers = from_numbers(values, kind) if kind in _NUMBERS else None
    return Values.of_objects(values) if numbers is None else Values(numbers)
