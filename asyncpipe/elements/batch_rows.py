"""Some of the rows of a batch that has been collated already."""

import sys
from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import add
from typing import Any

import numpy as np

from asyncpipe.core import tree
from asyncpipe.core.errors import ElementError


def take_rows(batch: Any, size: int, rows: int | slice | Sequence[int]) -> Any:
    """One row, or a batch of several. What has no rows belongs to the whole batch, and stays."""
    return tree.map_leaves(partial(_take, size, rows), batch)


def has_rows(column: Any) -> bool:
    return isinstance(column, list) or bool(getattr(column, "shape", ()))


def _take(size: int, rows: int | slice | Sequence[int], column: Any) -> Any:
    if not has_rows(column):
        return column
    if len(column) != size:
        raise ElementError(
            f"cannot skip an image's row: there are {size} images, but a column has {len(column)}"
        )
    if isinstance(column, list) and not isinstance(rows, int | slice):
        return [column[index] for index in rows]
    return column[rows]


def join_rows(allocate: Callable[..., Any], batches: list[Any]) -> Any:
    """One batch with the rows of all."""
    first = batches[0]
    if len(batches) == 1:
        return first
    if (parts := tree.branches(first)) is not None:
        every = [tree.branches(batch) or {} for batch in batches]
        if any(each.keys() != parts.keys() for each in every):
            raise _unlike("their columns differ")
        columns = [join_rows(allocate, [each[key] for each in every]) for key in parts]
        return tree.rebuild(first, columns)
    if not has_rows(first):
        if any(has_rows(other) or other != first for other in batches):
            raise _unlike(f"each has a value of its own for all its rows, such as {first!r}")
        return first
    if len(shapes := {tuple(getattr(column, "shape", ())[1:]) for column in batches}) > 1:
        raise _unlike(f"the rows of a column have the shapes {sorted(shapes)}")
    if type(first) is np.ndarray and first.dtype.kind in "biuf":
        shape = (sum(map(len, batches)), *first.shape[1:])
        return np.concatenate(batches, out=allocate(shape, np.result_type(*batches)))
    if isinstance(first, getattr(sys.modules.get("torch"), "Tensor", ())):
        return sys.modules["torch"].cat(batches)
    if isinstance(first, np.ma.MaskedArray):
        return np.ma.concatenate(batches)  # type: ignore[no-untyped-call]
    if isinstance(first, list) or not hasattr(first, "__array__"):
        return reduce(add, batches)  # Lists, and images that are yet to be drawn on a GPU.
    return np.concatenate(batches)


def _unlike(how: str) -> ElementError:
    return ElementError(
        f"cannot fill a batch that lost a row with rows of the next, since {how}. Make that "
        "column after decode_images, or batch with drop_remainder=False"
    )
