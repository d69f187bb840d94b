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
from asyncpipe.core.faults import OnError, locate
from asyncpipe.core.history import Finished, History
from asyncpipe.core.memory import weigh_all
from asyncpipe.core.node import Node
from asyncpipe.core.pace import MOST_BYTES
from asyncpipe.core.replay import Replay
from asyncpipe.core.scope import Signal, is_our_cancel
from asyncpipe.core.spans import Mark, Span
from asyncpipe.core.stopping import Stopped
from asyncpipe.core.threads import off_loop
from asyncpipe.core.traits import Needs
from asyncpipe.lanes import opening
from asyncpipe.lanes.failures import LaneFaults, failed_at
from asyncpipe.lanes.opening import is_in_memory, rest_of
from asyncpipe.lanes.short import Begun, ShortLanes, short_lists, small_files
from asyncpipe.tuning.controller import Controller, Tuner, Tuning

CALLS_AHEAD = 64  # The function may open a file, so it runs only this far ahead.
_MOST_AHEAD = 256
_LONG_LANES_AHEAD = 8
_LONG_LANE_BYTES = 16 << 20
_STARVED = 0.1
_MOST_CALLS_AHEAD = 512
_START_SECONDS, _IDLE_SECONDS = 0.03, 0.002
_FEW = 16  # Fewer short lanes are quicker to take one by one.
_LONGEST_BEGUN = 4096
_SLOW_DISK_SECONDS = 0.001  # For one small file.


class Ahead:
    """How many calls of the function may be made early: more while it gives short lanes."""

    calls = CALLS_AHEAD

    def __call__(self) -> int:
        return self.calls

    def note(self, short: int) -> None:
        self.calls = min(self.calls + short, _MOST_CALLS_AHEAD) if short else CALLS_AHEAD


class Interleaving(NamedTuple):
    tuning: Tuning
    cycle_length: int = 1
    block_length: int = 1
    concurrency: int | None = None
    ordered: bool = True
    remote: bool = False
    on_error: OnError = "raise"


class LaneFailed(Exception):
    """Interrupts the merging, since `on_error` has to be awaited before anything later is given."""

    def __init__(self, lane: "OpenLane", error: BaseException) -> None:
        self.lane, self.error = lane, error


class OpenLane(Cursor):
    def __init__(self, mark: Mark, state: State) -> None:
        super().__init__(state)
        self.mark = mark
        self.opened_at = perf_counter()
        self.given = 0
        self.early_enough = False  # Its buffer filled before it was due, so sooner would not help.
        self.buffer: Buffer | None = None
        self.element: Any = None  # That it was made from, if `on_error` will want to know.
        self.has_failed = False


class LanePool:
    """Opens lanes in the input's order. `inputs` has the element of each that is still to open."""

    def __init__(
        self,
        context: Context,
        node: Node,
        how: Interleaving,
        replay: Replay,
        slots: list[State],
        finished: Finished,
        inputs: deque[Any] | None,
    ) -> None:
        self._node, self._how, self._replay = node, how, replay
        self.faults = LaneFaults(context, how.on_error)
        self._inputs = inputs
        self._elements: dict[int, Any] = {}  # By position, for the span that is being opened.
        self._context = opening.lanes_context(context, node)
        self.finished = finished
        needs = node.needs
        self._needs = Needs(
            columns=needs.columns, unseen=needs.unseen, scattered=needs.scattered, late_rows=True
        )
        self._saved = {slot[0]: (index, slot[1]) for index, slot in enumerate(slots) if slot}
        self._slots: list[OpenLane | None] = [None] * len(slots)
        self._is_restored = replay.newest == replay.oldest
        self.newest = replay.origin
        self.upcoming: deque[OpenLane | ShortLanes] = deque()
        self._ahead = context.learned(Ahead)
        self._short_waiting = self._short_bytes = 0  # How many are upcoming, and the size of one.
        self._is_under_way = how.remote or how.concurrency is not None
        self._slow_until = 0  # Small files before this position are opened concurrently.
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
            start = how.tuning.learned or min(cycle + 1, 4)
            tuning = Controller(start, _MOST_AHEAD, 4, how.tuning.upward)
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
        await self._arrived.wait(None if self._is_under_way else _IDLE_SECONDS)
        if perf_counter() - thread_time() - began > _IDLE_SECONDS / 2:
            self._get_under_way()
        if len(self._open) >= self._capacity and not self._blameless:
            self._waited += perf_counter() - thread_time() - began

    def _get_under_way(self) -> None:
        """Until a lane waits or ends, parsing later ones would only delay the first elements."""
        self._is_under_way = True
        self._closed_one.wake()

    def admit(self) -> OpenLane | None:
        """The next lane, if it is open yet. The input's error is raised in its place."""
        if self.upcoming:
            if isinstance(lane := self.upcoming[0], ShortLanes):
                waiting, lane = lane, self.open_short(0)
                self._admit_short(waiting, 1)
                return lane
            self.upcoming.popleft()
            lane.early_enough = lane.buffer is not None and lane.buffer.was_full
            self.newest = Mark(lane.mark.position + 1, lane.mark.at)
            return lane
        if isinstance(self._error, Stopped) and self._context.status.drain():
            self._error = None
        if self._error is not None:
            raise self._error
        return None

    def short_ones(self, slots: list[OpenLane | None]) -> ShortLanes | None:
        """The lanes that are next, if they can be merged with the open ones in one go."""
        waiting = self.upcoming[0] if self.upcoming else None
        if not isinstance(waiting, ShortLanes) or len(waiting) < _FEW:
            return None
        is_long = (lane.buffer or lane.available > _LONGEST_BEGUN for lane in slots if lane)
        return None if any(is_long) else waiting

    def as_begun(self, lane: OpenLane) -> Begun:
        ending = Finished()
        if self._context.lineage.replayed:
            ending = ending.including(lane.at, lane.offset + lane.available)
        return Begun(lane.mark, lane.at, lane.offset, lane.available, ending.history)

    def open_short(self, number: int) -> OpenLane:
        """One of the short lanes that are next."""
        waiting = self.upcoming[0]
        assert isinstance(waiting, ShortLanes)
        mark, chunk = waiting.lane(waiting.admitted + number)
        self._open.add(lane := OpenLane(mark, None))
        lane.load(chunk)
        return lane

    def pass_short(self, waiting: ShortLanes, closed: set[OpenLane], endings: History) -> None:
        """They have all been merged. `endings` are of all the lanes that ended meanwhile."""
        self._open -= closed
        self.finished = self.finished.plus(endings)
        self._admit_short(waiting, len(waiting))
        self._closed_one.wake()

    def _admit_short(self, waiting: ShortLanes, count: int) -> None:
        waiting.admitted += count
        self._short_waiting -= count
        self.newest = Mark(waiting.first.position + waiting.admitted, waiting.first.at)
        if not waiting:
            self.upcoming.popleft()

    def refill(self, lane: OpenLane) -> bool | None:
        """Whether an empty lane has more; None if that is not known yet.

        After `LaneFailed` and `skip_rest`, the next call finds the lane at its end.
        """
        if lane.buffer is not None and not lane.buffer.ready:
            lane.buffer.missed()
            self._blameless = lane.early_enough
            return None
        try:
            if lane.buffer is not None and lane.load(lane.buffer.take()):
                lane.given += len(lane.items)
                return True
            if self._context.lineage.replayed:
                last = failed_at(lane.mark.position, lane.at) if lane.has_failed else lane.at
                self.finished = self.finished.including(last, lane.offset)
        except Stopped:
            if not self._context.status.drain():
                raise
        except BaseException as error:
            if self.faults.may_skip(error):
                raise LaneFailed(lane, error) from None
            raise locate(error, self._context, _where(lane))  # noqa: B904
        if not lane.has_failed:
            self.faults.in_a_row = 0
        self._open.remove(lane)
        self._get_under_way()
        if self._tuner is not None and lane.buffer is not None:
            ahead = self._tuner.record(lane.opened_at, perf_counter(), lane.given, self._waited)
            if lane.buffer.bytes_read > _LONG_LANE_BYTES:  # More would only wait, buffers full.
                ahead = min(ahead, max(self._how.cycle_length, _LONG_LANES_AHEAD))
            self._limit(self._how.cycle_length + ahead)
            self._how.tuning.remember(self._tuner.controller)
            self._waited = 0.0
        return False

    async def skip_rest(self, failure: LaneFailed) -> None:
        failure.lane.has_failed = True
        await self.faults.report(failure.error, failure.lane.element, _where(failure.lane))

    async def _open_lanes(self) -> None:
        try:
            async with aclosing(self._replay.spans) as spans:
                async for span in spans:
                    if (inputs := self._inputs) is not None:
                        self._elements = {n: inputs.popleft() for n in range(span.start, span.stop)}
                    results, done = span.rows, self._restore(span)
                    while done < len(results):
                        done += await self._open_some(
                            Mark(span.start + done, span.at), results, done
                        )
                        self._arrived.wake()
                    del span, results
        except BaseException as error:
            self._error = error
            if is_our_cancel(error):
                raise
        finally:
            self.exhausted = True
            self._arrived.wake()

    def _restore(self, span: Span) -> int:
        """Opens the lanes that the saved run had open. Gives how many it had dealt with."""
        stop = min(span.stop, self._replay.newest)
        if stop <= span.start:
            return 0
        for position, (index, state) in sorted(self._saved.items()):
            if span.start <= position < stop:
                result = span.rows[position - span.start]
                self._slots[index] = self._start(Mark(position, span.at), result, state)
        self.newest, self._is_restored = Mark(stop, span.at), stop == self._replay.newest
        self._arrived.wake()
        return stop - span.start

    async def _open_some(self, mark: Mark, results: list[Any], start: int) -> int:
        """The lane of `results[start]` and, if it is short, those like it that follow."""
        context, first = self._context, results[start]
        may_be_whole = mark.position >= self._slow_until and opening.can_read_whole(first)
        if is_listed := is_in_memory(first):
            self._short_bytes = weigh_all(results) // len(results)
        room = await self._room(is_short=is_listed or may_be_whole)
        lanes = None
        if is_listed:
            lanes = short_lists(mark, results[start : start + room])
        elif may_be_whole:
            began = perf_counter()
            lanes = await off_loop(small_files, mark, results[start : start + room], context)
            if perf_counter() - began > _SLOW_DISK_SECONDS * (_FEW + len(lanes)):
                self._slow_until = mark.position + len(results) - start
            if lanes:
                self._short_bytes = sum(map(weigh_all, lanes.items[:1] + lanes.items[-1:])) // 2
            else:
                await self._room(is_short=False)
        self._ahead.note(len(lanes or ()))
        self._short_waiting += len(lanes or ())
        self.upcoming.append(lanes or self._start(mark, first, None))
        return len(lanes or ()) or 1

    async def _room(self, *, is_short: bool) -> int:
        """Waits until more lanes may be opened, and says how many."""
        context, extra = self._context, 0
        # Short lanes cost little to have open. But a message that is taken early may be lost.
        if is_short and not context.status.input_may_be_live:
            extra = min(self._ahead.calls, MOST_BYTES // (self._short_bytes + 1))
        if not (self._is_under_way or is_short) and len(self._open) >= self._how.cycle_length:
            await self._closed_one.wait(_START_SECONDS)
            self._is_under_way = True
        while (room := self._capacity + extra - len(self._open) - self._short_waiting) <= 0:
            await self._closed_one.wait()
        opening.lane_stop(context).check()
        return room

    def _start(self, mark: Mark, result: Any, state: State) -> OpenLane:
        lane = OpenLane(mark, state)
        if is_in_memory(result):
            lane.load(rest_of(result, state))
        else:
            lane.element = self._elements.pop(mark.position, None)
            context = opening.lane_context(self._context, self._node, mark.position)
            context.lanes *= self._capacity
            stream = (
                result.run(context, state)
                if self._how.remote
                else opening.open_lane(context, result, state, self._needs)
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


def _where(lane: OpenLane) -> str:
    return f"in the lane of element {lane.mark.position}"
