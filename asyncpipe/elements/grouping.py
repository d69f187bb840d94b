"""The rules by which elements form batches. They know nothing of waiting or collating."""

import dataclasses
import math
from bisect import bisect_right
from collections import OrderedDict, deque
from functools import partial
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from asyncpipe.core import blocks
from asyncpipe.core.blocks import Block
from asyncpipe.core.chunk import NO_STATE, After, Chunk, State, spaced
from asyncpipe.core.errors import ElementError
from asyncpipe.core.history import without_note
from asyncpipe.core.replay import Bookmark, bookmark
from asyncpipe.core.spans import Mark, Span
from asyncpipe.core.tree import leaves
from asyncpipe.elements.padding import round_up

MOST_KEYS = 100_000  # Each holds elements, so a key that never repeats would fill the memory.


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
    """A batch costs the sum of its elements or, if it is `padded`, each as much as the largest."""

    keyed = True

    def __init__(self, budget: float, padded: bool, multiple: int) -> None:
        super().__init__()
        self._budget, self._is_padded, self._multiple = budget, padded, multiple
        self._spent = self._largest = 0.0
        self._pairs: list[Any] = []

    def add(self, span: Span) -> None:
        budget, is_padded = self._budget, self._is_padded
        for position, pair in enumerate(span.items, span.start):
            self.position, cost = position, pair[0]
            if type(cost) is not int or not 0 <= cost <= budget or self._multiple > 1:
                cost = self._checked(cost)
            largest = cost if cost > self._largest else self._largest
            if (largest * (self._count + 1) if is_padded else self._spent + cost) > budget:
                self.full.append(self.flush())
                largest = cost
            self._largest = largest
            self._pairs.append(pair)
            self._count += 1
            if span.tickets:
                self._tickets.append(span.tickets[position - span.start])
            self._spent += cost
            self._end = span.at, position + 1
        self.position = span.stop

    def _checked(self, given: Any) -> float:
        _check_number("cost", given)
        # Only an integer can be a length. A small NumPy integer would overflow in a product.
        cost = round_up(int(given), self._multiple) if isinstance(given, Integral) else float(given)
        if cost > self._budget:
            raise ElementError(
                f"one element costs {cost}{' once it is padded' * int(cost != given)}, more than "
                f"the whole budget of {self._budget:g}: filter or truncate it, or raise the budget"
            )
        return cost

    def _group(self) -> Block:
        pairs, self._pairs, self._spent, self._largest = self._pairs, [], 0.0, 0.0
        return pairs


class BucketsState(NamedTuple):
    bookmark: State = None  # From the oldest element held.
    firsts: Any = ()  # The position of each bucket's first element, or None.


@dataclasses.dataclass(slots=True)
class _Stay:
    """From when until when a bucket was held. States are worked out from these, later."""

    first: Mark
    place: int | None  # In the state's `firsts`, if the buckets are known beforehand.
    left: float = math.inf  # How many groups had been given before it.


class _Bucket(NamedTuple):
    pairs: list[Any]
    tickets: list[Any]
    size: int
    stay: _Stay


class _InBuckets(Rule):
    """A state names no keys, only where each bucket began: a replay meets the keys again."""

    keyed = True
    _places: int | None = None  # How many buckets there are, if that is known beforehand.

    def __init__(self, state: State) -> None:
        super().__init__()
        self._buckets: OrderedDict[Any, _Bucket] = OrderedDict()
        self._stays: list[_Stay] = []
        self._given = 0
        saved = BucketsState(*state or ())
        self.replayed_until = Bookmark(*without_note(saved.bookmark)[0] or ()).newest
        self._saved_firsts = set(saved.firsts)

    def _bucket_key(self, value: Any) -> Any:
        """The bucket of an element for which the user's function gave `value`."""
        raise NotImplementedError

    def _open(self, key: Any, first: Mark) -> _Bucket:
        raise NotImplementedError

    @property
    def oldest(self) -> int | None:
        return next(iter(self._buckets.values())).stay.first.position if self._buckets else None

    def add(self, span: Span) -> None:
        self._at, buckets = span.at, self._buckets
        for position, pair in enumerate(span.items, span.start):
            self.position = position
            key = self._bucket_key(pair[0])
            if (bucket := buckets.get(key)) is None:
                if position < self.replayed_until and position not in self._saved_firsts:
                    continue  # The saved run has delivered it.
                bucket = buckets[key] = self._open(key, Mark(position, span.at))
                self._stays.append(bucket.stay)
            bucket.pairs.append(pair)
            if span.tickets:
                bucket.tickets.append(span.tickets[position - span.start])
            if len(bucket.pairs) == bucket.size:
                self.full.append(self._give(buckets.pop(key), position + 1))
        self.position = span.stop

    def flush(self) -> Chunk:
        return self._give(self._buckets.popitem(last=False)[1], self.position)

    def _give(self, bucket: _Bucket, read: int) -> Chunk:
        bucket.stay.left = self._given
        if len(self._stays) > 2 * len(self._buckets):
            # A new list, because the groups that have been given still use the old one.
            self._stays = [each.stay for each in self._buckets.values()]
        after = partial(_bucketed, self._stays, self._places, self._given, Mark(read, self._at))
        self._given += 1
        return _one(bucket.pairs, bucket.tickets, after)


class ByKey(_InBuckets):
    def __init__(self, size: int, state: State = None) -> None:
        super().__init__(state)
        self._size, self.appetite = size, max(size, self.appetite)

    def _bucket_key(self, value: Any) -> Any:
        try:
            hash(value)
        except TypeError:
            raise _unfit_key(value) from None
        return value

    def _open(self, key: Any, first: Mark) -> _Bucket:
        for _, part in leaves(key):
            # A tensor hashes by its identity and NaN equals nothing, so each would be alone.
            if (hasattr(part, "ndim") and not isinstance(part, np.generic)) or part != part:
                raise _unfit_key(part)
        if len(self._buckets) >= MOST_KEYS:
            raise ElementError(
                f"{MOST_KEYS:,} different keys are waiting for their batches to fill. "
                "Use a key that has fewer values, or give a timeout"
            )
        return _Bucket([], [], self._size, _Stay(first, None))


class ByLength(_InBuckets):
    def __init__(self, boundaries: list[float], sizes: list[int], state: State = None) -> None:
        super().__init__(state)
        self._boundaries, self._sizes, self._places = boundaries, sizes, len(sizes)

    def _bucket_key(self, value: Any) -> int:
        if type(value) is not int:
            _check_number("length", value)
        return bisect_right(self._boundaries, value)

    def _open(self, key: int, first: Mark) -> _Bucket:
        return _Bucket([], [], self._sizes[key], _Stay(first, key))

    def flush_at_end(self) -> Chunk:
        """In the buckets' own order, as in tf.data."""
        return self._give(self._buckets.pop(min(self._buckets)), self.position)


def _one(items: Block, tickets: list[Any], after: After) -> Chunk:
    return Chunk([items], after, [tickets] if tickets else None)


def _bucketed(
    stays: list[_Stay], places: int | None, given: int, newest: Mark, index: int
) -> State:
    held = [stay for stay in stays if stay.left > given and stay.first.position < newest.position]
    firsts: list[int | None] = [stay.first.position for stay in held]
    if places is not None:
        by_place = {stay.place: stay.first.position for stay in held}
        firsts = [by_place.get(place) for place in range(places)]
    return BucketsState(bookmark(held[0].first if held else newest, newest), firsts)


def _unfit_key(value: Any) -> ElementError:
    what = "NaN" if isinstance(value, float | np.floating) else f"a {type(value).__name__}"
    return ElementError(
        f"{what} cannot be the key of a batch. Return a number, a string or a tuple of them, "
        "such as x.shape, int(x) or tuple(x)"
    )


def _check_number(what: str, value: Any) -> None:
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise ElementError(f"the {what} of an element must be a number from 0 up, not {value!r}")
