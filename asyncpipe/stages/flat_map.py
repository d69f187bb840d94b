"""`flat_map`: the elements of one lane after another."""

import inspect
from collections.abc import Callable
from contextlib import aclosing
from functools import partial
from typing import Any

from asyncpipe.calls.around import around_calls
from asyncpipe.calls.iterables import traits_of
from asyncpipe.calls.iterators import IteratorThread, elements
from asyncpipe.calls.job import is_async
from asyncpipe.calls.node import function_name
from asyncpipe.core import faults
from asyncpipe.core.buffer import Buffer
from asyncpipe.core.chunk import After, Chunk, State, Stream, constant, counted
from asyncpipe.core.context import Context
from asyncpipe.core.faults import OnError
from asyncpipe.core.history import Finished, without_note
from asyncpipe.core.holding import Holding
from asyncpipe.core.node import Node
from asyncpipe.core.replay import Replay
from asyncpipe.core.scope import cancellable, is_our_cancel
from asyncpipe.core.traits import Needs
from asyncpipe.elements.columns import unwrapped
from asyncpipe.lanes import opening
from asyncpipe.lanes.expansion import Expansion, FlatState, Positions, is_iterator_lane
from asyncpipe.lanes.failures import LaneFaults, failed_at


class FlatMap(Holding):
    kind = "flat_map"
    starts_fusion = True

    def __init__(self, source: Node, fn: Callable[[Any], Any], on_error: OnError = "raise") -> None:
        super().__init__(source)
        self.on_error = on_error
        self.fn, self.content, self.name = fn, (fn,), f"flat_map({function_name(fn)})"
        self.is_async = is_async(unwrapped(fn)) or inspect.isasyncgenfunction(unwrapped(fn))
        self.declare(makes_calls=True)
        self.declare_on_error(on_error)
        opening.declare_lanes(self)

    async def run(self, context: Context, state: State) -> Stream:
        state, history = without_note(state)
        saved, resumed = FlatState(*state or ())
        lanes, finished = _Lanes(self, context), Finished(history)
        lane_faults = LaneFaults(context, self.on_error)
        async for span in Replay(context, self._gathered, saved).spans:
            position, rows = span.start, span.rows
            while position < span.stop:
                positions = Positions(span.at, position, finished)
                try:
                    stream = lanes.read(rows, position - span.start, positions, resumed)
                    async with aclosing(stream):
                        async for chunk in stream:
                            lane_faults.in_a_row = 0
                            yield chunk
                            del chunk
                    lane_faults.in_a_row = 0
                except BaseException as error:
                    if is_our_cancel(error):
                        raise
                    newest, where = positions.newest, f"at element {positions.newest}"
                    if not lane_faults.may_skip(error):
                        raise faults.locate(error, context, where)  # noqa: B904
                    if newest > position:  # The lanes between them ended well.
                        lane_faults.in_a_row = 0
                    await lane_faults.report(error, rows[newest - span.start], where)
                    if context.lineage.replayed:
                        positions.finish(failed_at(newest, lanes.last[0]), lanes.last[1])
                position, resumed, finished = positions.newest + 1, None, positions.finished

    async def _gathered(self, context: Context, state: State) -> Stream:
        """Merges the chunks that arrive while this stage is busy, to spare it a hop for each."""
        buffer = Buffer(context, context.open_ahead(self.source, state), optional=True)
        while (chunk := await buffer.get()) is not None:
            yield chunk
            del chunk

    def needs_of_input(self, needs: Needs) -> Needs:
        return needs.passed_on()


class _Lanes:
    """Reads lanes on the stage's thread where it can, and on the loop otherwise."""

    def __init__(self, node: FlatMap, context: Context) -> None:
        self._node, self._context = node, opening.lanes_context(context, node)
        around = around_calls(context, node.traits.device)
        self._thread = IteratorThread(context, around, node.needs, node)
        self._has_given = False
        self.last: tuple[After, int] = partial(constant, None), 0  # Where the newest lane stands.

    async def read(
        self, rows: list[Any], start: int, positions: Positions, resumed: State
    ) -> Stream:
        """The lanes of one or more inputs from `start` on. The first goes on from `resumed`."""
        node, context, thread = self._node, self._context, self._thread
        self.last = partial(constant, resumed), 0
        if node.is_async:
            opening.lane_stop(context).check()
            positions.starts.append(0)
            lane = node.fn(rows[start])
        else:
            expansion, stop = Expansion(context, node.fn, positions), opening.lane_stop(context)
            guard, given = thread.guard if thread.demand else None, 0
            generator = expansion.elements(
                rows[start:], stop, is_resumed=resumed is not None, guard=guard
            )
            try:
                async with aclosing(thread.read(generator, stop, is_guarded=bool(guard))) as lists:
                    async for items in lists:
                        self._has_given = True
                        yield Chunk(items, partial(positions.state, given))
                        given += len(items)
                        del items
            finally:
                if positions.starts and resumed is None:
                    self.last = partial(constant, given - positions.starts[-1]), 0
            if not expansion.left_over:
                return
            lane = expansion.left_over.pop()
        lane = await cancellable(lane) if inspect.isawaitable(lane) else lane
        async with aclosing(self._open(lane, positions.newest, resumed)) as stream:
            async for items, after, _ in stream:
                self.last, self._has_given = (after, len(items) - 1), True
                yield Chunk(items, partial(positions.in_newest, len(positions.starts) - 1, after))
                del items
        if context.lineage.replayed:
            positions.finish(*self.last)

    async def _open(self, lane: Any, position: int, state: State) -> Stream:
        node, thread = self._node, self._thread
        context = opening.lane_context(self._context, node, position)
        if not is_iterator_lane(lane):
            thread.fuse(False)  # The next stages must take these on their own, and so all later.
            stream = opening.open_lane(context, lane, state, node.needs.merged())
            async with aclosing(stream):
                async for chunk in stream:
                    yield chunk
                    del chunk
            return
        # It may be tied to the thread that made it, so it is read there, as the later ones will be.
        opening.admit(context, traits_of(lane))
        thread.limit_to_demand()
        if not self._has_given:
            thread.fuse(True)
        given = opening.count_in(state)
        async with aclosing(
            thread.read(elements(lane, given, context.stop), context.stop)
        ) as lists:
            async for items in lists:
                yield Chunk(items, partial(counted, given))
                given += len(items)
                del items
