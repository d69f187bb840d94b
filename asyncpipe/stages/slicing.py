"""Stages that only count: `enumerate`, `take`, `skip` and `repeat`."""

from functools import partial

from asyncpipe.core.chunk import Chunk, State, Stream, numbered, tagged
from asyncpipe.core.context import Context
from asyncpipe.core.errors import ArgumentError
from asyncpipe.core.indexed import Indexed, View
from asyncpipe.core.node import ENDLESS, Node


class Enumerate(Node):
    kind = "enumerate"
    per_request = True

    def __init__(self, source: Node, start: int) -> None:
        super().__init__(source, start=start)
        self._start = start
        self.length = source.length

    async def run(self, context: Context, state: State) -> Stream:
        count, upstream = state or (0, None)
        async for items, after, tickets in context.open(self.source, upstream):
            pairs = list(enumerate(items, self._start + count))
            yield Chunk(pairs, partial(numbered, count, after), tickets)
            count += len(items)


class Take(Indexed):
    kind = "take"

    def __init__(self, source: Node, count: int) -> None:
        super().__init__(source, count=count)
        self._count = count
        self.length = None if source.length is None else min(source.length, count)

    async def view(self, context: Context) -> View:
        view = await self.source_view(context)
        return view._replace(length=min(view.length, self._count))

    async def stream(self, context: Context, state: State) -> Stream:
        taken, upstream = state or (0, None)
        source = context.open(self.source, upstream)
        while taken < self._count and (chunk := await anext(source, None)) is not None:
            items = chunk.items[: self._count - taken]
            yield Chunk(items, partial(numbered, taken, chunk.after))
            taken += len(items)


class Skip(Indexed):
    kind = "skip"

    def __init__(self, source: Node, count: int) -> None:
        if source.traits.reshuffled and count:
            raise ArgumentError(
                "skip() after a shuffle that changes with the epoch passes over other elements "
                "each time, so a split made with take() and skip() would leak. Split first and "
                "shuffle the parts, or use shuffle(seed=..., reshuffle=False)"
            )
        super().__init__(source, count=count)
        self._count = count
        self.length = None if source.length is None else max(0, source.length - count)

    async def view(self, context: Context) -> View:
        view = await self.source_view(context)
        return view.through(max(0, view.length - self._count), lambda places: places + self._count)

    async def stream(self, context: Context, state: State) -> Stream:
        left = self._count if state is None else 0  # Any state lies past the skipped elements.
        async for chunk in context.open(self.source, state):
            if left < len(chunk.items):
                yield chunk.cut(left) if left else chunk
            left = max(0, left - len(chunk.items))


class Repeat(Node):
    kind = "repeat"

    def __init__(self, source: Node, count: int | None) -> None:
        if source.traits.live and count not in (0, 1):
            raise ArgumentError(
                "a live source has no second pass to repeat: give from_iterable a list or a "
                "generator function, or put cache() before repeat()"
            )
        super().__init__(source, count=count)
        self._rounds = ENDLESS if count is None else count
        if 0 in (source.length, count):
            self.length = 0
        elif source.length is not None:
            self.length = source.length * self._rounds
        elif count is None:
            self.length = ENDLESS
        self.declare(varies="", needs_epoch="", reshuffled=False)

    async def run(self, context: Context, state: State) -> Stream:
        number, upstream = state or (0, None)
        lineage = context.lineage
        rounds = self._rounds * (lineage.rounds or 1)
        while number < self._rounds and not context.stop.requested:
            empty = upstream is None  # A resumed round gave its elements before.
            inner = context.descend(path=(*lineage.path, number), rounds=rounds)
            async for chunk in inner.open(self.source, upstream):
                empty = False
                yield Chunk(chunk.items, partial(tagged, number, chunk.after))
                del chunk
            if empty and self._rounds == ENDLESS:
                return
            number, upstream = number + 1, None
