"""How many elements to handle in one go: few at first, more while it stays quick."""

from contextlib import aclosing
from time import perf_counter
from typing import Any

from asyncpipe.core.chunk import Stream
from asyncpipe.core.context import Context
from asyncpipe.core.memory import weigh_all
from asyncpipe.core.traits import Needs

MOST_ELEMENTS = 1 << 13  # More would fall out of the processor's cache between stages.
MOST_BYTES = 8 << 20
_GROWTH = 4
_CHUNK_SECONDS = 0.004
_AHEAD_SECONDS = 0.002
_REMEMBERED_SECONDS = 0.5
_SINGLE_AT_FIRST = 64


def resize(size: int, done: int, seconds: float, budget: float) -> int:
    """The next size, given that `done` of at most `size` elements took `seconds`."""
    fitting = int(done * budget / max(seconds, 1e-7))
    if seconds > budget:
        return max(1, fitting)
    return max(size, min(fitting, _GROWTH * done, MOST_ELEMENTS))


def fitting_in_memory(context: Context, sample: list[Any]) -> int:
    """How many elements like these to take at once, judged by their size alone."""
    room = min(MOST_BYTES, context.shared.budget.limit // 8)
    return max(1, len(sample) * room // weigh_all(sample))


class _Size:
    elements = 1


class Pace:
    """Sizes a source's chunks by how soon they are used up.

    So a slow consumer is never far behind its source, which keeps `stop()` prompt.
    """

    def __init__(self, context: Context) -> None:
        self._learned = context.learned(_Size)  # Later rounds and lanes start where this stands.
        self._size = 0
        self._since = 0.0

    def next_size(self, element_bytes: int = 1) -> int:
        now = perf_counter()
        if self._size:
            size = resize(self._size, self._size, now - self._since, _CHUNK_SECONDS)
            self._learned.elements = max(self._size // 2, size)
        self._size = min(self._learned.elements, max(1, MOST_BYTES // max(1, element_bytes)))
        self._since = now
        return self._size


class _Use:
    """How quickly the stages downstream have used elements up, of late."""

    total = 0
    elements = seconds = 0.0


class Demand:
    """How many elements to take at once from an iterable that may be live.

    One, unless they are used up so quickly that the hop for each would cost more than the element:
    then as many as last two milliseconds, within the user's buffers.
    """

    def __init__(self, context: Context, needs: Needs) -> None:
        self._use, self._held = context.learned(_Use), needs.held
        self._bound = MOST_ELEMENTS if needs.most_ahead is None else needs.most_ahead // 2
        self._left = needs.most

    def next_size(self, least_if_held: int = 1) -> int:
        use = self._use
        size = min(self._bound, int(use.elements * _AHEAD_SECONDS / (use.seconds or 1)))
        if self._held:
            size = max(size, min(self._bound, least_if_held))
        else:  # A loop that takes a few and breaks must leave the rest untouched.
            size = min(size, use.total // _GROWTH if use.total >= _SINGLE_AT_FIRST else 1)
        return max(1, size if self._left is None else min(size, self._left))

    def used(self, count: int, given_at: float) -> None:
        """The next stage is back for more."""
        use = self._use
        use.total += count
        use.elements += count
        use.seconds += perf_counter() - given_at
        if use.seconds > _REMEMBERED_SECONDS:
            use.elements *= _REMEMBERED_SECONDS / use.seconds
            use.seconds = _REMEMBERED_SECONDS
        if self._left is not None:
            self._left -= count


async def in_small_steps(context: Context, stream: Stream) -> Stream:
    """For a consumer whose elements cost no calls, so that stop() waits for no long chunk."""
    pace = Pace(context)
    async with aclosing(stream):
        async for chunk in stream:
            start, count = 0, len(chunk.items)
            while start < count:
                context.stop.check()
                size = pace.next_size()
                yield chunk if size >= count and not start else chunk.cut(start, start + size)
                start += size
            del chunk
