"""`from_arrays`: slices along the first axis, as copies, so that the source cannot change."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from asyncpipe.core.context import Context
from asyncpipe.core.errors import ArgumentError, ElementError
from asyncpipe.core.indexed import Index, Indexed, Order, at_once
from asyncpipe.core.threads import off_loop
from asyncpipe.core.tree import combine_leaves, leaves, map_leaves
from asyncpipe.elements.collating import Allocate, collate
from asyncpipe.elements.splitting import split

if TYPE_CHECKING:
    from asyncpipe.core.indexed import Indices

_LARGE_ROW = 1 << 14
_LARGE_BATCH = 1 << 18


class FromArrays(Indexed):
    kind = "from_arrays"

    def __init__(self, tree: Any) -> None:
        self._tree = map_leaves(_as_column, tree)
        columns = dict(leaves(self._tree))
        shapes = ", ".join(f"{path or 'it'} has shape {c.shape}" for path, c in columns.items())
        first_axes = {column.shape[:1] for column in columns.values()}
        if len(first_axes) != 1 or () in first_axes:
            raise ArgumentError(
                f"from_arrays needs arrays with one first axis, but {shapes or 'there are none'}"
            )
        self._rows = len(next(iter(columns.values())))
        super().__init__(rows=self._rows)
        self.length, self.content = self._rows, (self._tree,)
        self.element_bytes = sum(c.nbytes for c in columns.values()) // (self._rows or 1) + 1
        self.on_disk = any(isinstance(column, np.memmap) for column in columns.values())
        # Whether `gatherer` gives just what the default collate would make of the rows.
        self.gathers = all(column.dtype.kind not in "OSUT" for column in columns.values())

    async def index(self, context: Context) -> Index:
        gather = self.gatherer(np.empty)

        def rows(indices: Indices) -> list[Any]:
            return split(gather(indices))

        slow = self.on_disk or self.element_bytes > _LARGE_ROW
        take = partial(off_loop, rows) if slow else at_once(rows)
        return Index(Order(self._rows), take, self.element_bytes)

    def gatherer(self, allocate: Allocate) -> Callable[[Indices], Any]:
        few = 0 if self.on_disk else _LARGE_BATCH // self.element_bytes

        def of_column(column: Any) -> Callable[[Indices], Any]:
            def gather(indices: Indices) -> Any:
                if len(indices) < few:
                    return column.take(indices, 0)
                out = allocate((len(indices), *column.shape[1:]), column.dtype)
                return np.asarray(column).take(indices, 0, out, "clip")

            # Of any other column, take() would first copy the whole.
            return gather if column.flags.c_contiguous else lambda at: np.asarray(column[at])

        return combine_leaves(of_column, self._tree)


def is_pandas(value: Any, kind: str) -> bool:
    return isinstance(value, getattr(sys.modules.get("pandas"), kind, ()))


def _as_column(value: Any) -> Any:
    if is_pandas(value, "DataFrame"):  # As one array, its integers would turn into floats.
        if not value.columns.is_unique:
            raise ArgumentError("from_arrays needs a DataFrame whose columns have different names")
        return {name: _as_column(column) for name, column in value.items()}
    if is_pandas(value, "Series") and not isinstance(value.dtype, np.dtype):
        value = value.tolist()  # So would integers beside a missing value.
    if isinstance(value, np.ndarray) and hasattr(value, "mask"):
        raise ArgumentError("from_arrays would lose this array's mask: pass (x.data, x.mask)")
    if hasattr(value, "toarray"):
        raise ArgumentError(
            "from_arrays needs dense arrays. For a sparse x, use "
            "range(x.shape[0]).batch(size).map(lambda rows: x[rows])"
        )
    if not isinstance(value, list):
        return value if isinstance(value, np.memmap) else np.asarray(value)
    try:
        column = collate(np.empty, value) if value else np.empty(0)
    except ElementError:  # Ragged or mixed, so each stays the object that it is.
        column = None
    return column if isinstance(column, np.ndarray) else np.fromiter(value, object, len(value))
