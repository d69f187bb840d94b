"""One element to many, in order: `flat_map` and `unbatch`.

State: `[bookmark around the current input, the position within what it gave]`.
"""

import inspect
from bisect import bisect_right
from collections.abc import AsyncIterable, Callable, Generator, Iterable
from contextlib import aclosing
from functools import partial
from types import GeneratorType
from typing import Any

from asyncpipe.calls.iterating import IteratorThread, elements
from asyncpipe.calls.job import is_async
from asyncpipe.calls.options import around_calls
from asyncpipe.core import faults
from asyncpipe.core.chunk import After, Chunk, State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.node import Node
from asyncpipe.core.pace import MOST_ELEMENTS
from asyncpipe.core.scope import cancellable, is_our_cancel
from asyncpipe.core.spans import Mark, Replay, Span, bookmark
from asyncpipe.core.tree import table_problem
from asyncpipe.elements.collating import split
from asyncpipe.elements.columns import unwrapped
from asyncpipe.lanes.opening import (
    Lane,
    Laned,
    Whole,
    count_in,
    is_in_memory,
    not_a_lane,
    read_if_small,
)
from asyncpipe.serving.isolation import TupleCheck, detached
from asyncpipe.stages.mapping import function_name
from asyncpipe.stages.prefetching import Gathered


def _within(at: After, position: int, inner: After, index: int) -> State:
    return [bookmark(Mark(position, at), Mark(position + 1, at)), inner(index)]


def _among(
    at: After,
    first: int,
    starts: list[int],
    given: int,
    index: int,
    afters: dict[int, After] | None = None,
) -> State:
    """`starts[k]` outputs came before those of input `first + k`, which may have `afters[k]`."""
    lane = bisect_right(starts, given + index) - 1
    count = given + index - starts[lane] + 1
    inner = afters[lane](count - 1) if afters and lane in afters else count
    return [bookmark(Mark(first + lane, at), Mark(first + lane + 1, at)), inner]


class _Expansion:
    """Runs the function over a span on the thread, giving the elements of all plain iterables.

    It halts at a result that needs the loop, and leaves that in `nested`. A lane that is not in
    memory is a source in its own right, so `stop()` ends it, and with it the stage.
    """

    def __init__(self, fn: Callable[[Any], Any], span: Span, first: int, state: State) -> None:
        self._fn, self._state = fn, state
        self._items = span.items[first - span.start :]
        self.starts: list[int] = []
        self.afters: dict[int, After] = {}  # Of the lanes whose state is more than a count.
        self.nested: list[Any] = []
        self.stopped = False

    def elements(self, context: Context) -> Generator[Any, None, None]:
        fn, starts, state, count, stop = self._fn, self.starts, self._state, 0, context.stop
        for item in self._items:
            starts.append(count)
            lane = fn(item)
            if state is None and (type(lane) is list or is_in_memory(lane)):
                count += len(lane)
                yield from lane
                continue
            if state is None and not stop.requested:
                lane = read_if_small(lane, context)
            if type(lane) is Whole:
                items, self.afters[len(starts) - 1], _ = lane.opened(context)
                count += len(items)
                yield from items
                continue
            if is_in_memory(lane) or _needs_loop(lane):
                self.nested.append(lane)
                return
            if state is not None:
                starts[0] = -count_in(state)
                lane, state = elements(lane, count_in(state), stop), None
            try:
                for element in () if stop.requested else lane:
                    count += 1
                    yield element
                    if stop.requested:
                        break
            finally:
                if type(lane) is GeneratorType:
                    lane.close()
            if stop.requested:
                self.stopped = True
                return


def _needs_loop(lane: Any) -> bool:
    if type(lane) is GeneratorType:
        return False
    if isinstance(lane, AsyncIterable) or inspect.isawaitable(lane):
        return True
    if not isinstance(lane, Iterable) or table_problem(lane):
        raise not_a_lane(lane)
    return False


class FlatMap(Laned):
    kind = "flat_map"

    def __init__(self, source: Node, fn: Callable[[Any], Any]) -> None:
        super().__init__(source if source.traits.on_demand else Gathered(source))
        self._fn = fn
        self.content = (fn,)
        self.name = f"flat_map({function_name(fn)})"
        self._on_loop = is_async(unwrapped(fn)) or inspect.isasyncgenfunction(unwrapped(fn))

    async def run(self, context: Context, state: State) -> Stream:
        saved, inner = state or (None, None)
        lanes, replay = self.lanes_context(context), Replay(context, self.source, saved)
        thread = IteratorThread(context, around_calls(context, self.source))
        async for span in replay.spans:
            position = span.start
            while position < span.stop:
                expansion = _Expansion(self._fn, span, position, inner)
                try:
                    if self._on_loop:
                        expansion.starts.append(0)
                        expansion.nested.append(self._fn(span.items[position - span.start]))
                    else:
                        given, starts = 0, expansion.starts
                        among = partial(_among, span.at, position, starts, afters=expansion.afters)
                        reading = thread.read(expansion.elements(lanes), on_demand=False)
                        async with aclosing(reading):
                            async for items in reading:
                                yield Chunk(items, partial(among, given))
                                given += len(items)
                                del items
                    if expansion.nested:
                        last = position + len(expansion.starts) - 1
                        lane = expansion.nested.pop()
                        lane = await cancellable(lane) if inspect.isawaitable(lane) else lane
                        resumed = inner if last == position else None
                        stream = Lane(lane).run(self.lane_context(lanes, last), resumed)
                        async with aclosing(stream):
                            async for items, after, _ in stream:
                                yield Chunk(items, partial(_within, span.at, last, after))
                                del items
                        expansion.stopped = lanes.stop.requested and not is_in_memory(lane)
                except BaseException as error:
                    if is_our_cancel(error):
                        raise
                    where = f"at element {position + max(0, len(expansion.starts) - 1)}"
                    raise faults.locate(error, context, where)  # noqa: B904
                if expansion.stopped:
                    return
                position, inner = position + len(expansion.starts), None


class Unbatch(Node):
    kind = "unbatch"
    replays = per_request = True

    async def run(self, context: Context, state: State) -> Stream:
        saved, skip = state or (None, 0)
        check_tuples = TupleCheck()
        async for span in Replay(context, self.source, saved).spans:
            first = span.start
            starts: list[int] = []
            items: list[Any] = []
            tickets: list[Any] = []
            for position, batch in enumerate(span.items, span.start):
                group = span.tickets[position - span.start] if span.tickets else None
                try:
                    rows = split(batch)
                    if group is not None:
                        check_tuples(batch, len(group))
                        with around_calls(context, self.source)():
                            rows = detached(rows)
                        tickets += group.dissolve(len(rows))
                except Exception as error:
                    if items and group is None:
                        yield Chunk(items, partial(_among, span.at, first, starts, 0))
                    where = f"at element {position}"
                    await faults.report(context, "raise", error, batch, where, group)
                    continue
                starts.append(len(items) - skip)
                items += rows[skip:] if skip else rows
                skip = 0
                if len(items) >= MOST_ELEMENTS and not tickets:
                    yield Chunk(items, partial(_among, span.at, first, starts, 0))
                    first, starts, items = position + 1, [], []
            if items:
                yield Chunk(items, partial(_among, span.at, first, starts, 0), tickets or None)
