"""A batch back into its elements."""

from collections.abc import Mapping
from itertools import repeat
from typing import Any

from asyncpipe.core.errors import ElementError
from asyncpipe.core.tree import branches, leaves, rebuild, table_problem


def split(batch: Any) -> list[Any]:
    """The elements of a batch."""
    if type(batch) is list:
        return batch
    sizes = {path: _size(leaf, path) for path, leaf in leaves(batch) if leaf is not None}
    if len(set(sizes.values())) != 1:
        listed = ", ".join(f"{path} has {size}" for path, size in sizes.items())
        raise ElementError(
            f"cannot unbatch: the parts need one length, but {listed or 'none has any'}"
        )
    return _rows(batch, sizes.popitem()[1])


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


def _rows(batch: Any, size: int) -> list[Any]:
    parts = branches(batch)
    if parts is None:
        return [None] * size if batch is None else list(batch)
    rows = (
        zip(*[_rows(part, size) for part in parts.values()], strict=True) if parts else [()] * size
    )
    if type(batch) is tuple:
        return list(rows)
    if isinstance(batch, Mapping):
        return list(map(dict, map(zip, repeat(tuple(parts)), rows)))
    return [rebuild(batch, row) for row in rows]
