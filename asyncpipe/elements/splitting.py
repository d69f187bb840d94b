"""A batch back into its elements."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from asyncpipe.core import blocks
from asyncpipe.core.blocks import Block
from asyncpipe.core.errors import ElementError
from asyncpipe.core.tree import branches, leaves, rebuild, table_problem
from asyncpipe.elements.columnar import LARGE_ROW, Slices
from asyncpipe.elements.fields import Fields


def split(batch: Any) -> list[Any]:
    """The elements of a batch."""
    return blocks.rows(as_block(batch))


def as_block(batch: Any) -> Block:
    """The elements of a batch, as columns unless they are too large to be worth copying."""
    if type(batch) is list:
        return batch
    sizes = {path: _size(leaf, path) for path, leaf in leaves(batch) if leaf is not None}
    if len(set(sizes.values())) != 1:
        listed = ", ".join(f"{path} has {size}" for path, size in sizes.items())
        raise ElementError(
            f"cannot unbatch: the parts need one length, but {listed or 'none has any'}"
        )
    block = _block(batch, size := sizes.popitem()[1])
    is_small = isinstance(block, list) or block.nbytes < size * LARGE_ROW
    return block if is_small else block.rows()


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


def _block(batch: Any, size: int) -> Block:
    parts = branches(batch)
    if type(batch) is np.ndarray:
        return Slices(batch)
    if parts is None:
        return [None] * size if batch is None else list(batch)
    if not parts:
        return [rebuild(batch, ()) for _ in range(size)]
    block = Fields.like(batch, [_block(part, size) for part in parts.values()])
    # A dataclass may have attributes beside its fields, which differ from batch to batch.
    return block if isinstance(batch, tuple | Mapping) else block.rows()
