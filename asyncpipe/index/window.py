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
from asyncpipe.core.taking import Releases
from asyncpipe.core.threads import off_loop_if
from asyncpipe.index.arena import Arena
from asyncpipe.index.layout import Damage, Parts

_GATHERED_ON_LOOP = 4096
_COPIED_ON_LOOP = 1 << 19  # Bytes.
_FEWEST_AFTER_DAMAGE = 64


class _Entry:
    def __init__(self, number: int, weight: int) -> None:
        self.number, self.weight = number, weight
        self.is_queued = self.is_started = self.is_read = False
        self.is_needed = False  # So it is part of the window, and no longer read-ahead.
        self.items: Block = []
        self.form: object = None
        self.room: slice | None = None  # Where `items` lie in the arena, if they do.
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
        # These have a value for each block, so that a shuffle runs no Python for each.
        count = len(layout.weights)
        self._has_entry = np.zeros(count, bool)
        self._uses = np.zeros(count, np.int64)  # That are expected, and have not been taken.
        self._is_at_hand = np.zeros(count, bool)  # It is needed, and lies in the arena.
        self._shifts = np.zeros(count, np.int64)  # From its indices to their places there.
        self._arena: Arena | None = None
        self._is_shuffled = False
        self._queue: deque[_Entry] = deque()  # In the order of their first use.
        self._unstarted: dict[int, list[int]] = {}  # The expected blocks of each unit, in order.
        self._reading, self._most_reading = 0, reads_at_once
        self._ahead = context.hold()
        self._arrived = Signal()
        self._most: int | None = None  # How many to try at once, while damage keeps coming up.
        context.on_stop(self._arrived.wake)
        context.scope.defer(self._close)

    def _close(self) -> None:
        self._entries.clear()
        self._arena = None

    def _grouped(self, numbers: Indices) -> list[tuple[_Entry, Indices]]:
        found = []
        for number, places in grouped(numbers) if len(numbers) else ():
            if number not in self._entries:
                self._has_entry[number] = True
                self._entries[number] = _Entry(number, int(self._layout.weights[number]))
                insort(self._unstarted.setdefault(self._unit(number), []), number)
            found.append((self._entries[number], places))
        return found

    def _unit(self, number: int) -> int:
        return int(self._layout.units[number])

    async def expect(self, indices: Indices) -> Releases:
        numbers = self._block_of(indices)
        np.add.at(self._uses, numbers, 1)
        self._is_shuffled = self._is_shuffled or bool((numbers[1:] < numbers[:-1]).any())
        new = self._grouped(numbers[~self._has_entry.take(numbers)])
        return [partial(self._release, [entry for entry, _ in new])]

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
            parts = await self._read(entry.number)
            if not await self._move_to_arena(entry, parts):
                entry.fill(parts)
        except BaseException as error:
            if is_our_cancel(error):
                raise
            entry.error = error
        entry.is_read = True
        self._reading -= 1
        self._arrived.wake()
        self._start_more()

    async def _move_to_arena(self, entry: _Entry, parts: Parts) -> bool:
        """Unless it has damage or another form than the rest, or finds no room."""
        if not (self._is_shuffled and parts and all(getattr(p, "arrays", None) for p in parts)):
            return False
        if self._arena is None:
            numbers, edges = np.array(list(self._entries)), self._layout.edges
            expected = int((edges[numbers + 1] - edges[numbers]).sum())
            self._arena = Arena(parts[0], expected)  # type: ignore[arg-type]
        arena = self._arena
        is_alike = all(blocks.form_of(part) == arena.form for part in parts)
        if not is_alike or (room := arena.reserve(sum(map(len, parts)))) is None:
            return False
        await off_loop_if(entry.weight > _COPIED_ON_LOOP, arena.write, room, parts)
        entry.items, entry.form, entry.room = arena.items[room], arena.form, room
        return True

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
            if entry.room is not None:
                self._is_at_hand[entry.number] = True
                self._shifts[entry.number] = entry.room.start - self._layout.edges[entry.number]

    async def take(self, indices: Indices) -> Block:
        indices = indices[: self._most]
        numbers = self._block_of(indices)
        missing = self._grouped(numbers[~self._is_at_hand.take(numbers)])
        await self._wait_for([entry for entry, _ in missing])
        if all(entry.room for entry, _ in missing):
            assert self._arena is not None
            gather, places = self._arena.items.take, indices + self._shifts.take(numbers)
            items: Block = await off_loop_if(len(indices) > _GATHERED_ON_LOOP, gather, places)
        else:
            items = await self._take_by_block(indices, numbers)
        if len(items):
            self._context.meter.failures_in_a_row = 0
        if len(items) == self._most:
            self._most *= 2
        self._use(numbers[: len(items) or 1])  # Only now, since their room may be used again.
        return items

    async def _take_by_block(self, indices: Indices, numbers: Indices) -> Block:
        usable, parts = len(indices), []
        for entry, places in self._grouped(numbers):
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
        is_large = usable > _GATHERED_ON_LOOP and isinstance(parts[0][0].items, Columnar)
        return await off_loop_if(is_large, _gathered, parts)

    async def _skip(self, entry: _Entry, slot: int) -> None:
        if entry.error is not None:
            raise entry.error
        if damage := entry.damages[~slot]:
            await self._report(entry.number, damage)
            entry.damages[~slot] = None

    def _use(self, numbers: Indices) -> None:
        np.subtract.at(self._uses, numbers, 1)
        for number in np.unique(numbers[self._uses.take(numbers) <= 0]).tolist():
            entry = self._entries.pop(number)
            self._uses[number] = self._has_entry[number] = self._is_at_hand[number] = 0
            if entry.room is not None and self._arena is not None:
                entry.items = []
                self._arena.release(entry.room)
                if self._arena.is_empty:
                    self._arena = None


def _gathered(parts: list[tuple[_Entry, Indices, Indices]]) -> Block:
    first = parts[0][0]
    if len(parts) == 1 or any(entry.form != first.form for entry, _, _ in parts):
        return blocks.in_places(
            [(blocks.take(entry.items, slots), at) for entry, slots, at in parts]
        )
    # Each few elements go straight to their places, while they are still in the processor's cache.
    gathered = blocks.take(first.items, np.zeros(sum(len(at) for _, _, at in parts), np.int64))
    for entry, slots, places in parts:
        blocks.put(gathered, places, blocks.take(entry.items, slots))
    return gathered
