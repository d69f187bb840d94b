"""Lanes that are wholly in memory. They are merged many at a time, with no object for each."""

from __future__ import annotations

import heapq
from functools import partial
from itertools import takewhile
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from asyncpipe.core import blocks
from asyncpipe.core.blocks import Block
from asyncpipe.core.chunk import After, Chunk, State, counted
from asyncpipe.core.context import Context
from asyncpipe.core.history import NO_HISTORY, Finished, History
from asyncpipe.core.memory import weigh_all
from asyncpipe.core.spans import Mark
from asyncpipe.lanes.opening import Whole, is_in_memory, read_if_small

_COUNT = partial(counted, 0)
_LONGEST_LIST = 128
_BYTES_IN_ONE_GO = 2 << 20
_WEIGH_EVERY = 8
_SECONDS_IN_ONE_GO = 0.02


class ShortLanes:
    """Those of consecutive inputs from `first` on, of which `admitted` are no longer waiting.

    `afters` and `endings` are None for lists, whose state is a count that leaves no history.
    """

    def __init__(
        self,
        first: Mark,
        items: list[Block],
        afters: list[After] | None = None,
        endings: list[History] | None = None,
    ) -> None:
        self.first, self.items, self.afters, self.endings = first, items, afters, endings
        self.admitted = 0

    def __len__(self) -> int:
        return len(self.items) - self.admitted

    def lane(self, number: int) -> tuple[Mark, Chunk]:
        return _mark(self.first, number), Chunk(self.items[number], _after(self.afters, number))


def short_lists(first: Mark, results: list[Any]) -> ShortLanes:
    """Of the results up to the first that is no short list, tuple, range or array."""
    if set(map(type, results)) == {list} and max(map(len, results)) <= _LONGEST_LIST:
        return ShortLanes(first, results)
    short = takewhile(lambda result: is_in_memory(result) and len(result) <= _LONGEST_LIST, results)
    return ShortLanes(first, list(map(list, short)))


def small_files(first: Mark, results: list[Any], context: Context) -> ShortLanes:
    """On a thread: of the results up to the first that cannot be read whole, or of fewer."""
    room = min(_BYTES_IN_ONE_GO, context.shared.budget.limit // 16)
    deadline = perf_counter() + _SECONDS_IN_ONE_GO
    items: list[Block] = []
    afters = []
    for result in results:
        if type(whole := read_if_small(result, context)) is not Whole:
            break
        chunk = whole.opened(context)
        items.append(chunk.items)
        afters.append(chunk.after)
        if len(items) % _WEIGH_EVERY == 1:
            room -= _WEIGH_EVERY * weigh_all(chunk.items)
        if room < 0 or perf_counter() > deadline:
            break
    if not context.lineage.replayed:
        return ShortLanes(first, items, afters)
    pairs = zip(afters, items, strict=True)
    endings = [Finished().including(after, len(block) - 1).history for after, block in pairs]
    return ShortLanes(first, items, afters, endings)


def _mark(first: Mark, number: int) -> Mark:
    return Mark(first.position + number, first.at)


def _after(afters: list[After] | None, number: int) -> After:
    return _COUNT if afters is None else afters[number]


class Begun(NamedTuple):
    """A lane that is open already. `at(offset)` is its state."""

    mark: Mark
    at: After
    offset: int
    length: int  # Of its rest.
    ending: History


class Timetable:
    """When each lane has its turns, worked out from the lengths alone. It holds no elements.

    Turn t belongs to slot `t % len(begun)`, counted from the current one, which has given `used`
    of its block. A lane is closed in the first turn that it cannot fill, and the slot's next turn
    opens another. The table ends at `horizon`, the first turn that needs a lane beyond `waiting`.
    """

    def __init__(
        self, begun: list[Begun | None], waiting: ShortLanes, block: int, used: int
    ) -> None:
        cycle, skip = len(begun), waiting.admitted
        self._cycle, self._block, self._used = cycle, block, used
        self._begun = [lane for lane in begun if lane]
        self._first = _mark(waiting.first, skip)
        self._afters = waiting.afters and waiting.afters[skip:]
        starts = [turn for turn, lane in enumerate(begun) if lane]
        lengths = [lane.length for lane in self._begun]
        free = [
            turn + cycle * ((lane.length + (0 if turn else used)) // block + 1) if lane else turn
            for turn, lane in enumerate(begun)
        ]
        heapq.heapify(free)
        lengths += map(len, waiting.items[skip:])
        starts += [
            heapq.heapreplace(free, free[0] + cycle * (length // block + 1))
            for length in lengths[len(self._begun) :]
        ]
        self.horizon = free[0]
        self._starts, self._lengths = np.array(starts), np.array(lengths)
        self._given = np.where(self._starts == 0, used, 0)  # In its first turn, before the table.
        self._ends = self._starts + cycle * ((self._lengths + self._given) // block)
        self._endings = None
        if waiting.endings or any(lane.ending != NO_HISTORY for lane in self._begun):
            later = waiting.endings[skip:] if waiting.endings else [NO_HISTORY] * len(waiting)
            self._endings = np.array([lane.ending for lane in self._begun] + later)
        self._times = np.empty(0, np.int64)

    def merge(self, parts: list[Block]) -> Block:
        """The elements before the horizon, from the rests of the begun lanes and all the others."""
        lengths, block = self._lengths, self._block
        before = lengths.cumsum() - lengths - self._given
        rounds, within = np.divmod(np.arange(lengths.sum()) - before.repeat(lengths), block)
        times = (self._starts.repeat(lengths) + self._cycle * rounds) * block + within
        joined = blocks.concat([part for part in parts if len(part)] or [[]])
        if self._cycle == 1:
            self._times = times
            return joined
        order = np.argsort(times)[: np.count_nonzero(times < self.horizon * block)]
        self._times = times[order]
        return blocks.take(joined, order)

    def time_of(self, index: int) -> tuple[int, int]:
        """The turn of an element that `merge` gave, and how many that turn has given with it."""
        turn, within = divmod(int(self._times[index]), self._block)
        return turn, within + 1

    def open_at(self, turn: int, used: int) -> list[tuple[int, int, int]]:
        """For each lane that is open then: its number, its slot, and how many it has given."""
        is_open = self._ends >= turn
        is_open[len(self._begun) :] &= self._starts[len(self._begun) :] <= turn
        found = []
        for lane in np.flatnonzero(is_open).tolist():
            start = int(self._starts[lane])
            rounds, since = divmod(turn - start, self._cycle)
            given = rounds * self._block + (self._block if since else used) - self._given[lane]
            found.append((lane, start % self._cycle, int(min(given, self._lengths[lane]))))
        return found

    def place(self, lane: int, given: int) -> tuple[Mark, State]:
        if lane < len(self._begun):
            mark, at, offset, _, _ = self._begun[lane]
            return mark, at(offset + given)
        number = lane - len(self._begun)
        return _mark(self._first, number), _after(self._afters, number)(given - 1)

    def newest(self, turn: int) -> Mark | None:
        """Just past the last of the waiting lanes that has been opened by then, if any has."""
        opened = int(np.count_nonzero(self._starts[len(self._begun) :] <= turn))
        return _mark(self._first, opened) if opened else None

    def ended_before(self, turn: int) -> Any:
        """The sums of the endings of the lanes that have been closed."""
        if self._endings is None:
            return NO_HISTORY
        return self._endings[self._ends < turn].sum(axis=0).tolist()
