"""The rules by which elements form batches. They know nothing of waiting or collating."""

import math
from bisect import bisect_right
from collections import deque
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

from asyncpipe.core import blocks
from asyncpipe.core.blocks import Block
from asyncpipe.core.chunk import NO_STATE, After, Chunk, State, spaced
from asyncpipe.core.errors import ElementError
from asyncpipe.core.history import without_note
from asyncpipe.core.replay import Bookmark, bookmark
from asyncpipe.core.spans import Mark, Span


class Rule:
    """Complete groups gather in `full`, as chunks of lists of elements and lists of tickets.

    `add` raises ElementError at an element that it rejects.
    """

    appetite = 16  # How many elements to offer at a time, where few should be held.
    keyed = False  # Its elements are (key, element) pairs.
    replayed_until = 0  # The saved run had read this far, so no group may leave sooner.

    def __init__(self) -> None:
        self.full: deque[Chunk] = deque()
        self.position = 0  # Of the next element.

    @property
    def oldest(self) -> int | None:
        """The position of the first element that is in no complete group."""
        raise NotImplementedError

    def add(self, span: Span) -> None:
        raise NotImplementedError

    def flush(self) -> Chunk:
        """The incomplete group that holds `oldest`."""
        raise NotImplementedError

    def flush_at_end(self) -> Chunk:
        return self.flush()


class _Consecutive(Rule):
    """Its state is upstream's at the last element of the batch."""

    def __init__(self) -> None:
        super().__init__()
        self._count = 0
        self._tickets: list[Any] = []
        self._end: tuple[After, int] = (NO_STATE, 0)

    @property
    def oldest(self) -> int | None:
        return self.position - self._count if self._count else None

    def flush(self) -> Chunk:
        group = _one(self._group(), self._tickets, partial(spaced, *self._end, 0))
        self._count, self._tickets = 0, []
        return group

    def _group(self) -> Block:
        """Give up the elements that are held."""
        raise NotImplementedError


class BySize(_Consecutive):
    def __init__(self, size: int) -> None:
        super().__init__()
        self._size = self.appetite = size
        self._parts: list[Block] = []

    def _group(self) -> Block:
        parts, self._parts = self._parts, []
        return blocks.concat(parts)[:]

    def add(self, span: Span) -> None:
        size, at = self._size, span.at
        start, tickets, items = span.start - self._count, self._tickets, span.items
        missing = size - self._count
        self._count += len(items)
        tickets += span.tickets or ()
        if whole := self._count - self._count % size:
            # Only the first group is joined from parts, since joining columns copies them.
            starts, end = range(0, whole, size), missing + whole - size
            groups = [blocks.concat([*self._parts, items[:missing]])]
            groups += [items[first : first + size] for first in range(missing, end, size)]
            members = [tickets[first : first + size] for first in starts] if tickets else None
            self.full.append(Chunk(groups, partial(spaced, at, start + size, size), members))
            self._count -= whole
            self._parts = [items[end:]] if self._count else []
            del tickets[:whole]
        else:
            self._parts.append(items)
        self._end, self.position = (at, span.stop), span.stop


class ByCost(_Consecutive):
    keyed = True

    def __init__(self, budget: float) -> None:
        super().__init__()
        self._budget = budget
        self._spent = 0.0
        self._pairs: list[Any] = []

    def add(self, span: Span) -> None:
        budget = self._budget
        for position, pair in enumerate(span.items, span.start):
            self.position, cost = position, pair[0]
            if type(cost) is not int or not 0 <= cost <= budget:
                _check_number("cost", cost)
                if cost > budget:
                    raise ElementError(
                        f"one element costs {cost}, more than the whole budget of {budget:g}: "
                        "filter or truncate it, or raise the budget"
                    )
            if self._spent + cost > budget:
                self.full.append(self.flush())
            self._pairs.append(pair)
            self._count += 1
            if span.tickets:
                self._tickets.append(span.tickets[position - span.start])
            self._spent += cost
            self._end = span.at, position + 1
        self.position = span.stop

    def _group(self) -> Block:
        pairs, self._pairs, self._spent = self._pairs, [], 0.0
        return pairs


class BucketsState(NamedTuple):
    bookmark: State = None  # From the oldest element held.
    firsts: Any = ()  # The position of each bucket's first element, or None.


class ByLength(Rule):
    keyed = True

    def __init__(self, boundaries: list[int], sizes: list[int], state: State = None) -> None:
        super().__init__()
        self._boundaries, self._sizes = boundaries, sizes
        self._buckets: list[list[Any]] = [[] for _ in sizes]
        self._tickets: list[list[Any]] = [[] for _ in sizes]
        self._firsts: list[Mark | None] = [None] * len(sizes)
        saved = BucketsState(*state or ())
        self.replayed_until = Bookmark(*without_note(saved.bookmark)[0] or ()).newest
        self._held_from: list[int | None] = saved.firsts

    @property
    def oldest(self) -> int | None:
        return min((first.position for first in self._firsts if first), default=None)

    def add(self, span: Span) -> None:
        for position, pair in enumerate(span.items, span.start):
            self.position, self._at = position, span.at
            if type(pair[0]) is not int:
                _check_number("length", pair[0])
            index = bisect_right(self._boundaries, pair[0])
            if position < self.replayed_until:
                first = self._held_from[index]
                if first is None or position < first:
                    continue
            bucket = self._buckets[index]
            if not bucket:
                self._firsts[index] = Mark(position, span.at)
            bucket.append(pair)
            if span.tickets:
                self._tickets[index].append(span.tickets[position - span.start])
            if len(bucket) == self._sizes[index]:
                self.full.append(self._take(index, position + 1))
        self.position = span.stop

    def flush(self) -> Chunk:
        oldest = self.oldest
        index = next(
            i for i, first in enumerate(self._firsts) if first and first.position == oldest
        )
        return self._take(index, self.position)

    def flush_at_end(self) -> Chunk:
        """In the buckets' own order, as in tf.data."""
        return self._take(next(i for i, first in enumerate(self._firsts) if first), self.position)

    def _take(self, index: int, read: int) -> Chunk:
        items, tickets = self._buckets[index], self._tickets[index]
        self._buckets[index], self._tickets[index], self._firsts[index] = [], [], None
        return _one(items, tickets, partial(_bucketed, self._firsts.copy(), Mark(read, self._at)))


def _one(items: Block, tickets: list[Any], after: After) -> Chunk:
    return Chunk([items], after, [tickets] if tickets else None)


def _bucketed(firsts: list[Mark | None], newest: Mark, index: int) -> State:
    oldest = min((first for first in firsts if first), key=lambda m: m.position, default=newest)
    return BucketsState(bookmark(oldest, newest), [first and first.position for first in firsts])


def _check_number(what: str, value: Any) -> None:
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise ElementError(f"the {what} of an element must be a number from 0 up, not {value!r}")
