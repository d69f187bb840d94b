"""The block of dicts, tuples or other records, which holds a block for each field."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from asyncpipe.core import blocks
from asyncpipe.core.blocks import Block, Columnar, Path, Stacking
from asyncpipe.core.memory import weigh_all
from asyncpipe.core.tree import branches, rebuild
from asyncpipe.elements.columnar import WIDE, Values

if TYPE_CHECKING:
    from asyncpipe.core.blocks import Indices

_WIDEST_DISPLAY = 256
_FEWEST_IN_A_MATRIX = 3


class _Matrix(Values):
    """Several fields of one number type, so that moving them all takes one call to NumPy."""

    __slots__ = ()


class _Layout(NamedTuple):
    template: Any  # A record of the same type, with nothing in it.
    keys: tuple[Any, ...]
    order: tuple[int, ...] | None = None  # Where each field stands among those of all parts.

    def arranged(self, values: list[Any]) -> list[Any]:
        return values if self.order is None else [values[place] for place in self.order]

    def record(self, values: list[Any]) -> Any:
        if type(self.template) is dict:
            return dict(zip(self.keys, values))  # noqa: B905 (a keyword slows the call)
        return rebuild(self.template, values)


class Fields(Columnar):
    __slots__ = ("_layout", "_parts")

    def __init__(self, layout: _Layout, parts: list[Block]) -> None:
        self._layout, self._parts = layout, parts

    @classmethod
    def like(cls, record: Any, columns: list[Block]) -> Fields:
        """Records of the type and with the keys of `record`, from one or more columns."""
        keys = tuple(branches(record) or ())
        return cls(_Layout(rebuild(record, [None] * len(keys)), keys), columns)

    @classmethod
    def table(cls, names: Sequence[str], columns: list[Block]) -> Fields:
        """Dicts with these keys."""
        groups = matrix_groups(map(_number_type, columns))
        matrices = [np.array([columns[place].array for place in group]).T for group in groups]
        return cls.of_matrices(names, groups, matrices, columns.__getitem__)

    @classmethod
    def of_matrices(
        cls,
        names: Sequence[str],
        groups: list[list[int]],
        matrices: list[Any],
        column_at: Callable[[int], Block],
    ) -> Fields:
        """A table with a matrix for each of its `matrix_groups`, and blocks for other columns."""
        grouped = [place for group in groups for place in group]
        others = sorted(set(range(len(names))).difference(grouped))
        order = tuple(np.argsort(grouped + others).tolist()) if groups else None
        layout = _Layout(dict.fromkeys(names), tuple(names), order)
        return cls(layout, [*map(_Matrix, matrices), *map(column_at, others)])

    def __len__(self) -> int:
        return len(self._parts[0])

    def __getitem__(self, part: slice) -> Self:
        return type(self)(self._layout, [block[part] for block in self._parts])

    @property
    def form(self) -> object:
        template, keys, order = self._layout
        return type(template), keys, order, *map(blocks.form_of, self._parts)

    @property
    def nbytes(self) -> int:
        return sum(map(weigh_all, self._parts))

    @property
    def width(self) -> int:
        return sum(getattr(part, "width", 1) for part in self._parts)

    @property
    def fields(self) -> int:  # type: ignore[override]
        return len(self._layout.keys)

    @property
    def blocks_thread(self) -> bool:  # type: ignore[override]
        return any(getattr(part, "blocks_thread", False) for part in self._parts)

    def take(self, indices: Indices) -> Self:
        return type(self)(self._layout, [blocks.take(part, indices) for part in self._parts])

    def put(self, indices: Indices, block: Self) -> None:
        for part, other in zip(self._parts, block._parts, strict=True):
            blocks.put(part, indices, other)

    def concat(self, others: Sequence[Self]) -> Self:
        parts = zip(self._parts, *(other._parts for other in others), strict=True)
        return type(self)(self._layout, list(map(blocks.concat, parts)))

    @property
    def arrays(self) -> list[Any] | None:
        found = [getattr(part, "arrays", None) for part in self._parts]
        return None if None in found else [array for arrays in found for array in arrays or ()]

    def blank(self, count: int) -> Self:
        return type(self)(self._layout, [part.blank(count) for part in self._parts])

    def rows(self) -> list[Any]:
        columns: list[list[Any]] = []
        for part in self._parts:
            columns += part.array.T.tolist() if type(part) is _Matrix else [blocks.rows(part)]
        columns, template = self._layout.arranged(columns), self._layout.template
        if type(template) is dict:
            return as_dicts(self._layout.keys, columns)
        rows = zip(*columns, strict=True)
        return list(rows) if type(template) is tuple else [rebuild(template, row) for row in rows]

    def stack(self, how: Stacking, path: Path) -> Any:
        layout = self._layout
        values: list[Any] = []
        for part in self._parts:
            if type(part) is _Matrix:
                # An array each, so that keeping one column does not keep the others.
                wide = WIDE[part.array.dtype.kind]
                values += [column.astype(wide) for column in part.array.T]
            else:
                place = len(values) if layout.order is None else layout.order.index(len(values))
                values.append(blocks.stack(part, how, (*path, layout.keys[place])))
        return layout.record(layout.arranged(values))

    @classmethod
    def in_one_form(cls, given: Sequence[Any]) -> list[Block]:
        """Only the fields that differ give way, as a column of numbers does to one with gaps."""
        layouts = [block._layout for block in given]
        if len({(type(layout.template), layout.keys) for layout in layouts}) > 1:
            return super().in_one_form(given)
        columns = map(blocks.alike, zip(*(block._columns() for block in given), strict=True))
        layout = layouts[0]._replace(order=None)
        return [cls(layout, list(parts)) for parts in zip(*columns, strict=True)]

    def map_columns(self, fn: Callable[[Block], Block]) -> Fields:
        """The same kind of record, with `fn` of each field's block."""
        return Fields(self._layout._replace(order=None), list(map(fn, self._columns())))

    def _columns(self) -> list[Block]:
        columns: list[Block] = []
        for part in self._parts:
            columns += map(Values, part.array.T) if type(part) is _Matrix else [part]
        return self._layout.arranged(columns)


def matrix_groups(number_types: Iterable[Hashable]) -> list[list[int]]:
    """The places of the columns that share a matrix. The type of one without numbers is None."""
    by_type: dict[Hashable, list[int]] = {}
    for place, kind in enumerate(number_types):
        if kind is not None:
            by_type.setdefault(kind, []).append(place)
    return [group for group in by_type.values() if len(group) >= _FEWEST_IN_A_MATRIX]


def _number_type(column: Block) -> Hashable:
    is_flat = type(column) is Values and column.array.ndim == 1
    return column.array.dtype if is_flat and column.array.dtype.kind in WIDE else None


def as_tuples(columns: list[Block]) -> Block:
    if all(isinstance(column, list) for column in columns):
        return list(zip(*columns, strict=True))
    return Fields.like(tuple(columns), columns)


def as_dicts(keys: Sequence[Any], columns: Sequence[Iterable[Any]]) -> list[dict[Any, Any]]:
    rows = zip(*columns, strict=True)
    if len(keys) > _WIDEST_DISPLAY:
        return [dict(zip(keys, row)) for row in rows]  # noqa: B905 (a keyword slows the call)
    return _builder(len(keys))(rows, *keys)


@functools.cache
def _builder(width: int) -> Callable[..., list[dict[Any, Any]]]:
    """A dict display is over twice as fast as dict(zip()). Only the width goes into its source."""
    keys = "".join(f"k{i}, " for i in range(width))
    values = "".join(f"v{i}, " for i in range(width))
    pairs = ", ".join(f"k{i}: v{i}" for i in range(width))
    source = f"lambda rows, {keys}: [{{{pairs}}} for {values} in rows]"
    builder: Callable[..., list[dict[Any, Any]]] = eval(source)
    return builder
