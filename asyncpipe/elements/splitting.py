"""A batch back into its elements."""

import copy
import datetime
from collections.abc import Callable, Mapping
from enum import Enum
from numbers import Number
from pathlib import PurePath
from typing import Any

import numpy as np

from asyncpipe.core import blocks
from asyncpipe.core.blocks import Block
from asyncpipe.core.errors import ElementError
from asyncpipe.core.tree import branches, leaves, rebuild, table_problem
from asyncpipe.elements.columnar import LARGE_ROW, Slices
from asyncpipe.elements.fields import Fields
from asyncpipe.elements.snapshots import is_dataclass

RowsOf = Callable[[Any], list[Any]]

_CONSTANTS = (str, bytes, Number, Enum, PurePath, datetime.date, datetime.time, datetime.timedelta)


def split(batch: Any, rows_of: RowsOf | None = None) -> list[Any]:
    """The elements of a batch. `rows_of` splits each list or array in it, in place of `list`."""
    if rows_of is None:
        return blocks.rows(as_block(batch))
    return blocks.rows(_block(batch, _length(batch), rows_of))


def as_block(batch: Any) -> Block:
    """The elements of a batch, as columns unless they are too large to be worth copying."""
    if type(batch) is list:
        return batch
    block = _block(batch, size := _length(batch), None)
    is_small = isinstance(block, list) or block.nbytes < size * LARGE_ROW
    return block if is_small else block.rows()


def _length(batch: Any) -> int:
    parts = {path: leaf for path, leaf in leaves(batch) if leaf is not None}
    # With nothing but constants there are no rows, and `_size` says so of the first.
    columns = {path: leaf for path, leaf in parts.items() if not is_constant(leaf)} or parts
    sizes = {path: _size(leaf, path) for path, leaf in columns.items()}
    if len(set(sizes.values())) != 1:
        listed = ", ".join(f"{path} has {size}" for path, size in sizes.items())
        raise ElementError(
            f"cannot unbatch: the parts need one length, but {listed or 'none has any'}. "
            "A list or an array that is the same for all elements belongs in a map after unbatch"
        )
    return sizes.popitem()[1]


def is_constant(leaf: Any) -> bool:
    """A field of the whole batch, such as a model's name or a loss, which each element gets."""
    return leaf is None or isinstance(leaf, _CONSTANTS) or getattr(leaf, "ndim", None) == 0


def _size(leaf: Any, path: str) -> int:
    if problem := table_problem(leaf):
        raise ElementError(f"cannot unbatch: {problem}")
    if (
        isinstance(leaf, str | bytes)
        or not hasattr(leaf, "__len__")
        or not getattr(leaf, "ndim", 1)
    ):
        what = f"batch{path}" if path else "this element"
        raise ElementError(
            f"cannot unbatch: {what} is one {type(leaf).__name__}, not a list or array"
        )
    return len(leaf)


def _block(batch: Any, size: int, rows_of: RowsOf | None) -> Block:
    parts = branches(batch)
    if parts is None and is_constant(batch):
        is_mutable = hasattr(batch, "ndim") and not isinstance(batch, np.generic)
        return [_copy(batch) for _ in range(size)] if is_mutable else [batch] * size
    if parts is None and rows_of is not None:
        return rows_of(batch)
    if type(batch) is np.ndarray:
        return Slices(batch)
    if parts is None:
        return list(batch)
    if not parts:
        return [rebuild(batch, ()) for _ in range(size)]
    block = Fields.like(batch, [_block(part, size, rows_of) for part in parts.values()])
    if isinstance(batch, dict) and is_dataclass(batch):  # The outputs of transformers' models.
        return [_with_items(batch, row) for row in block.rows()]
    # A dataclass may have attributes beside its fields, which differ from batch to batch.
    return block if isinstance(batch, tuple | Mapping) else block.rows()


def _copy(scalar: Any) -> Any:
    return scalar.clone() if hasattr(scalar, "clone") else copy.copy(scalar)


def _with_items(template: dict[Any, Any], items: dict[Any, Any]) -> Any:
    """Of the template's type, so that its fields are still both keys and attributes."""
    twin = copy.copy(template)
    for key, value in items.items():
        twin[key] = value
    return twin
