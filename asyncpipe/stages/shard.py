"""`shard`: every n-th element."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from asyncpipe.core import blocks
from asyncpipe.core.blocks import Block
from asyncpipe.core.chunk import After, Chunk, State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.errors import PipelineError
from asyncpipe.core.indexed import Order, Reordering, elements_given, rewound
from asyncpipe.core.node import ENDLESS, Node
from asyncpipe.core.ranks import cannot_reshard, refuse_disagreement
from asyncpipe.core.spans import Span, spans
from asyncpipe.core.traits import Needs

if TYPE_CHECKING:
    from asyncpipe.core.indexed import Indices


class _StreamState(NamedTuple):
    read: int = 0
    upstream: State = None
    given: int = 0


class Shard(Reordering):
    kind = "shard"
    reshards = True

    def __init__(self, source: Node, num_shards: int, index: int, remainder: str) -> None:
        refuse_disagreement(source.traits)
        super().__init__(source, num_shards=num_shards, index=index, remainder=remainder)
        self.num_shards, self.rank, self.remainder = num_shards, index, remainder
        traits = self.traits
        self.declare(
            shards=(*traits.shards, (num_shards, index)),
            needs_epoch=traits.needs_epoch or traits.varies,
        )
        length = source.length
        self.length = length if length is None or length == ENDLESS else self._share(int(length))

    def _share(self, total: int) -> int:
        rounded_up = {"drop": 0, "keep": self.num_shards - 1 - self.rank}
        return (total + rounded_up.get(self.remainder, self.num_shards - 1)) // self.num_shards

    def upstream(self, context: Context) -> Context:
        lineage = context.lineage
        epoch = lineage.epoch if lineage.numbered else 0
        return context.descend(epoch=epoch, before_shard=True, dealt=0)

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

        def own(positions: Indices) -> Indices:
            places = positions * self.num_shards + (dealt + self.rank)
            return places % order.length if self.remainder == "pad" else places

        return order.through(self._share(max(0, order.length - dealt)), own)

    async def stream(self, context: Context, state: State) -> Stream:
        read, upstream, given = _StreamState(*state or ())
        ranks, dealt = self.num_shards, context.lineage.dealt
        # With equal counts an element is held until its round, one for each rank, is complete.
        lag = 0 if self.remainder == "keep" else ranks - 1 - self.rank
        held: Block = []  # The end of the input so far, from the start of its last round.
        span: Span | None = None
        async for span in spans(self.upstream(context).open(self.source, upstream), read, upstream):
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
                yield Chunk(own, partial(_state, span.at, due, ranks, given))
                given += len(own)
        if span is not None and not context.status.draining:
            self._check_enough(span.stop, context)
        if span is not None and len(held) and self.remainder == "pad":
            padding = blocks.take(held, np.array([self.rank % len(held)]))
            yield Chunk(padding, partial(_state, span.at, span.stop, 0, given))

    def needs_of_input(self, needs: Needs) -> Needs:
        # As columns, the other ranks' elements never become rows.
        return needs.moved()._replace(held=needs.held or self.remainder != "keep", columns=True)

    def reshard(self, states: list[State], dealt: int) -> tuple[int, State]:
        """Level ranks have together used a prefix of the input, so the new ones deal the rest."""
        if self.indexed:
            counts = list(map(elements_given, states))
            furthest = _StreamState(upstream=next(filter(None, states), None))
        else:
            saved = [_StreamState(*state or ()) for state in states]
            counts, furthest = [each.given for each in saved], max(saved, key=lambda s: s.read)
        dealt += sum(counts)
        is_level = counts == sorted(counts, reverse=True) and counts[0] - counts[-1] <= 1
        if not is_level or furthest.read > dealt:
            raise cannot_reshard(f"the ranks were not level: they had received {counts} elements")
        if self.indexed or not any(states):
            return dealt, rewound(furthest.upstream)
        return furthest.read, furthest._replace(given=0)


def _state(at: After, first: int, step: int, given: int, index: int) -> State:
    read = first + index * step
    return _StreamState(read, at(read), given + index + 1)
