"""Columns to a dict for each row."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from asyncpipe.core.errors import ArgumentError, ArgumentTypeError

_WIDEST_DISPLAY = 64


def column_names(name: str, value: Sequence[str] | None) -> list[str] | None:
    """Checks an argument that lists columns."""
    if value is None:
        return None
    if not isinstance(value, list | tuple) or not all(isinstance(item, str) for item in value):
        raise ArgumentTypeError(f"{name} must be a list of column names, not {value!r}")
    if not value or len(set(value)) < len(value):
        raise ArgumentError(f"{name} must name at least one column, and none twice, not {value!r}")
    return list(value)


def as_rows(names: Sequence[str], columns: Sequence[Iterable[Any]]) -> list[dict[str, Any]]:
    rows = zip(*columns, strict=True)
    if len(names) > _WIDEST_DISPLAY:
        return [dict(zip(names, row)) for row in rows]  # noqa: B905 (a keyword slows the call)
    return _builder(len(names))(rows, *names)


@functools.cache
def _builder(width: int) -> Callable[..., list[dict[str, Any]]]:
    """A dict display is over twice as fast as dict(zip()). Only the width goes into its source."""
    keys = "".join(f"k{i}, " for i in range(width))
    values = "".join(f"v{i}, " for i in range(width))
    pairs = ", ".join(f"k{i}: v{i}" for i in range(width))
    source = f"lambda rows, {keys}: [{{{pairs}}} for {values} in rows]"
    builder: Callable[..., list[dict[str, Any]]] = eval(source)
    return builder
