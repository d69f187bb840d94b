"""`shard`: every n-th element."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from functools import partial
from typing import NamedTuple

import numpy as np

from asyncpipe.core import blocks, handover
from asyncpipe.core.blocks import Block
from asyncpipe.core.chunk import After, Chunk, State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.cuts import ALL, Cut, Deal, without_given
from asyncpipe.core.errors import PipelineError
from asyncpipe.core.handover import ENDED, Change, Debt
from asyncpipe.core.holding import Until
from asyncpipe.core.indexed import Order, Reordering, index_of
from asyncpipe.core.node import ENDLESS, Node
from asyncpipe.core.order import Blocks, Indices
from asyncpipe.core.ranks import refuse_disagreement
from asyncpipe.core.spans import Span, Spans, spans
from asyncpipe.core.taking import Index
from asyncpipe.core.traits import Needs


class _StreamState(NamedTuple):
    read: int = 0
    upstream: State = None
    given: int = 0
    cuts: Sequence[Cut] = ()

    def stored(self) -> State:
        return self if self.cuts else self[:3]


class Shard(Reordering):
    kind = "shard"
    takes_back = True

    def __init__(self, source: Node, num_shards: int, index: int, remainder: str) -> None:
        # An index keeps a position for each record that is skipped.
        refuse_disagreement(source.traits._replace(lossy="") if source.indexable else source.traits)
        super().__init__(source, num_shards=num_shards, index=index, remainder=remainder)
        self.remainder = remainder
        traits = self.traits
        self.declare(
            shards=(*traits.shards, (num_shards, index)),
            needs_epoch=traits.needs_epoch or traits.varies,
        )
        self.length = self.measure()

    @property
    def num_shards(self) -> int:
        return self.traits.shards[-1][0]

    @property
    def rank(self) -> int:
        return self.traits.shards[-1][1]

    def measure(self) -> float | None:
        length = self.source.length
        return length if length is None or length == ENDLESS else self._share(int(length))

    def _share(self, total: int) -> int:
        rounded_up = {"drop": 0, "keep": self.num_shards - 1 - self.rank}
        return (total + rounded_up.get(self.remainder, self.num_shards - 1)) // self.num_shards

    def upstream(self, context: Context) -> Context:
        lineage = context.lineage
        epoch = lineage.epoch if lineage.numbered else 0
        return context.descend(epoch=epoch, before_shard=True, dealt=0)

    async def index(self, context: Context) -> Index:
        index = await self.piece_source(context, self.num_shards, 0)
        return index._replace(order=self.reorder(context, index.order))

    async def piece_source(self, context: Context, source: int, first_ranks: int) -> Index:
        """The input, in the order that it has for `source` ranks."""
        ranks = source * context.lineage.ranks
        return await index_of(self.source, self.upstream(context).descend(ranks=ranks))

    def check_can_deal_again(self) -> None:
        pass

    async def deal(
        self, index: Callable[[int], Awaitable[Index]], earlier: tuple[Cut, ...]
    ) -> Deal:
        order = (await index(len(earlier[0]))).order
        deal = Deal([], range(order.length), len(earlier[0]), self.remainder)
        return deal.after(earlier, self.num_shards, order.settles)

    def _check_enough(self, total: int, context: Context) -> None:
        """Fail on every rank at once, where some would otherwise wait for the others forever."""
        endless = self.remainder == "keep" and context.lineage.rounds == ENDLESS
        if 0 < total < self.num_shards and (self.remainder == "drop" or endless):
            raise PipelineError(
                f"there are {self.num_shards} shards but only {total} elements, so some ranks "
                "would get nothing. Shard the records rather than the files, or use remainder='pad'"
            )

    def reorder(self, context: Context, order: Order) -> Order:
        dealt = context.lineage.dealt
        self._check_enough(order.length, context)

        count, first = self._share(max(0, order.length - dealt)), dealt + self.rank
        places = range(first, first + count * self.num_shards, self.num_shards)
        if self.remainder != "pad":
            return order.sliced(places)
        own = order._replace(locate=partial(_wrapping, order)).sliced(places)
        return own._replace(blocks=own.blocks and partial(_with_padding, own.blocks))

    async def stream(self, context: Context, state: State) -> Stream:
        read, upstream, given, cuts = _StreamState(*state or ())
        ranks, dealt = self.num_shards, context.lineage.dealt
        # With equal counts an element is held until its round, one for each rank, is complete.
        lag = 0 if self.remainder == "keep" else ranks - 1 - self.rank
        held: Block = []  # The end of the input so far, from the start of its last round.
        span: Span | None = None
        inputs = spans(self.upstream(context).open(self.source, upstream), read, upstream)
        inputs = context.scope.streams[inputs] = _left_after(cuts, inputs)
        async for span in inputs:
            items = blocks.concat([held, span.items]) if len(held) else span.items
            start = span.start - len(held)
            first = (dealt + self.rank - start) % ranks
            own = items[first : max(0, len(items) - lag) : ranks]
            due = start + first + lag + 1
            if len(own) and due <= span.start:  # Given with the previous span.
                own, due = own[1:], due + ranks
            if self.remainder != "keep":
                held = items[len(items) - (span.stop - dealt) % ranks :]
            if len(own):
                yield Chunk(own, partial(_state, span.at, due, ranks, given, cuts))
                given += len(own)
        if span is not None and not (context.status.draining or cuts):
            self._check_enough(span.stop, context)
        if span is not None and len(held) and self.remainder == "pad":
            padding = blocks.take(held, np.array([self.rank % len(held)]))
            yield Chunk(padding, partial(_state, span.at, span.stop, 0, given, cuts))

    def needs_of_input(self, needs: Needs) -> Needs:
        # As columns, the other ranks' elements never become rows.
        return needs.moved()._replace(held=needs.held or self.remainder != "keep", columns=True)

    def hand_over_stream(self, states: list[State], change: Change) -> State:
        """The new ranks read on from where the slowest stood, and leave out what was given."""
        going = [_StreamState(*state or ()) for state in states if state is not ENDED]
        slowest, furthest = min(going, key=_read), max(going, key=_read)
        upstream, alike = slowest.upstream, change.for_one()
        if alike.affects(self.source):
            if (len(going) < self.num_shards and not change.old_ranks) or len(going) < len(states):
                raise handover.refusal(
                    "a mix before shard must change its weights at one place on all ranks, so each "
                    "needs the list of every rank's state, from one pass"
                )
            between = Debt(alike.former(self.source, 0), [upstream, furthest.read - slowest.read])
            upstream = handover.convert_input(self, [furthest.upstream], [between], alike)
        if not change.old_ranks:
            return slowest._replace(upstream=upstream).stored()
        cut = [ALL if state is ENDED else _StreamState(*state or ()).given for state in states]
        earlier = slowest.cuts or ([[change.dealt]] if change.dealt else [])
        return _StreamState(slowest.read, upstream, 0, [*earlier, cut])

    async def leftovers(self, context: Context, state: State) -> Stream:
        """The part of the input that some ranks had read with the former weights."""
        upstream, count = state
        async for items, after, _ in context.open_ahead(Until(self.source, count), upstream, 1):
            yield Chunk(items, partial(_left, count, after))
            count -= len(items)


def _wrapping(order: Order, positions: Indices) -> Indices:
    return order.locate(positions % order.length)


def _with_padding(blocks_of: Callable[[int], Blocks], count: int) -> Blocks:
    """A repeated element lies beyond the input's blocks, so it gets one of its own."""
    found = blocks_of(count)
    return Blocks.joined([found, Blocks.even(count - int(found.edges[-1]), 1, 1)])


def _read(state: _StreamState) -> int:
    return state.read


def _left(count: int, after: After, index: int) -> State:
    return [after(index), count - index - 1]


def _state(at: After, first: int, step: int, given: int, cuts: Sequence[Cut], index: int) -> State:
    read, upstream = at(first + index * step)
    return _StreamState(read, upstream, given + index + 1, cuts).stored()


async def _left_after(cuts: Sequence[Cut], inputs: Spans) -> Spans:
    """The elements that no earlier rank was given, numbered anew. `at` adds the old number."""
    async with aclosing(inputs):
        async for span in inputs:
            span = span._replace(at=partial(_with_number, span.at))
            for cut in cuts:
                span = without_given(span, cut)
            if len(span.items):
                yield span
            del span


def _with_number(at: After, position: int) -> State:
    return position, at(position)
