"""The blocks that are in memory: read ahead of their first use, and dropped after their last."""

from bisect import insort
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial

import numpy as np

from asyncpipe.core import blocks
from asyncpipe.core.blocks import Block, Columnar
from asyncpipe.core.context import Context
from asyncpipe.core.order import Blocks, Indices, Intervals, grouped
from asyncpipe.core.scope import Signal, is_our_cancel
from asyncpipe.core.taking import Releases, in_places
from asyncpipe.core.threads import off_loop
from asyncpipe.index.layout import Damage, Parts

_GATHERED_ON_LOOP = 4096
_FEWEST_AFTER_DAMAGE = 64


class _Entry:
    def __init__(self, number: int, weight: int) -> None:
        self.number, self.weight = number, weight
        self.uses = 0  # That are expected, and have not been taken.
        self.is_queued = self.is_started = self.is_read = False
        self.is_needed = False  # So it is part of the window, and no longer read-ahead.
        self.items: Block = []
        self.form: object = None
        self.error: BaseException | None = None
        self.damages: list[Damage | None] = []  # None once it is reported.
        # With damage, for each record: its place in `items`, or ~n for damage number n.
        self.slots: Indices | None = None

    def fill(self, parts: Parts) -> None:
        if sound := [part for part in parts if not isinstance(part, Damage) and len(part)]:
            self.items = blocks.concat(sound)
        slots, count = [], 0
        for part in parts if len(sound) < len(parts) else ():
            if isinstance(part, Damage):
                slots.append(np.full(part.records, ~len(self.damages)))
                self.damages.append(part)
            else:
                slots.append(np.arange(count, count := count + len(part)))
        self.form = blocks.form_of(self.items)
        if self.damages:
            self.slots = np.concatenate(slots)


class Window:
    """Implements `Index.take` and `Index.expect` over blocks."""

    def __init__(
        self,
        context: Context,
        layout: Blocks,
        read: Callable[[int], Awaitable[Parts]],
        report: Callable[[int, Damage], Awaitable[None]],
        reads_at_once: int,
    ) -> None:
        self._context, self._layout, self._read, self._report = context, layout, read, report
        self._block_of = Intervals(layout.edges)
        self._entries: dict[int, _Entry] = {}
        self._queue: deque[_Entry] = deque()  # In the order of their first use.
        self._unstarted: dict[int, list[int]] = {}  # The expected blocks of each unit, in order.
        self._reading, self._most_reading = 0, reads_at_once
        self._ahead = context.hold()
        self._arrived = Signal()
        self._most: int | None = None  # How many to try at once, while damage keeps coming up.
        context.on_stop(self._arrived.wake)
        context.scope.defer(self._entries.clear)

    def _grouped(self, indices: Indices) -> list[tuple[_Entry, Indices]]:
        found = []
        for number, places in grouped(self._block_of(indices)):
            if number not in self._entries:
                self._entries[number] = _Entry(number, int(self._layout.weights[number]))
                insort(self._unstarted.setdefault(self._unit(number), []), number)
            found.append((self._entries[number], places))
        return found

    def _unit(self, number: int) -> int:
        return int(self._layout.units[number])

    async def expect(self, indices: Indices) -> Releases:
        found = self._grouped(indices)
        for entry, places in found:
            entry.uses += len(places)
        return [partial(self._release, [entry for entry, _ in found if not entry.is_queued])]

    def _release(self, entries: list[_Entry]) -> None:
        for entry in entries:
            if not entry.is_queued:
                entry.is_queued = True
                self._queue.append(entry)
        entries.clear()
        self._start_more()

    def _start_more(self) -> None:
        while self._queue and self._reading < self._most_reading:
            entry = self._queue[0]
            if not (entry.is_started or entry.is_needed) and entry.weight > self._ahead.room:
                return
            self._queue.popleft()
            # The earlier blocks of its unit lie on the way, so they are kept as they pass.
            unit = self._unit(entry.number)
            while not entry.is_started:
                self._start(self._entries[self._unstarted[unit].pop(0)])
                if not self._unstarted[unit]:
                    del self._unstarted[unit]

    def _start(self, entry: _Entry) -> None:
        entry.is_started = True
        self._reading += 1
        if not entry.is_needed:
            self._ahead.set(self._ahead.size + entry.weight)
        self._context.spawn(self._fill(entry))

    async def _fill(self, entry: _Entry) -> None:
        try:
            entry.fill(await self._read(entry.number))
        except BaseException as error:
            if is_our_cancel(error):
                raise
            entry.error = error
        entry.is_read = True
        self._reading -= 1
        self._arrived.wake()
        self._start_more()

    async def _wait_for(self, entries: list[_Entry]) -> None:
        for entry in reversed(entries):
            if not entry.is_needed:
                entry.is_needed = True
                if entry.is_started:
                    self._ahead.set(self._ahead.size - entry.weight)
                else:
                    self._queue.appendleft(entry)
        self._start_more()
        for entry in entries:
            while not entry.is_read:
                self._context.stop.check()
                await self._arrived.wait()

    async def take(self, indices: Indices) -> Block:
        indices = indices[: self._most]
        found = self._grouped(indices)
        await self._wait_for([entry for entry, _ in found])
        usable, parts = len(indices), []
        for entry, places in found:
            slots = indices[places] - self._layout.edges[entry.number]
            if entry.error is not None:
                usable = min(usable, int(places[0]))
            elif entry.slots is not None and ((slots := entry.slots[slots]) < 0).any():
                usable = min(usable, int(places[slots < 0][0]))
            parts.append((entry, slots, places))
        if usable < len(indices):
            self._most = 2 * usable + _FEWEST_AFTER_DAMAGE
            cut = [(entry, s[p < usable], p[p < usable]) for entry, s, p in parts if p[0] < usable]
            if not usable:
                await self._skip(parts[0][0], int(parts[0][1][0]))
                return []
            parts = cut
        elif self._most is not None and usable == self._most:
            self._most *= 2
        for entry, slots, _ in parts:
            self._use(entry, len(slots))
        self._context.meter.failures_in_a_row = 0
        if usable > _GATHERED_ON_LOOP and isinstance(parts[0][0].items, Columnar):
            return await off_loop(_gathered, parts)
        return _gathered(parts)

    async def _skip(self, entry: _Entry, slot: int) -> None:
        if entry.error is not None:
            raise entry.error
        if damage := entry.damages[~slot]:
            await self._report(entry.number, damage)
            entry.damages[~slot] = None
        self._use(entry, 1)

    def _use(self, entry: _Entry, count: int) -> None:
        entry.uses -= count
        if entry.uses <= 0:
            del self._entries[entry.number]


def _gathered(parts: list[tuple[_Entry, Indices, Indices]]) -> Block:
    first = parts[0][0]
    if len(parts) == 1 or any(entry.form != first.form for entry, _, _ in parts):
        return in_places([(blocks.take(entry.items, slots), at) for entry, slots, at in parts])
    # Each few elements go straight to their places, while they are still in the processor's cache.
    gathered = blocks.take(first.items, np.zeros(sum(len(at) for _, _, at in parts), np.int64))
    for entry, slots, places in parts:
        blocks.put(gathered, places, blocks.take(entry.items, slots))
    return gathered
