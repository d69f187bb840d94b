"""Nested elements: mappings, tuples, named tuples and dataclasses. Anything else is a leaf."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any


class WindowList(list[Any]):
    """A list that `window` made. Any other list of records, such as a chat, stays a list."""

    __slots__ = ()

    def __getitem__(self, index: Any) -> Any:
        part = super().__getitem__(index)
        return WindowList(part) if type(index) is slice else part


def branches(value: Any) -> Mapping[Any, Any] | None:
    """The parts of a container by key, index or field name; None for a leaf."""
    if isinstance(value, dict):
        return value
    if isinstance(value, tuple):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if isinstance(value, Mapping):
        return value
    if hasattr(type(value), "__dataclass_fields__"):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def table_problem(value: Any) -> str:
    """Why a data frame or an Arrow table cannot be read as a sequence; empty for anything else."""
    kind = type(value)
    if not (hasattr(kind, "columns") and hasattr(kind, "shape")):
        return ""
    return (
        f"iterating a {kind.__name__} gives its columns. For its rows, use to_dict('records') or "
        "from_arrays(frame) with pandas, to_pylist() with pyarrow, or to_dicts() with Polars"
    )


def rebuild(template: Any, values: Iterable[Any]) -> Any:
    """A container like `template` with other parts, in the order of `branches`.

    Any mapping becomes a dict, since there is no common way to construct one.
    """
    if isinstance(template, tuple):
        return type(template)(*values) if hasattr(template, "_fields") else tuple(values)
    if isinstance(template, Mapping):
        return dict(zip(template, values, strict=True))
    # Not through __init__: a __post_init__ written for one sample would reject a batch.
    clone = copy.copy(template)
    for field, value in zip(dataclasses.fields(template), values, strict=True):
        object.__setattr__(clone, field.name, value)
    return clone


def map_leaves(fn: Callable[[Any], Any], value: Any) -> Any:
    if type(value) is WindowList:
        return WindowList([map_leaves(fn, element) for element in value])
    parts = branches(value)
    if parts is None:
        return fn(value)
    return rebuild(value, [map_leaves(fn, part) for part in parts.values()])


def combine_leaves(make: Callable[[Any], Callable[[Any], Any]], value: Any) -> Callable[[Any], Any]:
    """`lambda x: map_leaves(lambda leaf: make(leaf)(x), value)`, with the walk done only once."""
    parts = branches(value)
    if parts is None:
        return make(value)
    functions = [combine_leaves(make, part) for part in parts.values()]
    build: Any = tuple if type(value) is tuple else partial(rebuild, value)
    return partial(_combined, build, functions)


def _combined(build: Callable[[Any], Any], functions: list[Any], argument: Any) -> Any:
    return build([function(argument) for function in functions])


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf with its path, such as `['image'][0]`."""
    parts = branches(value)
    if parts is None:
        yield path, value
    else:
        for key, part in parts.items():
            yield from leaves(part, f"{path}[{key!r}]")
