"""Nothing that a caller of a service gets may depend on, or reveal, the other callers."""

from collections.abc import Callable
from typing import Any

import numpy as np

from asyncpipe.core import tree
from asyncpipe.core.errors import ElementError
from asyncpipe.cuda.leaves import is_tensor
from asyncpipe.elements import snapshots

_INT64_END = 1 << 63
_SIMPLE = frozenset({float, bool, str, bytes, type(None)})


class TupleCheck:
    """A tuple as long as its batch may be one result for each caller, or fields with rows.

    Such a batch fails, so that its callers run singly. A tuple at the same place that once had
    another length than its batch has shown that it holds fields.
    """

    def __init__(self) -> None:
        self._fields: set[tuple[Any, ...]] = set()

    def __call__(self, batch: Any, callers: int, path: tuple[Any, ...] = ()) -> None:
        if type(batch) is tuple and path not in self._fields:
            if len(batch) != callers:
                self._fields.add(path)
            elif callers > 1:
                raise ElementError("a tuple as long as its batch can be dealt out in two ways")
        for key, part in (tree.branches(batch) or {}).items():
            self(part, callers, (*path, key))


def collate_alike(collate: Callable[[list[Any]], Any], elements: list[Any]) -> Any:
    """Fails where one element would change the type of another, so that each runs singly."""
    if len(elements) > 1 and len(set(map(_form, elements))) > 1:
        raise ElementError("the requests of this batch have different types")
    return collate(elements)


def _form(value: Any) -> object:
    """All that decides the type of a value in a batch."""
    kind = type(value)
    if kind is int:
        return np.int64 if value < _INT64_END else np.uint64
    if kind in _SIMPLE:
        return kind
    if kind is list:
        if set(map(type, value)) == {int}:
            return list, frozenset([_form(max(value))])
        return list, frozenset(map(_form, value))
    if hasattr(kind, "dtype") or (parts := tree.branches(value)) is None:
        return kind, getattr(value, "dtype", None)
    return kind, tuple((key, _form(part)) for key, part in parts.items())


def detached(rows: list[Any]) -> list[Any]:
    """The rows with memory of their own. A view would carry the whole batch into a pickle."""
    return [
        row if type(row) in _SIMPLE or isinstance(row, int | np.number) else _detached(row)
        for row in rows
    ]


def _detached(row: Any) -> Any:
    views = filter(_is_view, snapshots.parts_of(row))
    copies = {id(view): view.clone() if is_tensor(view) else view.copy() for view in views}
    return snapshots.with_copies(row, copies) if copies else row


def _is_view(leaf: Any) -> bool:
    if is_tensor(leaf):
        return bool(leaf.is_sparse or leaf.untyped_storage().nbytes() > leaf.nbytes)
    return hasattr(type(leaf), "strides") and getattr(leaf, "base", None) is not None
