"""`interleave`: several lanes read at once, and merged in an order that timing does not change.

State: `[bookmark from the oldest open lane, each slot's [position, lane state] or None,
the slot that gave the last element, how much of its block that slot has given]`.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import aclosing
from functools import partial
from time import perf_counter, process_time, thread_time
from typing import Any, Literal

from asyncpipe.calls.options import Calls, Placement
from asyncpipe.core import machine
from asyncpipe.core.buffer import Buffer
from asyncpipe.core.chunk import After, Chunk, State, Stream, join
from asyncpipe.core.context import Context
from asyncpipe.core.cursor import Cursor
from asyncpipe.core.faults import locate
from asyncpipe.core.memory import weigh_all
from asyncpipe.core.node import Node
from asyncpipe.core.pace import MOST_BYTES
from asyncpipe.core.scope import Signal, is_our_cancel
from asyncpipe.core.spans import Mark, Replay, bookmark
from asyncpipe.core.threads import off_loop
from asyncpipe.lanes.opening import (
    Lane,
    Laned,
    Whole,
    is_in_memory,
    may_be_small,
    read_small_lanes,
    rest_of,
)
from asyncpipe.stages.mapping import Map, function_name
from asyncpipe.tuning.controller import Controller, Tuner

_CALLS_AHEAD = 64  # The function may open a file, so it runs only this far ahead.
_MOST_AHEAD = 256
_LONG_LANES_AHEAD = 8
_LONG_LANE_BYTES = 16 << 20
_STARVED = 0.1
_ENOUGH_FOR_A_CHUNK = 4096
_WHOLE = 1 << 62


class _MakeLanes(Map):
    inner = True


class Interleave(Laned):
    kind = "interleave"

    def __init__(
        self,
        source: Node,
        fn: Callable[[Any], Any],
        cycle_length: int,
        block_length: int,
        *,
        concurrency: int | None,
        ordered: bool,
        executor: Literal["process"] | None,
        fn_executor: Placement = None,
    ) -> None:
        name = f"interleave({function_name(fn)})"
        self.content = (fn,)
        self.remote = executor == "process"
        if self.remote:
            from asyncpipe.lanes.remote import RemoteLane

            Calls("process").check_fits(is_async=False, on_device=source.traits.device is not None)
            fn, fn_executor = partial(RemoteLane, fn, owner=self), "loop"
        ahead = 1 if source.traits.live else _CALLS_AHEAD
        lanes = _MakeLanes(source, fn, Calls(fn_executor, buffer_size=ahead))
        lanes.content = ()
        super().__init__(lanes, cycle_length=cycle_length, block_length=block_length)
        self.name = name
        self.cycle_length, self.block_length = cycle_length, block_length
        self.concurrency, self.ordered = concurrency, ordered
        if not ordered:
            self.settings["ordered"] = False
            self.declare(unordered=f"{self.name} has ordered=False")

    async def run(self, context: Context, state: State) -> Stream:
        saved, slots, slot, used = state or (None, [None] * self.cycle_length, 0, 0)
        lanes = _Lanes(self, context, Replay(context, self.source, saved), slots)
        cycle = _Cycle(lanes, await lanes.restored(), slot, used, self.block_length)
        step = cycle.step if self.ordered else cycle.step_any
        while True:
            chunks: list[Chunk] = []
            count, error = 0, None
            try:
                while count < _ENOUGH_FOR_A_CHUNK and (chunk := step()) is not None:
                    chunks.append(chunk)
                    count += len(chunk.items)
            except BaseException as caught:
                error = caught
            if chunks:
                yield join(chunks)
                del chunks, chunk
            if error is not None:
                raise error
            if not count:
                if cycle.finished:
                    return
                await lanes.wait()


class _Open(Cursor):
    def __init__(self, mark: Mark, state: State) -> None:
        super().__init__(state)
        self.mark = mark
        self.opened_at = perf_counter()
        self.given = 0
        self.early_enough = False  # Its buffer filled before its turn, so sooner would not help.
        self.buffer: Buffer | None = None


class _Lanes:
    """Opens lanes in the input's order, some of them before their turn."""

    def __init__(
        self, node: Interleave, context: Context, replay: Replay, slots: list[State]
    ) -> None:
        self._node, self._context, self._replay = node, node.lanes_context(context), replay
        self._saved = {slot[0]: (index, slot[1]) for index, slot in enumerate(slots) if slot}
        self._slots: list[_Open | None] = [None] * len(slots)
        self._is_restored = replay.newest == replay.oldest
        self.newest = replay.origin
        self.upcoming: deque[_Open] = deque()
        self.exhausted = False
        self._error: BaseException | None = None
        self._open: set[_Open] = set()
        self._arrived, self._closed_one = Signal(), Signal()
        self._waited, self._blameless = 0.0, False
        cycle, concurrency = node.cycle_length, node.concurrency
        self._turn = asyncio.Semaphore(concurrency) if concurrency and concurrency < cycle else None
        self._tuner = None
        if concurrency is None and not node.remote:  # A remote lane takes a whole process.
            tuning = Controller(node.learned or min(cycle + 1, 4), _MOST_AHEAD, 4)
            self._tuner = Tuner(tuning, context.meter, machine.cores(), _STARVED, process_time)
            concurrency, context.meter.tuned = cycle + tuning.value, True
        self._limit(concurrency or cycle)
        context.scope.defer(self._release)
        context.spawn(self._open_lanes())

    def _limit(self, concurrency: int) -> None:
        self._capacity = max(concurrency, self._node.cycle_length)
        self._context.meter.lanes = concurrency

    @property
    def drained(self) -> bool:
        return self.exhausted and not self.upcoming and self._error is None

    async def restored(self) -> list[_Open | None]:
        while not self._is_restored and not self.exhausted:
            await self._arrived.wait()
        if not self._is_restored and self._error is not None:
            raise self._error
        return self._slots

    async def wait(self) -> None:
        # More lanes help only where the loop was idle, not where it was busy parsing.
        began = perf_counter() - thread_time()
        await self._arrived.wait()
        if len(self._open) >= self._capacity and not self._blameless:
            self._waited += perf_counter() - thread_time() - began

    def admit(self) -> _Open | None:
        """The next lane, if it is open yet. The input's error is raised when its turn comes."""
        if self.upcoming:
            lane = self.upcoming.popleft()
            lane.early_enough = lane.buffer is not None and lane.buffer.was_full
            self.newest = Mark(lane.mark.position + 1, lane.mark.at)
            return lane
        if self._error is not None:
            raise self._error
        return None

    def refill(self, lane: _Open) -> bool | None:
        """Whether an empty lane has more; None if that is not known yet."""
        if lane.buffer is not None and not lane.buffer.ready:
            lane.buffer.missed()
            self._blameless = lane.early_enough
            return None
        try:
            if lane.buffer is not None and lane.load(lane.buffer.take()):
                lane.given += len(lane.items)
                return True
        except BaseException as error:
            raise locate(error, self._context, f"in the lane of element {lane.mark.position}")  # noqa: B904
        self._open.remove(lane)
        self._closed_one.wake()
        if self._tuner is not None and lane.buffer is not None:
            ahead = self._tuner.record(lane.opened_at, perf_counter(), lane.given, self._waited)
            if lane.buffer.bytes_read > _LONG_LANE_BYTES:  # More would only wait, buffers full.
                ahead = min(ahead, max(self._node.cycle_length, _LONG_LANES_AHEAD))
            self._limit(self._node.cycle_length + ahead)
            self._node.learned, self._waited = self._tuner.controller.settled, 0.0
        return False

    async def _open_lanes(self) -> None:
        newest, stop = self._replay.newest, self._context.stop
        try:
            async with aclosing(self._replay.spans) as spans:
                async for span in spans:
                    results = span.items
                    if span.start >= newest and not stop.requested and may_be_small(results[0]):
                        results = await off_loop(read_small_lanes, results, self._context)
                    # Small lists cost nothing to have open, and spare the stage a wait for each.
                    lists = min(_CALLS_AHEAD, MOST_BYTES * len(results) // weigh_all(results))
                    lists *= not self._node.traits.live  # A message taken early may be lost.
                    for position, result in enumerate(results, span.start):
                        mark = Mark(position, span.at)
                        if position < newest:
                            if position in self._saved:
                                index, state = self._saved[position]
                                self._slots[index] = self._start(mark, result, state)
                            self.newest = Mark(position + 1, span.at)
                            self._is_restored = position + 1 == newest
                        else:
                            read = type(result) is Whole or is_in_memory(result)
                            while len(self._open) >= self._capacity + read * lists:
                                await self._closed_one.wait()
                            if stop.requested and not read:
                                return
                            self.upcoming.append(self._start(mark, result, None))
                        self._arrived.wake()
        except BaseException as error:
            self._error = error
            if is_our_cancel(error):
                raise
        finally:
            self.exhausted = True
            self._arrived.wake()

    def _start(self, mark: Mark, result: Any, state: State) -> _Open:
        lane = _Open(mark, state)
        if type(result) is Whole:
            lane.load(result.opened(self._context))
        elif is_in_memory(result):
            lane.load(rest_of(result, state))
        else:
            context = self._node.lane_context(self._context, mark.position)
            stream = (result if self._node.remote else Lane(result)).run(context, state)
            lane.buffer = Buffer(
                context, stream, arrived=self._arrived, turn=self._turn, one_of_many=True
            )
        self._open.add(lane)
        return lane

    def _release(self) -> None:
        for lane in self._open:
            if lane.buffer is not None:
                lane.buffer.release()


class _Cycle:
    """Takes from the slots in turn, as tf.data does, but as many rounds at once as are ready."""

    def __init__(
        self, lanes: _Lanes, slots: list[_Open | None], slot: int, used: int, block: int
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
        slots, idle = self._slots, 0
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

    def _take_all(self, only: _Open) -> Chunk:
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

    def _after(self, order: list[int], block: int, used: int) -> After:
        lanes = [(lane.mark, lane.at, lane.offset) if lane else None for lane in self._slots]
        return partial(_state, lanes, self._lanes.newest, order, block, used)


def _shares(turns: int, lanes: int, block: int, used: int) -> list[int]:
    """How many elements each lane gives in the first `turns`, of which `used` were taken before."""
    rounds, rest = divmod(turns, lanes * block)
    counts = [rounds * block + max(0, min(block, rest - rank * block)) for rank in range(lanes)]
    counts[0] -= used
    return counts


def _weave(parts: list[list[Any]], block: int, used: int) -> list[Any]:
    if len(parts) == 1:
        return parts[0]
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
    return [bookmark(oldest, newest), slots, order[turn % len(order)], within + 1]
