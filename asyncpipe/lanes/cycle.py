"""Lanes merged in tf.data's order, which timing does not change."""

from collections import deque
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from asyncpipe.core import blocks
from asyncpipe.core.blocks import Block
from asyncpipe.core.chunk import After, Chunk, State, Stream, join, stays_apart
from asyncpipe.core.context import Context, Input
from asyncpipe.core.history import Finished, without_note
from asyncpipe.core.node import Node
from asyncpipe.core.replay import Replay, bookmark
from asyncpipe.core.spans import Mark
from asyncpipe.lanes.pool import Interleaving, LaneFailed, LanePool, OpenLane
from asyncpipe.lanes.short import ShortLanes, Timetable

_ENOUGH_FOR_A_CHUNK = 4096
_WHOLE = 1 << 62


class _State(NamedTuple):
    bookmark: State  # From the oldest open lane.
    slots: list[Any]  # For each, None or its lane's position in the input and its state.
    slot: int = 0  # The one that gave the last element.
    used: int = 0  # How much of its block that has given.


async def interleave(
    context: Context,
    node: Node,
    source: Input,
    state: State,
    how: Interleaving,
    inputs: deque[Any] | None = None,
) -> Stream:
    """`source` gives what the lanes are opened from. `inputs` gets what it made each of."""
    state, history = without_note(state)
    saved = _State(*state) if state else _State(None, [None] * how.cycle_length)
    replay = Replay(context, source, saved.bookmark, ahead=True)
    lanes = LanePool(context, node, how, replay, saved.slots, Finished(history), inputs)
    cycle = _Cycle(lanes, await lanes.restored(), saved.slot, saved.used, how.block_length)
    step = cycle.step if how.ordered else cycle.step_any
    while True:
        chunks: list[Chunk] = []
        count, error = 0, None
        try:
            while count < _ENOUGH_FOR_A_CHUNK and (chunk := step()) is not None:
                chunks.append(chunk)
                count += len(chunk.items)
                if stays_apart(chunk.items):
                    break
        except BaseException as caught:
            error = caught
        if chunks:
            lanes.faults.in_a_row = 0
            yield join(chunks)
            del chunks, chunk
        if isinstance(error, LaneFailed):
            await lanes.skip_rest(error)
        elif error is not None:
            raise error
        elif not count:
            if cycle.finished:
                return
            await lanes.wait()


class _Cycle:
    """Takes from the slots in turn, as tf.data does, but as many rounds at once as are ready."""

    def __init__(
        self, lanes: LanePool, slots: list[OpenLane | None], slot: int, used: int, block: int
    ) -> None:
        self._lanes, self._slots, self._block = lanes, slots, block
        self._slot, self._used = slot, used

    @property
    def finished(self) -> bool:
        return self._lanes.drained and not any(self._slots)

    def step(self) -> Chunk | None:
        """The next elements, or None if that takes waiting or there are none."""
        slots, lanes = self._slots, self._lanes
        while True:
            if self._used < self._block and (waiting := lanes.short_ones(slots)):
                if (chunk := self._take_short(waiting)) is not None:
                    return chunk
                continue
            if self._used < self._block:
                lane = slots[self._slot] = slots[self._slot] or lanes.admit()
                if lane is not None:
                    more = bool(lane.available) or lanes.refill(lane)
                    if more and len(slots) == 1:
                        return self._take_all(lane)
                    if more is not False:
                        return self._take_rounds() if more else None
                    slots[self._slot] = None
                elif not lanes.exhausted or not any(slots):
                    return None
            self._slot, self._used = (self._slot + 1) % len(slots), 0

    def step_any(self) -> Chunk | None:
        """All that the next lane with anything ready has."""
        slots, idle, self._used = self._slots, 0, 0
        if (waiting := self._lanes.short_ones(slots)) and (chunk := self._take_short(waiting)):
            return chunk
        while idle < len(slots):
            index = self._slot = (self._slot + 1) % len(slots)
            # The input's error waits until the open lanes are done.
            if slots[index] is None and (self._lanes.upcoming or not any(slots)):
                slots[index] = self._lanes.admit()
            lane = slots[index]
            more = lane and (bool(lane.available) or self._lanes.refill(lane))
            if lane and more:
                after = self._after([index], _WHOLE, 0)
                return Chunk(lane.take(lane.available), after)
            idle += 1
            if more is False:
                slots[index], idle = None, 0
        return None

    def _take_all(self, only: OpenLane) -> Chunk:
        after, count = self._after([0], self._block, self._used), only.available
        self._used = (self._used + count - 1) % self._block + 1
        return Chunk(only.take(count), after)

    def _take_rounds(self) -> Chunk:
        slots, block, used = self._slots, self._block, self._used
        order = [*range(self._slot, len(slots)), *range(self._slot)]
        if self._lanes.drained:  # No lane will come for an empty slot, so it has no turn.
            order = [index for index in order if slots[index] is not None]
        # Counted from the start of the current block, `end` is the first turn that cannot be taken.
        end = _WHOLE
        for rank, index in enumerate(order):
            lane = slots[index]
            rounds, extra = divmod((lane.available if lane else 0) + (0 if rank else used), block)
            end = min(end, (rounds * len(order) + rank) * block + extra)
        after = self._after(order, block, used)
        counts = _shares(end, len(order), block, used)
        parts = [
            lane.take(n) for i, n in zip(order, counts, strict=True) if n and (lane := slots[i])
        ]
        last, self._used = divmod(end - 1, block)
        self._slot, self._used = order[last % len(order)], self._used + 1
        return Chunk(_weave(parts, block, used), after)

    def _take_short(self, waiting: ShortLanes) -> Chunk | None:
        """All the turns up to the one that needs a lane after these."""
        slots, lanes, first = self._slots, self._lanes, self._slot
        in_turn = slots[first:] + slots[:first]
        begun = [lane for lane in in_turn if lane]
        rests = [lane.items[lane.offset :] for lane in begun]
        described = [lanes.as_begun(lane) if lane else None for lane in in_turn]
        table = Timetable(described, waiting, self._block, self._used)
        items = table.merge(rests + waiting.items[waiting.admitted :])
        after = partial(_short_state, table, first, len(slots), lanes.newest, lanes.finished)
        slots[:] = [None] * len(slots)
        for number, slot, given in table.open_at(table.horizon, 0):
            is_new = number >= len(begun)
            lane = lanes.open_short(number - len(begun)) if is_new else begun[number]
            lane.take(given)
            slots[(first + slot) % len(slots)] = lane
        lanes.pass_short(waiting, set(begun).difference(slots), table.ended_before(table.horizon))
        self._slot, self._used = (first + table.horizon) % len(slots), 0
        return Chunk(items, after) if len(items) else None

    def _after(self, order: list[int], block: int, used: int) -> After:
        lanes = [(lane.mark, lane.at, lane.offset) if lane else None for lane in self._slots]
        after = partial(_state, lanes, self._lanes.newest, order, block, used)
        return self._lanes.finished.mark(after)


def _shares(turns: int, lanes: int, block: int, used: int) -> list[int]:
    """How many elements each lane gives in the first `turns`, of which `used` were taken before."""
    rounds, rest = divmod(turns, lanes * block)
    counts = [rounds * block + max(0, min(block, rest - rank * block)) for rank in range(lanes)]
    counts[0] -= used
    return counts


def _weave(parts: list[Block], block: int, used: int) -> Block:
    if len(parts) == 1:
        return parts[0]
    if all(isinstance(part, list) for part in parts):
        return _weave_lists(parts, block, used)
    turns = np.arange(used, used + sum(map(len, parts)))
    return blocks.merge(parts, turns // block % len(parts))


def _weave_lists(parts: list[list[Any]], block: int, used: int) -> list[Any]:
    if block == 1:
        woven = [None] * sum(map(len, parts))
        for rank, part in enumerate(parts):
            woven[rank :: len(parts)] = part
        return woven
    woven = []
    for start in range(0, len(parts[0]) + used, block):
        woven += parts[0][max(0, start - used) : start - used + block]
        for part in parts[1:]:
            woven += part[start : start + block]
    return woven


def _state(
    lanes: list[tuple[Mark, After, int] | None],
    newest: Mark,
    order: list[int],
    block: int,
    used: int,
    index: int,
) -> State:
    given = dict(zip(order, _shares(used + index + 1, len(order), block, used), strict=True))
    slots = [
        lane and [lane[0].position, lane[1](lane[2] + given.get(slot, 0))]
        for slot, lane in enumerate(lanes)
    ]
    oldest = min((lane[0] for lane in lanes if lane), key=lambda mark: mark.position)
    turn, within = divmod(used + index, block)
    return _State(bookmark(oldest, newest), slots, order[turn % len(order)], within + 1)


def _short_state(
    table: Timetable, first: int, cycle: int, newest: Mark, finished: Finished, index: int
) -> State:
    turn, used = table.time_of(index)
    slots: list[Any] = [None] * cycle
    marks = []
    for lane, slot, given in table.open_at(turn, used):
        mark, state = table.place(lane, given)
        slots[(first + slot) % cycle] = [mark.position, state]
        marks.append(mark)
    held = bookmark(min(marks, key=lambda mark: mark.position), table.newest(turn) or newest)
    state = _State(held, slots, (first + turn) % cycle, used)
    return finished.plus(table.ended_before(turn)).noted(state)
