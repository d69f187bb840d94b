"""The open lanes of an interleave, some of which are opened before they are due."""

import asyncio
from collections import deque
from contextlib import aclosing
from time import perf_counter, process_time, thread_time
from typing import Any, NamedTuple

from asyncpipe.core import machine
from asyncpipe.core.buffer import Buffer
from asyncpipe.core.chunk import State
from asyncpipe.core.context import Context
from asyncpipe.core.cursor import Cursor
from asyncpipe.core.faults import locate
from asyncpipe.core.history import Finished
from asyncpipe.core.memory import weigh_all
from asyncpipe.core.node import Node
from asyncpipe.core.pace import MOST_BYTES
from asyncpipe.core.replay import Replay
from asyncpipe.core.scope import Signal, is_our_cancel
from asyncpipe.core.spans import Mark
from asyncpipe.core.stopping import Stopped
from asyncpipe.core.threads import off_loop
from asyncpipe.core.traits import Needs
from asyncpipe.lanes import opening
from asyncpipe.lanes.opening import Whole, is_in_memory, read_small_lanes, rest_of
from asyncpipe.tuning.controller import Controller, Tuner, Tuning

CALLS_AHEAD = 64  # The function may open a file, so it runs only this far ahead.
_MOST_AHEAD = 256
_LONG_LANES_AHEAD = 8
_LONG_LANE_BYTES = 16 << 20
_STARVED = 0.1


class Interleaving(NamedTuple):
    tuning: Tuning
    cycle_length: int = 1
    block_length: int = 1
    concurrency: int | None = None
    ordered: bool = True
    remote: bool = False


class OpenLane(Cursor):
    def __init__(self, mark: Mark, state: State) -> None:
        super().__init__(state)
        self.mark = mark
        self.opened_at = perf_counter()
        self.given = 0
        self.early_enough = False  # Its buffer filled before it was due, so sooner would not help.
        self.buffer: Buffer | None = None


class LanePool:
    """Opens lanes in the input's order."""

    def __init__(
        self,
        context: Context,
        node: Node,
        how: Interleaving,
        replay: Replay,
        slots: list[State],
        finished: Finished,
    ) -> None:
        self._node, self._how, self._replay = node, how, replay
        self._context = opening.lanes_context(context, node)
        self.finished = finished
        self._saved = {slot[0]: (index, slot[1]) for index, slot in enumerate(slots) if slot}
        self._slots: list[OpenLane | None] = [None] * len(slots)
        self._is_restored = replay.newest == replay.oldest
        self.newest = replay.origin
        self.upcoming: deque[OpenLane] = deque()
        self.exhausted = False
        self._error: BaseException | None = None
        self._open: set[OpenLane] = set()
        self._arrived, self._closed_one = Signal(), Signal()
        self._waited, self._blameless = 0.0, False
        cycle, concurrency = how.cycle_length, how.concurrency
        self._reading = (
            asyncio.Semaphore(concurrency) if concurrency and concurrency < cycle else None
        )
        self._tuner = None
        if concurrency is None and not how.remote:  # A remote lane takes a whole process.
            tuning = Controller(how.tuning.learned or min(cycle + 1, 4), _MOST_AHEAD, 4)
            self._tuner = Tuner(tuning, context.meter, machine.cores(), _STARVED, process_time)
            concurrency, context.meter.tuned = cycle + tuning.value, True
        self._limit(concurrency or cycle)
        context.scope.defer(self._release)
        context.spawn(self._open_lanes())

    def _limit(self, concurrency: int) -> None:
        self._capacity = max(concurrency, self._how.cycle_length)
        self._context.meter.lanes = concurrency

    @property
    def drained(self) -> bool:
        return self.exhausted and not self.upcoming and self._error is None

    async def restored(self) -> list[OpenLane | None]:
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

    def admit(self) -> OpenLane | None:
        """The next lane, if it is open yet. The input's error is raised in its place."""
        if self.upcoming:
            lane = self.upcoming.popleft()
            lane.early_enough = lane.buffer is not None and lane.buffer.was_full
            self.newest = Mark(lane.mark.position + 1, lane.mark.at)
            return lane
        if isinstance(self._error, Stopped) and self._context.status.drain():
            self._error = None
        if self._error is not None:
            raise self._error
        return None

    def refill(self, lane: OpenLane) -> bool | None:
        """Whether an empty lane has more; None if that is not known yet."""
        if lane.buffer is not None and not lane.buffer.ready:
            lane.buffer.missed()
            self._blameless = lane.early_enough
            return None
        try:
            if lane.buffer is not None and lane.load(lane.buffer.take()):
                lane.given += len(lane.items)
                return True
            if self._context.lineage.replayed:
                self.finished = self.finished.including(lane.at, lane.offset)
        except Stopped:
            if not self._context.status.drain():
                raise
        except BaseException as error:
            raise locate(error, self._context, f"in the lane of element {lane.mark.position}")  # noqa: B904
        self._open.remove(lane)
        self._closed_one.wake()
        if self._tuner is not None and lane.buffer is not None:
            ahead = self._tuner.record(lane.opened_at, perf_counter(), lane.given, self._waited)
            if lane.buffer.bytes_read > _LONG_LANE_BYTES:  # More would only wait, buffers full.
                ahead = min(ahead, max(self._how.cycle_length, _LONG_LANES_AHEAD))
            self._limit(self._how.cycle_length + ahead)
            self._how.tuning.learned, self._waited = self._tuner.controller.settled, 0.0
        return False

    async def _open_lanes(self) -> None:
        newest, status = self._replay.newest, self._context.status
        try:
            async with aclosing(self._replay.spans) as spans:
                async for span in spans:
                    results, stop = span.rows, opening.lane_stop(self._context)
                    if span.start >= newest and opening.can_read_whole(results[0]):
                        stop.check()
                        results = await off_loop(read_small_lanes, results, self._context)
                    # Small lists cost nothing to have open, and spare the stage a wait for each.
                    lists = min(CALLS_AHEAD, MOST_BYTES * len(results) // weigh_all(results))
                    if status.input_may_be_live:  # A message that is taken early may be lost.
                        lists = 0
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
                            while len(self._open) >= self._capacity + (lists if read else 0):
                                await self._closed_one.wait()
                            stop.check()
                            self.upcoming.append(self._start(mark, result, None))
                        self._arrived.wake()
        except BaseException as error:
            self._error = error
            if is_our_cancel(error):
                raise
        finally:
            self.exhausted = True
            self._arrived.wake()

    def _start(self, mark: Mark, result: Any, state: State) -> OpenLane:
        lane = OpenLane(mark, state)
        if type(result) is Whole:
            lane.load(result.opened(self._context))
        elif is_in_memory(result):
            lane.load(rest_of(result, state))
        else:
            context = opening.lane_context(self._context, self._node, mark.position)
            context.lanes *= self._capacity
            stream = (
                result.run(context, state)
                if self._how.remote
                else opening.open_lane(
                    context, result, state, Needs(columns=self._node.needs.columns)
                )
            )
            lane.buffer = Buffer(
                context, stream, arrived=self._arrived, limit=self._reading, one_of_many=True
            )
        self._open.add(lane)
        return lane

    def _release(self) -> None:
        for lane in self._open:
            if lane.buffer is not None:
                lane.buffer.release()
