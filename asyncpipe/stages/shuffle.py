"""`shuffle`: a full permutation of an indexed source, or a buffer over any stream."""

import logging
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from asyncpipe.core import checks
from asyncpipe.core.blocks import Block
from asyncpipe.core.chunk import After, Chunk, State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.errors import ArgumentError, StateError
from asyncpipe.core.handover import Change
from asyncpipe.core.holding import Holding
from asyncpipe.core.indexed import Index, Reordering, index_of, require_index
from asyncpipe.core.node import Node
from asyncpipe.core.pace import Pace
from asyncpipe.core.randomness import Permutation, derive, draws_below
from asyncpipe.core.replay import WAY_OUT, Replay, bookmark
from asyncpipe.core.spans import Mark, Span
from asyncpipe.core.traits import Needs
from asyncpipe.elements.slots import Slots, where_best
from asyncpipe.index.shuffling import WINDOW_BYTES, shuffled

_SHORTEST_PERIOD = 128
_DRAWS_AT_ONCE = 4096
_MOST_VIRTUAL_RANKS = 1 << 16
_OR_A_BUFFER = ", or give a buffer size, as in shuffle(10_000)"

logger = logging.getLogger("asyncpipe")


class _State(NamedTuple):
    bookmark: State = None  # From the oldest element held.
    drained: int = 0


class Shuffle(Reordering, Holding):
    kind = "shuffle"

    def __init__(
        self,
        source: Node,
        size: int | None,
        seed: int | None,
        reshuffle: bool,
        window_bytes: int | None,
        virtual_ranks: int | None,
    ) -> None:
        blocks = {"window_bytes": window_bytes, "virtual_ranks": virtual_ranks}
        given = {name: checks.integer(name, n) for name, n in blocks.items() if n is not None}
        if size is None:
            require_index("shuffle() without a size", source, _OR_A_BUFFER)
        elif given:
            raise ArgumentError(
                f"{next(iter(given))} is for the shuffle of indexed files: leave the size out"
            )
        if (virtual_ranks or 0) > _MOST_VIRTUAL_RANKS:
            raise ArgumentError(f"virtual_ranks can be at most {_MOST_VIRTUAL_RANKS:,}")
        super().__init__(source, buffer_size=size, reshuffle=reshuffle, **given)
        if size is not None:
            self.indexed = False
            self.declare_replay()
        self._size, self._reshuffle = size or 0, reshuffle
        self.length = self.measure()
        self.declare_random(seed, varies=reshuffle)
        self.declare(reshuffled=self.traits.reshuffled or reshuffle)

    def measure(self) -> float | None:
        return self.source.length

    async def index(self, context: Context) -> Index:
        index = await index_of(self.source, context.descend(ranks=1, sliced=False))
        order, key = index.order, context.random_key(self, varies=self._reshuffle)
        if order.blocks is None:
            return index._replace(order=order.through(order.length, Permutation(order.length, key)))
        virtual_ranks, ranks = self.settings.get("virtual_ranks"), context.lineage.ranks
        if virtual_ranks is None and context.lineage.sliced and not self._reshuffle:
            virtual_ranks = 1  # A split into training and validation must not depend on the ranks.
        if virtual_ranks and virtual_ranks % ranks:
            logger.warning(
                "several of the %d ranks will read the same blocks. Give shuffle a virtual_ranks "
                "that is a multiple of their number", ranks,
            )  # fmt: skip
        window_bytes = self.settings.get("window_bytes", WINDOW_BYTES)
        return index._replace(
            order=await shuffled(context, order, key, window_bytes, virtual_ranks)
        )

    def owes(self, state: State) -> bool:
        return not self.indexed and super().owes(state)

    def hand_over_stream(self, states: list[State], change: Change) -> State:
        return Holding.hand_over(self, states, change)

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
            items = await pool.slots.prepare(span.items)
            if chunk := await where_best(items, partial(pool.exchange, span, items)):
                yield chunk
            del span, items, chunk
        held, pace = pool.slots, Pace(context)
        order, element_bytes = Permutation(held.count, derive(key, "drain")), held.element_bytes
        while drained < held.count:
            stop = min(drained + pace.next_size(element_bytes), held.count)
            after = partial(_draining, pool.oldest, newest, drained)
            yield Chunk(held.remove(order(np.arange(drained, stop))), after)
            drained = stop

    def needs_of_input(self, needs: Needs) -> Needs:
        if self.indexed:
            return needs.moved()._replace(held=True)
        # Columns take a fraction of the memory, and rows that are made late are used while warm.
        return Needs(columns=True, unseen=needs.unseen, scattered=True, lazy=needs.lazy)


class _Pool:
    """Each input takes a random slot, and what was there comes out.

    The slots depend only on the key and the position, so replaying the input from the oldest
    element held fills them again. Ages are kept by period, to keep few marks and little work.
    """

    def __init__(self, size: int, key: int, replay: Replay) -> None:
        self.slots = Slots(size, min(size, replay.oldest))
        self.oldest = replay.origin
        self._size, self._key = size, key
        self._silent_until = max(size, replay.newest)
        self._period = max(_SHORTEST_PERIOD, size // 4)
        self._marks = {replay.oldest // self._period: replay.origin}
        self._filled_in = np.empty(0, np.int64)  # For each slot, the period of its element.
        self._drawn, self._drawn_from = np.empty(0, np.int64), 0

    def exchange(self, span: Span, items: Block) -> Chunk | None:
        filling = min(len(items), max(0, self._size - span.start))
        if filling:
            self.slots.append(items[:filling])
            items = items[filling:]
        drawn = self._slots(span.start + filling, span.stop) if len(items) else None
        oldest = [self.oldest]  # In each period that the span reaches into.
        for end in range(span.start - span.start % self._period, span.stop + 1, self._period)[1:]:
            self._end_period(Mark(end, span.at))
            oldest.append(self.oldest)
        if drawn is None:
            return None
        out, first = self.slots.exchange(drawn, items), max(span.start, self._silent_until)
        if first >= span.stop:
            return None
        oldest = oldest[first // self._period - span.start // self._period :]
        after = partial(_streaming, oldest, self._period, span.at, first)
        return Chunk(out[first - span.stop :], after)

    def _slots(self, start: int, stop: int) -> Any:
        if stop > self._drawn_from + len(self._drawn):
            self._drawn_from = start - start % self._period
            count = max(stop + -stop % self._period - self._drawn_from, _DRAWS_AT_ONCE)
            self._drawn = draws_below(self._size, self._key, self._drawn_from, count)
        return self._drawn[start - self._drawn_from : stop - self._drawn_from]

    def _end_period(self, end: Mark) -> None:
        period = end.position // self._period - 1
        self._marks[period + 1] = end
        if end.position <= self._size:
            return
        first = self.oldest.position // self._period
        if not len(self._filled_in):
            self._filled_in = np.maximum(np.arange(self._size) // self._period, first)
        start = max(self._size, end.position - self._period)
        self._filled_in[self._slots(start, end.position)] = period
        oldest = int(self._filled_in.min())
        self.oldest = self._marks[oldest]
        for stale in range(first, oldest):
            del self._marks[stale]


def _streaming(oldest: list[Mark], period: int, at: After, first: int, index: int) -> State:
    held_from = oldest[(first + index) // period - first // period]
    return _State(bookmark(held_from, Mark(first + index + 1, at)))


def _draining(oldest: Mark, newest: Mark, drained: int, index: int) -> State:
    return _State(bookmark(oldest, newest), drained + index + 1)
