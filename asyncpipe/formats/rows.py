"""The columns of a table: their names, and the block of rows that they make."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from asyncpipe.core.blocks import Block
from asyncpipe.core.errors import ArgumentError, ArgumentTypeError
from asyncpipe.elements.columnar import Values
from asyncpipe.elements.fields import Fields


def column_names(name: str, value: Sequence[str] | None) -> list[str] | None:
    """Checks an argument that lists columns."""
    if value is None:
        return None
    if not isinstance(value, list | tuple) or not all(isinstance(item, str) for item in value):
        raise ArgumentTypeError(f"{name} must be a list of column names, not {value!r}")
    if not value or len(set(value)) < len(value):
        raise ArgumentError(f"{name} must name at least one column, and none twice, not {value!r}")
    return list(value)


def as_block(names: Sequence[str], columns: Sequence[Any]) -> Block:
    """A dict for each row. A column is a block, or an array whose `tolist()` gives its values."""
    return Fields.table(names, list(map(_as_column, columns)))


def _as_column(column: Any) -> Block:
    if isinstance(column, list):
        return Values.of_objects(column)
    return Values(column) if isinstance(column, np.ndarray) else column
