"""An input read by position, for stages that count it, hold parts of it, or replay it."""

import json
import logging
import zlib
from bisect import bisect_right
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

from asyncpipe.core.chunk import After, State, Stream, constant
from asyncpipe.core.context import Context
from asyncpipe.core.errors import StateError
from asyncpipe.core.node import Node
from asyncpipe.core.scope import Stop

_LOG_EVERY_SECONDS = 5.0

logger = logging.getLogger("asyncpipe")


class Span(NamedTuple):
    """A chunk with its place in the input.

    `at(n)` is the input's state once `n` elements have been read, from `start` to `stop` inclusive.
    """

    items: list[Any]
    tickets: list[Any] | None
    start: int
    stop: int
    at: After


Spans = AsyncGenerator[Span, None]


class Mark(NamedTuple):
    """A place in the input, whose state is worked out only if someone asks."""

    position: int
    at: After

    def state(self) -> State:
        return self.at(self.position)


async def spans(stream: Stream, start: int, state: State) -> Spans:
    """Number a stream that was opened at `state`, `start` elements in."""
    previous: After = partial(constant, state)
    last = 0
    async with aclosing(stream):
        async for items, after, tickets in stream:
            stop = start + len(items)
            yield Span(items, tickets, start, stop, partial(state_at, start, previous, last, after))
            previous, last, start = after, len(items) - 1, stop
            del items, tickets


def state_at(start: int, previous: After, last: int, after: After, position: int) -> State:
    """Like `after`, but counted from `start`, and also defined just before the chunk."""
    return previous(last) if position == start else after(position - start - 1)


class Trail:
    """The positions of the spans that a stage may still need a state from."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._ats: list[After] = []

    def add(self, span: Span) -> None:
        self._ats.append(span.at)  # First, since another thread may be looking a start up.
        self._starts.append(span.start)

    def since(self, oldest: int) -> After:
        """An `at` for all positions from `oldest` on. What lies before may be forgotten."""
        stale = bisect_right(self._starts, oldest) - 1
        if 2 * stale >= len(self._starts):
            # New lists, because earlier callers still use the old ones.
            self._starts, self._ats = self._starts[stale:], self._ats[stale:]
        if self._starts[-1] <= oldest:
            return self._ats[-1]
        return partial(_among, self._starts, self._ats)


def _among(starts: Sequence[int], ats: Sequence[After], position: int) -> State:
    return ats[bisect_right(starts, position) - 1](position)


def bookmark(oldest: Mark, newest: Mark) -> State:
    """Where a replay starts, and how to tell that it has arrived where the saved run stood."""
    return [oldest.position, oldest.state(), newest.position, checksum(newest.state())]


def checksum(state: State) -> int:
    return zlib.crc32(json.dumps(state).encode())


class Replay:
    """Opens an input at a `bookmark`, or at its start for None.

    The stage must give nothing until it has read up to `newest`, where the replay is checked.
    """

    def __init__(self, context: Context, source: Node, saved: State) -> None:
        oldest, state, newest, expected = saved or (0, None, 0, 0)
        self.oldest: int = oldest
        self.newest: int = newest
        self._expected: int = expected
        self.origin = Mark(self.oldest, partial(constant, state))
        upstream = context.descend(replayed=True)
        if newest > oldest:  # The saved run had read this far, so stop() must wait until then.
            upstream = upstream.replace(stop=Stop())
        self.spans = spans(upstream.open(source, state), oldest, state)
        if newest > oldest:
            self.spans = self._checked(self.spans, context, upstream.stop)
        context.scope.streams[self] = self.spans

    async def _checked(self, source: Spans, context: Context, stop: Stop) -> Spans:
        name, arrived, logged = context.meter.name, False, monotonic()
        async with aclosing(source):
            async for span in source:
                if not arrived and span.stop >= self.newest:
                    if checksum(span.at(self.newest)) != self._expected:
                        break
                    arrived = True
                    stop.follow(context.stop, context.scope)
                elif not arrived and monotonic() - logged > _LOG_EVERY_SECONDS:
                    done, total = span.stop - self.oldest, self.newest - self.oldest
                    logger.warning("resuming %s: read %d of %d again", name, done, total)
                    logged = monotonic()
                yield span
        if not arrived:
            raise StateError(
                f"cannot resume exactly: {name} read its input again and got other elements "
                "than the saved run did. A file changed, a filter decided otherwise, or a skipped "
                "error did not recur. Start the epoch again with iterate(epoch=state['epoch'])"
            )
