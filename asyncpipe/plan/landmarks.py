"""Notices on resuming that a list or an array is in another order, as after `os.listdir`.

A checkpoint holds the hashes of a few evenly spaced elements. One that has merely changed proves
nothing, since a function may edit its argument in place. One that is found elsewhere does.
"""

import zlib
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle, islice
from pathlib import PurePath
from typing import Any

import numpy as np

from asyncpipe.core.errors import StateError
from asyncpipe.core.node import Node

_COUNT = 8
_MOST_SOURCES = 16
_MOST_SEARCHED = 1 << 20
_FIELDS, _DEPTH, _BYTES = 4, 3, 256  # How much of an element is looked at.

Landmarks = list[tuple[int, str]]  # For each source, its length and its hashes in hexadecimal.


def of(node: Node) -> Landmarks:
    return [
        (length, "".join(_hash(element_at(place), by_name) for place, by_name in _places(length)))
        for length, element_at in _sources(node)
    ]


def check(node: Node, saved: Sequence[Sequence[Any]]) -> None:
    for (length, element_at), (saved_length, hashes) in zip(_sources(node), saved, strict=False):
        if length == saved_length and _is_reordered(length, element_at, hashes):
            raise StateError(
                f"cannot resume: a source of {length:,} elements is in another order than when the "
                "state was saved, so some would be repeated and others lost. os.listdir, glob.glob "
                "and sets need sorted(), and a shuffle or a random split needs a seed. Restore the "
                "order, or start the epoch again with iterate(epoch=state['epoch'])"
            )


def _sources(node: Node) -> Iterator[tuple[int, Callable[[int], Any]]]:
    return islice(filter(None, (each.in_memory() for each in node.walk())), _MOST_SOURCES)


def _places(length: int) -> list[tuple[int, bool]]:
    """Every other one goes by file names alone, since a job may have its own copy of a folder."""
    places = range(0, length, -(-length // _COUNT) or 1)
    return list(zip(places, cycle([False, True])))


def _is_reordered(length: int, element_at: Callable[[int], Any], hashes: str) -> bool:
    saved = {place: hashes[8 * n : 8 * n + 8] for n, place in enumerate(_places(length))}
    missing = {
        (hashed, by_name)
        for (place, by_name), hashed in saved.items()
        if _hash(element_at(place), by_name) != hashed
    }
    views = {by_name for _, by_name in missing}
    if length > _MOST_SEARCHED:
        return len(missing) > _COUNT // 2
    return any(
        (_hash(element, by_name), by_name) in missing
        for element in (map(element_at, range(length)) if missing else ())
        for by_name in views
    )


def _hash(element: Any, by_name: bool) -> str:
    return f"{zlib.crc32(repr(_outline(element, by_name, _DEPTH)).encode()):08x}"


def _outline(value: Any, by_name: bool, depth: int) -> Any:
    """The start of the value, in terms that are the same in every process."""
    if isinstance(value, str | PurePath):
        text = str(value).rpartition("/")[2] if by_name else str(value)
        return text[:_BYTES], text[-_BYTES:]
    if isinstance(value, bytes):
        return len(value), value[:_BYTES], value[-_BYTES:]
    if type(value) in (int, float, bool):
        return hash(value) if value == value else None
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return value.shape, value.flat[:: value.size // _BYTES + 1].tobytes()
    if not isinstance(value, dict | list | tuple):
        value = _attributes(value)
    fields = value.values() if isinstance(value, dict) else value
    return [
        _outline(field, by_name, depth - 1) for field in islice(fields, _FIELDS if depth else 0)
    ]


def _attributes(value: Any) -> Any:
    try:  # Not getattr, which would set off a lazy object.
        return dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        return ()
