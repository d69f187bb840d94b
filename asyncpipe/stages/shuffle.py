"""`shuffle`: a full permutation of an indexed source, or a buffer over any stream."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from asyncpipe.core.chunk import After, Chunk, State, Stream, join
from asyncpipe.core.context import Context
from asyncpipe.core.errors import ArgumentError, StateError
from asyncpipe.core.indexed import Order, Reordering
from asyncpipe.core.node import Node
from asyncpipe.core.pace import Pace
from asyncpipe.core.randomness import Permutation, derive, draws_below
from asyncpipe.core.replay import WAY_OUT, Replay, bookmark
from asyncpipe.core.spans import Mark, Span

_SMALLEST_BLOCK = 128
_DRAWS_AT_ONCE = 4096


class _State(NamedTuple):
    bookmark: State = None  # From the oldest element held.
    drained: int = 0


class Shuffle(Reordering):
    kind = "shuffle"

    def __init__(self, source: Node, size: int | None, seed: int | None, reshuffle: bool) -> None:
        if size is None and not source.indexed:
            raise ArgumentError(
                "shuffle() without a size needs an indexed source (range, a sequence, arrays or a "
                f"file list), and this is {source.name}. Shuffle before that stage, or give a "
                "buffer size, as in shuffle(10_000)"
            )
        super().__init__(source, buffer_size=size, reshuffle=reshuffle)
        if size is not None:
            self.indexed = False
            self.declare_replay()
        self._size, self._reshuffle = size or 0, reshuffle
        self.length = source.length
        self.declare_random(seed, varies=reshuffle)
        self.declare(reshuffled=self.traits.reshuffled or reshuffle)

    def reorder(self, context: Context, order: Order) -> Order:
        key = context.random_key(self, varies=self._reshuffle)
        return order.through(order.length, Permutation(order.length, key))

    async def stream(self, context: Context, state: State) -> Stream:
        saved, drained = _State(*state or ())
        key = context.random_key(self, varies=self._reshuffle)
        replay = Replay(context, self.source, saved)
        pool, newest = _Pool(self._size, key, replay), replay.origin
        async for span in replay.spans:
            if drained and span.stop > replay.newest:
                raise StateError(
                    "cannot resume: the input of shuffle is longer than when the state was saved. "
                    + WAY_OUT
                )
            newest = Mark(span.stop, span.at)
            if chunks := pool.exchange(span):
                yield join(chunks)
            del span, chunks
        held, pace = pool.items, Pace(context)
        order = Permutation(len(held), derive(key, "drain"))
        while drained < len(held):
            slots = order(np.arange(drained, min(drained + pace.next_size(), len(held)))).tolist()
            items = [held[slot] for slot in slots]
            for slot in slots:
                held[slot] = None
            yield Chunk(items, partial(_draining, pool.oldest, newest, drained))
            drained += len(slots)


class _Pool:
    """Each input takes a random slot, and what was there comes out.

    The slots depend only on the key and the position, so replaying the input from the oldest
    element held fills them again. Ages are kept by block, to keep few marks and little work.
    """

    def __init__(self, size: int, key: int, replay: Replay) -> None:
        self.items: list[Any] = [None] * min(size, replay.oldest)
        self.oldest = replay.origin
        self._size, self._key = size, key
        self._silent_until = replay.newest
        self._block = max(_SMALLEST_BLOCK, size // 4)
        self._marks = {replay.oldest // self._block: replay.origin}
        self._filled_in = np.empty(0, np.int64)  # For each slot, the block of its element.
        self._drawn, self._drawn_from = np.empty(0, np.int64), 0

    def exchange(self, span: Span) -> list[Chunk]:
        chunks, pool, rows, position = [], self.items, span.rows, span.start
        while position < span.stop:
            stop = min(span.stop, (position // self._block + 1) * self._block)
            if position < self._size:
                stop = min(stop, self._size)
                pool += rows[position - span.start : stop - span.start]
            else:
                out = []
                items = rows[position - span.start : stop - span.start]
                for slot, item in zip(self._slots(position, stop).tolist(), items, strict=True):
                    out.append(pool[slot])
                    pool[slot] = item
                first = max(position, self._silent_until)
                if first < stop:
                    after = partial(_streaming, self.oldest, span.at, first)
                    chunks.append(Chunk(out[first - position :], after))
            position = stop
            if position % self._block == 0:
                self._end_block(Mark(position, span.at))
        return chunks

    def _slots(self, start: int, stop: int) -> Any:
        if stop > self._drawn_from + len(self._drawn):
            self._drawn_from = start - start % self._block
            count = self._block * max(1, _DRAWS_AT_ONCE // self._block)
            self._drawn = draws_below(self._size, self._key, self._drawn_from, count)
        return self._drawn[start - self._drawn_from : stop - self._drawn_from]

    def _end_block(self, end: Mark) -> None:
        block = end.position // self._block - 1
        self._marks[block + 1] = end
        if end.position <= self._size:
            return
        first = self.oldest.position // self._block
        if not len(self._filled_in):
            self._filled_in = np.maximum(np.arange(self._size) // self._block, first)
        start = max(self._size, end.position - self._block)
        self._filled_in[self._slots(start, end.position)] = block
        oldest = int(self._filled_in.min())
        self.oldest = self._marks[oldest]
        for stale in range(first, oldest):
            del self._marks[stale]


def _streaming(oldest: Mark, at: After, first: int, index: int) -> State:
    return _State(bookmark(oldest, Mark(first + index + 1, at)))


def _draining(oldest: Mark, newest: Mark, drained: int, index: int) -> State:
    return _State(bookmark(oldest, newest), drained + index + 1)
