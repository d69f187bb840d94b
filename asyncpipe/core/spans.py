"""An input read by position, for stages that count it or hold parts of it."""

from bisect import bisect_right
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any, NamedTuple

from asyncpipe.core import blocks
from asyncpipe.core.blocks import Block
from asyncpipe.core.chunk import After, State, Stream, constant


class Span(NamedTuple):
    """A chunk with its place in the input.

    `at(n)` is the input's state once `n` elements have been read, from `start` to `stop` inclusive.
    """

    items: Block
    tickets: list[Any] | None
    start: int
    stop: int
    at: After

    @property
    def rows(self) -> list[Any]:
        return blocks.rows(self.items)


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
