"""Blocks that hold one array: each element is a number, a list, an object or a part of it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from asyncpipe.core.blocks import Block, Columnar, Path, Stacking
from asyncpipe.core.memory import weigh_all

if TYPE_CHECKING:
    from asyncpipe.core.blocks import Indices

# What the default collate makes of Python's numbers, by the kind of array that they came from.
WIDE = {"i": np.dtype(np.int64), "u": np.dtype(np.int64), "f": np.dtype(float), "b": np.dtype(bool)}
LARGE_ROW = 1 << 14  # Bytes. Larger rows are cheaper to move as objects than to copy.

_PLAIN_NUMBERS = frozenset(map(np.dtype, "?bhilqBHILQefd"))


class _OneArray(Columnar):
    __slots__ = ("array",)

    def __init__(self, array: Any) -> None:
        self.array = array

    def _like(self, array: Any) -> Self:
        return type(self)(array)

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, part: slice) -> Self:
        return self._like(self.array[part])

    @property
    def form(self) -> object:
        return self.array.dtype, self.array.shape[1:]

    @property
    def nbytes(self) -> int:
        array = self.array
        return weigh_all(array) if array.dtype == object else int(array.nbytes)

    def take(self, indices: Indices) -> Self:
        return self._like(gathered(self.array, indices))

    def put(self, indices: Indices, block: Self) -> None:
        array, rows = self.array, block.array
        if array.ndim > 1 and array.size and array.dtype.kind in WIDE and array.flags.c_contiguous:
            array, rows = _whole_rows(array), _whole_rows(np.ascontiguousarray(rows))
        array[indices] = rows

    def concat(self, others: Sequence[Self]) -> Self:
        arrays = [self.array, *(other.array for other in others)]
        return self._like(np.concatenate(arrays, dtype=self.array.dtype))

    @property
    def arrays(self) -> list[Any]:
        return [self.array]

    def blank(self, count: int) -> Self:
        return self._like(np.empty((count, *self.array.shape[1:]), self.array.dtype))


class Values(_OneArray):
    """The elements are `array.tolist()`. Integers must fit in int64, and no axis may be empty."""

    __slots__ = ()

    @classmethod
    def of_objects(cls, objects: Sequence[Any]) -> Values:
        return cls(np.fromiter(objects, object, len(objects)))

    @property
    def width(self) -> int:
        return math.prod(self.array.shape[1:])

    def rows(self) -> list[Any]:
        rows: list[Any] = self.array.tolist()
        return rows

    def stack(self, how: Stacking, path: Path) -> Any:
        array = self.array
        if (wide := WIDE.get(array.dtype.kind)) is None:
            return super().stack(how, path)
        return how.finish(_copied(array, wide, how), path)

    @classmethod
    def in_one_form(cls, blocks: Sequence[Any]) -> list[Block]:
        return [b if b.array.dtype == object else cls.of_objects(b.rows()) for b in blocks]


class Slices(_OneArray):
    """The elements are `array[i]`: NumPy scalars, or views of the array."""

    __slots__ = ()

    def rows(self) -> list[Any]:
        return list(self.array)

    def stack(self, how: Stacking, path: Path) -> Any:
        array = self.array
        if not stacks_as_it_is(array):
            return super().stack(how, path)
        return how.finish(_copied(array, array.dtype, how), path)


class Windows(Slices):
    """The elements are `list(array[i])`."""

    __slots__ = ()

    @property
    def width(self) -> int:
        return int(self.array.shape[1])

    def rows(self) -> list[Any]:
        return list(map(list, self.array))


class Ragged(_OneArray):
    """The elements are lists of numbers, each held as an array of `dtype`."""

    __slots__ = ("dtype",)

    def __init__(self, array: Any, dtype: Any) -> None:
        self.array, self.dtype = array, dtype

    @classmethod
    def cut(cls, values: Any, edges: list[int]) -> Ragged:
        return cls(Values.of_objects(pieces(values, edges)).array, values.dtype)

    def _like(self, array: Any) -> Self:
        return type(self)(array, self.dtype)

    @property
    def form(self) -> object:
        return WIDE[self.dtype.kind]

    @property
    def width(self) -> int:
        return 1 + self.nbytes // (self.dtype.itemsize * len(self) or 1)

    def rows(self) -> list[Any]:
        return list(map(np.ndarray.tolist, self.array))

    def put(self, indices: Indices, block: Self) -> None:
        # Copies, since a view that stayed long would keep all its neighbours alive.
        self.array[indices] = np.fromiter(map(np.ndarray.copy, block.array), object, len(block))

    def stack(self, how: Stacking, path: Path) -> Any:
        arrays = self.array.tolist()
        values, lengths = np.concatenate(arrays, dtype=WIDE[self.dtype.kind]), set(map(len, arrays))
        if not values.size:  # Empty lists have no type.
            return super().stack(how, path)
        if len(lengths) == 1:
            return how.finish(values.reshape(len(arrays), -1), path)
        return how.of_rows(pieces(values, np.cumsum([0, *map(len, arrays)]).tolist()), path)


def has_sliding_view(block: Block) -> bool:
    """Whether lists of its elements can be held as one array."""
    return type(block) in (Values, Slices) and block.array.dtype in _PLAIN_NUMBERS


def sliding_view(block: Block, starts: range, reach: int, stride: int) -> Block:
    """`[rows[start : start + reach : stride] for start in starts]`, as a view of the block."""
    view = sliding_window_view(block.array, reach, axis=0, writeable=block.array.flags.writeable)
    array = np.moveaxis(view[starts.start : starts.stop : starts.step, ..., ::stride], -1, 1)
    return Values(array) if type(block) is Values else Windows(array)


def pieces(values: Any, edges: list[int]) -> list[Any]:
    return [values[start:stop] for start, stop in pairwise(edges)]


def gathered(array: Any, indices: Indices) -> Any:
    """`array[indices]`. The method is quicker, but would first copy an array that has gaps."""
    return array.take(indices, 0) if array.flags.c_contiguous else array[indices]


def stacks_as_it_is(array: Any) -> bool:
    """Whether the default collate makes this very array of its rows. Text gives lists."""
    return bool(array.ndim > 1 or (array.dtype.kind not in "OSUT" and array.dtype.isnative))


def _whole_rows(array: Any) -> Any:
    """A view with one item for each row, which NumPy then copies in one piece."""
    return np.ndarray(len(array), f"V{array[:1].nbytes or 1}", array)


def _copied(array: Any, dtype: Any, how: Stacking) -> Any:
    if array.ndim == 1:
        return array.astype(dtype)
    out = how.allocate(array.shape, dtype)
    out[...] = array
    return out
