"""Nothing that a caller of a service gets may depend on, or reveal, the other callers."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from asyncpipe.core import tree
from asyncpipe.core.errors import ElementError
from asyncpipe.cuda.leaves import is_tensor
from asyncpipe.elements import snapshots
from asyncpipe.elements.reuse import Guard
from asyncpipe.elements.splitting import is_constant
from asyncpipe.serving.streams import End

_INT64_END = 1 << 63
_SIMPLE = frozenset({float, bool, str, bytes, type(None)})
_IMMUTABLE = _SIMPLE | {int, End}
_NEVER_STACKED = frozenset({str, bytes, dict, type(None)})


class Ambiguous(ElementError):
    """Only a batch of several callers can raise this, so none of them ever sees it."""


class Unproven(Ambiguous):
    """A batch of any other size will settle it."""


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
                raise Ambiguous("a tuple as long as its batch can be dealt out in two ways")
        for key, part in (tree.branches(batch) or {}).items():
            self(part, callers, (*path, key))


class ConstantCheck:
    """A field as long as its batch may be a constant that only happens to be, such as class names.

    Such a batch fails, so that its halves run. A field that has followed batches of two sizes has
    shown that it holds rows.
    """

    def __init__(self) -> None:
        self._first_sizes: dict[str, int] = {}
        self._rows: set[str] = set()

    def __call__(self, batch: Any, callers: int) -> None:
        """For a batch whose fields are all as long as it."""
        fields = [path for path, leaf in tree.leaves(batch) if not is_constant(leaf)]
        if len(fields) < 2 or self._rows.issuperset(fields):
            return
        for path in fields:
            if self._first_sizes.setdefault(path, callers) != callers:
                self._rows.add(path)
        if callers > 1 and not self._rows.issuperset(fields):
            raise Unproven("a field as long as its batch may be a constant")


def check_rows(batch: Any) -> None:
    """An object with a length, such as a model's cache, need not count the callers by it."""
    for path, leaf in tree.leaves(batch):
        kind = type(leaf)
        is_rows = isinstance(leaf, Sequence) or hasattr(kind, "shape") or hasattr(kind, "__array__")
        if path and hasattr(kind, "__len__") and not is_rows:
            raise ElementError(
                f"cannot unbatch: batch{path} is a {kind.__name__}, which may hold the data of all "
                "callers. Return a list or an array with a row for each, or leave it out"
            )


def alike(elements: list[Any], *, pads: bool) -> list[Sequence[int]]:
    """The indices, in groups within which no element changes what the collate makes of another."""
    kind, *others = set(map(type, elements))
    if not others and (kind in _SIMPLE or (kind is int and max(elements) < _INT64_END)):
        return [range(len(elements))]
    groups: dict[object, list[int]] = {}
    for index, element in enumerate(elements):
        try:
            groups.setdefault(_form(element, pads), []).append(index)
        except Exception:  # The collate will say what is wrong with it, to its caller alone.
            groups[object()] = [index]
    return list(groups.values())


def _form(value: Any, pads: bool) -> object:
    """All that decides the type of a value in a batch, and whether it stacks."""
    kind = type(value)
    if kind is int:
        return np.int64 if value < _INT64_END else np.uint64
    if kind in _SIMPLE:
        return kind
    if kind is list:
        kinds = set(map(type, value))
        if kinds == {int}:
            forms = frozenset([_form(max(value), pads)])
        else:
            forms = frozenset(kinds if kinds <= _SIMPLE else (_form(each, pads) for each in value))
        # Lists of numbers become an array only if they are equally long.
        return list, forms, None if pads or kinds <= _NEVER_STACKED else len(value)
    if hasattr(kind, "dtype") or (parts := tree.branches(value)) is None:
        shape = tuple(getattr(value, "shape", ()))
        size = getattr(value, "size", None) if hasattr(kind, "getbands") else None  # From Pillow.
        return kind, getattr(value, "dtype", None), len(shape) if pads else (shape, size)
    return kind, tuple((key, _form(part, pads)) for key, part in parts.items())


def protected(guard: Guard, box: list[Any], argument: Any = None) -> Any:
    """The result in the box, with copies of the parts that its maker can still change."""
    if is_numbers(box[0]) and not snapshots.is_borrowed(box):
        return box[0]
    box[0] = guard.after_call(box, argument)
    guard.settle(box, "copy")
    return box[0]


def own_rows(column: Any) -> list[Any]:
    """The rows with memory of their own. A view would carry the whole batch into a pickle."""
    if is_numbers(column):
        return list(column) if column.ndim == 1 else [row.copy() for row in column]
    if is_tensor(column):
        return [row.clone() for row in column.detach()]
    return [row if type(row) in _IMMUTABLE else _detached(row) for row in column]


def is_numbers(value: Any) -> bool:
    return type(value) is np.ndarray and value.ndim > 0 and value.dtype.kind in "biufc"


def _detached(row: Any) -> Any:
    if type(row) is list and _IMMUTABLE.issuperset(map(type, row)):
        return row
    views = filter(_is_view, snapshots.parts_of(row))
    copies = {id(view): view.detach().clone() if is_tensor(view) else view.copy() for view in views}
    return snapshots.with_copies(row, copies) if copies else row


def _is_view(leaf: Any) -> bool:
    if is_tensor(leaf):
        # The graph behind a tensor holds the whole batch too.
        return bool(
            leaf.is_sparse or leaf.requires_grad or leaf.untyped_storage().nbytes() > leaf.nbytes
        )
    return hasattr(type(leaf), "strides") and getattr(leaf, "base", None) is not None
