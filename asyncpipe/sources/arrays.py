"""`from_arrays`: slices along the first axis, as copies, so that the source cannot change."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from asyncpipe.core import blocks
from asyncpipe.core.blocks import Block, Columnar, Path, Stacking
from asyncpipe.core.context import Context
from asyncpipe.core.errors import ArgumentError, ElementError
from asyncpipe.core.indexed import Index, Indexed, Order, at_once
from asyncpipe.core.pace import MOST_ELEMENTS
from asyncpipe.core.threads import POOL, off_loop
from asyncpipe.core.tree import branches, combine_leaves, leaves, map_leaves, rebuild
from asyncpipe.elements.collating import Allocate, collate
from asyncpipe.elements.columnar import LARGE_ROW, gathered, stacks_as_it_is
from asyncpipe.elements.splitting import as_block
from asyncpipe.sources import stored_arrays
from asyncpipe.sources.stored_arrays import Reader, StoredArray, is_instance

if TYPE_CHECKING:
    from asyncpipe.core.indexed import Indices

_LARGE_BATCH = 1 << 18
_WIDE, _WIDE_CHUNK = 8, 2 << 20  # Columns, and bytes.


class FromArrays(Indexed):
    kind = "from_arrays"

    def __init__(self, tree: Any) -> None:
        self._tree = _as_columns(tree)
        columns = dict(leaves(self._tree))
        shapes = ", ".join(f"{path or 'it'} has shape {c.shape}" for path, c in columns.items())
        first_axes = {column.shape[:1] for column in columns.values()}
        if len(first_axes) != 1 or () in first_axes:
            raise ArgumentError(
                f"from_arrays needs arrays with one first axis, but {shapes or 'there are none'}"
            )
        self._rows = len(next(iter(columns.values())))
        super().__init__(rows=self._rows)
        self.length = self._rows
        self.element_bytes = sum(c.nbytes for c in columns.values()) // (self._rows or 1) + 1
        self.on_disk = any(isinstance(column, np.memmap) for column in columns.values())
        self.columns = list(columns.values())
        self._stored = [column for column in self.columns if isinstance(column, StoredArray)]
        self._gather = combine_leaves(_gatherer, self._tree)

    @property
    def content(self) -> tuple[Any, ...]:  # type: ignore[override]
        return (map_leaves(_content_of, self._tree) if self._stored else self._tree,)

    def in_memory(self) -> tuple[int, Callable[[int], Any]] | None:
        if self.on_disk or self._stored:
            return None
        return self._rows, lambda row: [column[row] for column in self.columns]

    async def index(self, context: Context) -> Index:
        if self._stored:
            reading = context.run_scope.keep(id(self._tree), partial(_Reading, self._tree))
            least = stored_arrays.rows_at_once(self._stored, self.element_bytes)
            in_order = _InOrder(reading.block, self._rows)
            context.scope.defer(in_order.close)
            read = in_order.take
            return Index(Order(self._rows), read, self.element_bytes, least)
        if self.needs.lazy and all(map(stacks_as_it_is, self.columns)):
            take = at_once(partial(_Selection, self))
        elif self.on_disk or self.element_bytes > LARGE_ROW:
            take = partial(off_loop, self.block)
        else:
            take = at_once(self.block)
        return Index(Order(self._rows), take, self.element_bytes, self._least())

    def _least(self) -> int:
        """Each stage pays for each column of a chunk, so a wide table goes in long chunks."""
        if len(self.columns) < _WIDE or not self.needs.columns:
            return 1
        return max(1, min(MOST_ELEMENTS, _WIDE_CHUNK // self.element_bytes))

    def batch(self, indices: Indices, allocate: Allocate) -> Any:
        is_large = len(indices) * self.element_bytes >= _LARGE_BATCH
        return self._gather((indices, allocate if is_large else None))

    def block(self, indices: Indices) -> Block:
        return as_block(self.batch(indices, np.empty))


class _Reading:
    """Arrays of which some are in files, for one run."""

    def __init__(self, tree: Any) -> None:
        self._readers: list[Reader] = []
        self._take = combine_leaves(self._taker, tree)

    def _taker(self, column: Any) -> Callable[[Indices], Any]:
        if not isinstance(column, StoredArray):
            return partial(gathered, np.asarray(column))
        self._readers.append(reader := Reader(column))
        return reader.take

    def block(self, indices: Indices) -> Block:
        return as_block(self._take(indices))

    async def close(self) -> None:
        for reader in self._readers:
            await off_loop(reader.close)


class _InOrder:
    """While rows are taken in order, the next ones are read before they are asked for."""

    def __init__(self, read: Callable[[Indices], Block], rows: int) -> None:
        self._read, self._rows = read, rows
        self._next = -1  # The row after the latest that were taken in order.
        self._ahead: Future[Block] | None = None

    async def take(self, indices: Indices) -> Block:
        start, is_run = int(indices[0]), bool((np.diff(indices) == 1).all())
        goes_on = is_run and start == self._next
        items, ahead, self._ahead = None, self._ahead, None
        if ahead is not None:
            # The fault may lie beyond the rows that are wanted. If not, it comes up again.
            with suppress(Exception):
                items = await asyncio.wrap_future(ahead)
        if items is None or not goes_on or len(items) > len(indices):
            items = await off_loop(self._read, indices)
        self._next = start + len(items) if is_run else -1
        if goes_on and self._next < self._rows:
            following = np.arange(self._next, min(self._rows, self._next + len(indices)))
            self._ahead = POOL.submit(self._read, following)
        return items

    async def close(self) -> None:
        if self._ahead is not None and not self._ahead.cancel():
            with suppress(Exception):
                await asyncio.wrap_future(self._ahead)


def _content_of(column: Any) -> Any:
    return stored_arrays.Content(column) if isinstance(column, StoredArray) else column


def _gatherer(column: Any) -> Callable[[tuple[Indices, Allocate | None]], Any]:
    return partial(_gather, column if isinstance(column, StoredArray) else np.asarray(column))


def _gather(column: Any, order: tuple[Indices, Allocate | None]) -> Any:
    indices, allocate = order
    if allocate is None or not column.flags.c_contiguous:
        return gathered(column, indices)
    return column.take(
        indices, 0, allocate((len(indices), *column.shape[1:]), column.dtype), "clip"
    )


class _Selection(Columnar):
    """Only the indices move, so each row is copied once, straight into its batch."""

    __slots__ = ("_indices", "_source")

    def __init__(self, source: FromArrays, indices: Indices) -> None:
        self._source, self._indices = source, indices

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, part: slice) -> _Selection:
        return _Selection(self._source, self._indices[part])

    @property
    def form(self) -> object:
        return self._source

    @property
    def nbytes(self) -> int:
        return len(self._indices) * self._source.element_bytes

    @property
    def blocks_thread(self) -> bool:  # type: ignore[override]
        return self._source.on_disk

    def rows(self) -> list[Any]:
        return blocks.rows(self._source.block(self._indices))

    def take(self, indices: Indices) -> _Selection:
        return _Selection(self._source, self._indices.take(indices))

    def put(self, indices: Indices, block: _Selection) -> None:
        self._indices[indices] = block._indices

    def concat(self, others: Sequence[_Selection]) -> _Selection:
        return _Selection(self._source, np.concatenate([s._indices for s in (self, *others)]))

    def stack(self, how: Stacking, path: Path) -> Any:
        return self._source.batch(self._indices, how.allocate)


def is_pandas(value: Any, kind: str) -> bool:
    return is_instance(value, "pandas", kind)


def _as_columns(tree: Any) -> Any:
    """Not `map_leaves`, since Zarr's arrays and groups are dataclasses, which it would open."""
    if is_instance(tree, "zarr", "Group"):
        tree = {name: tree[name] for name in sorted(tree.keys())}
    if is_instance(tree, "zarr", "Array") or (parts := branches(tree)) is None:
        return _as_column(tree)
    return rebuild(tree, map(_as_columns, parts.values()))


def _as_column(value: Any) -> Any:
    if (stored := stored_arrays.as_stored(value)) is not None:
        return stored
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
