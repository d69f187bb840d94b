"""The windows over a block, as columns where the block is."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from asyncpipe.core import blocks
from asyncpipe.core.blocks import Block, Columnar, Path, Stacking
from asyncpipe.core.tree import WindowList, branches, rebuild
from asyncpipe.elements.columnar import has_sliding_view, sliding_view
from asyncpipe.elements.fields import Fields
from asyncpipe.elements.windows import as_window

if TYPE_CHECKING:
    from asyncpipe.core.blocks import Indices


def stays_in_columns(block: Block) -> bool:
    return type(block) is Fields or has_sliding_view(block)


def windows(block: Block, starts: range, reach: int, stride: int) -> Block:
    """`[rows[start : start + reach : stride] for start in starts]`, each marked by `as_window`."""
    if starts[-1] + reach <= len(block):
        if type(block) is Fields:
            of_column = partial(windows, starts=starts, reach=reach, stride=stride)
            return _OfRecords(block.map_columns(of_column), len(range(0, reach, stride)))
        if has_sliding_view(block):
            return sliding_view(block, starts, reach, stride)
    if not isinstance(block, list):
        block = block[starts[0] : starts[-1] + reach].rows()
        starts = range(0, starts.stop - starts.start, starts.step)
    return [as_window(block[start : start + reach : stride]) for start in starts]


class _OfRecords(Columnar):
    """Windows of `size` records, held as records of windows, which is how a batch has them."""

    __slots__ = ("_fields", "_size")

    def __init__(self, fields: Fields, size: int) -> None:
        self._fields, self._size = fields, size

    def __len__(self) -> int:
        return len(self._fields)

    def __getitem__(self, part: slice) -> Self:
        return type(self)(self._fields[part], self._size)

    @property
    def form(self) -> object:
        return self._size, self._fields.form

    @property
    def nbytes(self) -> int:
        return self._fields.nbytes

    @property
    def width(self) -> int:
        return self._size * self._fields.fields

    @property
    def fields(self) -> int:  # type: ignore[override]
        return self._fields.fields

    def rows(self) -> list[Any]:
        return list(map(_by_row, self._fields.rows()))

    def take(self, indices: Indices) -> Self:
        return type(self)(self._fields.take(indices), self._size)

    def put(self, indices: Indices, block: Self) -> None:
        self._fields.put(indices, block._fields)

    def concat(self, others: Sequence[Self]) -> Self:
        return type(self)(self._fields.concat([other._fields for other in others]), self._size)

    def stack(self, how: Stacking, path: Path) -> Any:
        return blocks.stack(self._fields, how, path)


def _by_row(record: Any) -> list[Any]:
    columns = (branches(record) or {}).values()
    return WindowList(rebuild(record, values) for values in zip(*columns, strict=True))
