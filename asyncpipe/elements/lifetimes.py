"""Elements that last only until their iterator's next step, and for which no copy can stand in."""

import gc
import itertools
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from asyncpipe.elements import snapshots
from asyncpipe.elements.snapshots import Copies

_GROUP = type(next(itertools.groupby([0]))[1])
_MOST_REFERENTS = 16


class Lifetimes:
    """Where no stage holds elements, the first are taken singly, and may show that all must be."""

    def __init__(self, *, held: bool) -> None:
        self._is_open = not held
        self._singly = False
        self._objects: dict[int, Any] = {}  # In the last element.
        self._lists: list[tuple[list[Any], list[Any]]] = []  # And what they held.

    def allow(self, size: int) -> int:
        """How many of `size` elements may be taken in the next step."""
        if self._is_open:
            # The consumer steers the iterator, as it does by pruning the folders of os.walk.
            self._singly |= any(not snapshots.is_unchanged(*pair, 1) for pair in self._lists)
            self._lists = []
            self._is_open = size == 1 and not self._singly
        return 1 if self._singly else size

    def note(self, elements: list[Any]) -> None:
        if not self._is_open or type(elements[-1]) in snapshots.SCALARS:
            return
        with suppress(Exception):
            shared = snapshots.borrowed_parts(elements[-1:], known=1)
            self._lists = [(part, part.copy()) for part in shared if type(part) is list]
            objects = {id(part): part for part in shared if not snapshots.can_copy(part)}
            comes_again = not objects.keys().isdisjoint(self._objects)
            parts = snapshots.parts_of(elements[-1], 2)
            is_lazy = any(isinstance(part, Iterator) or snapshots.is_xml(part) for part in parts)
            self._singly, self._objects = comes_again or is_lazy, objects


def read_groups(value: Any) -> Copies:
    """The groups of `itertools.groupby` in a value, each read to its end before it is lost."""
    groups = [part for part in _iterators(value) if _GROUP in map(type, _beneath(part))]
    return {id(part): iter(list(part)) for part in groups}


def sliced_iterators(value: Any) -> list[Any]:
    """The iterators that a value holds an `islice` of. Successive slices must be read in order."""
    inner = [each for part in _iterators(value) for each in _beneath(part)]
    slices = [each for each in inner if type(each) is itertools.islice]
    return [source for each in slices for source in _beneath(each, 1)[1:]]


def _iterators(value: Any) -> list[Any]:
    return [part for part in snapshots.parts_of(value, 2) if isinstance(part, Iterator)]


def _beneath(iterator: Any, depth: int = 3) -> list[Any]:
    """An iterator, and those that it reads."""
    inner = [each for each in gc.get_referents(iterator) if isinstance(each, Iterator | tuple)]
    found = [_beneath(each, depth - 1) for each in inner[: _MOST_REFERENTS if depth else 0]]
    return [iterator, *itertools.chain.from_iterable(found)]
