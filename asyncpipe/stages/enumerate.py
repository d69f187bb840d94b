"""`enumerate`: each element with its number."""

from functools import partial
from operator import itemgetter

import numpy as np

from asyncpipe.core import blocks, handover
from asyncpipe.core.blocks import Block, Columnar
from asyncpipe.core.chunk import After, Chunk, State, Stream, numbered
from asyncpipe.core.context import Context
from asyncpipe.core.handover import Change
from asyncpipe.core.indexed import Joining, index_of
from asyncpipe.core.node import Node
from asyncpipe.core.order import LONGEST, Indices
from asyncpipe.core.split import Places
from asyncpipe.core.taking import Index, Part, combined
from asyncpipe.core.traits import Needs
from asyncpipe.elements.columnar import Values
from asyncpipe.elements.fields import as_tuples


class Enumerate(Joining):
    kind = "enumerate"
    servable = splits = True

    def __init__(self, source: Node, start: int) -> None:
        super().__init__(source, start=start)
        self._start, self.length = start, self.measure()
        # As a stream, it would number the elements and not their positions.
        self.indexed = self.joins and self.traits.has_gaps

    def measure(self) -> float | None:
        return self.source.length

    async def index(self, context: Context) -> Index:
        source = Part(await index_of(self.source, context))

        async def take(positions: Indices) -> Block:
            items = await source.peek(positions)
            source.drop(len(items) or 1)
            return _numbered(items, self._start, positions[: len(items)])

        order = source.index.order.by_position()
        return combined(order, take, source.expect, [source.index])

    def hand_over_stream(self, states: list[State], change: Change) -> State:
        count = max([count for count, _ in handover.started(states)], default=0)
        return [count, handover.convert_parts(self.source, states, change, itemgetter(1))]

    async def stream(self, context: Context, state: State) -> Stream:
        count, upstream = state or (0, None)
        place = context.lineage.split.places(count) if context.lineage.split else None
        async for chunk in context.open(self.source, upstream):
            if place:
                pairs = [(self._start + place(n), row) for n, row in enumerate(chunk.rows, count)]
                yield Chunk(pairs, partial(_in_the_whole, place, count, chunk.after))
            else:
                pairs = _numbered(chunk.items, self._start + count, np.arange(len(chunk.items)))
                yield Chunk(pairs, partial(numbered, count, chunk.after), chunk.tickets)
            count += len(pairs)

    def needs_of_input(self, needs: Needs) -> Needs:
        return needs.moved()._replace(most=needs.most)


def _numbered(block: Block, first: int, offsets: Indices) -> Block:
    if abs(first) >= LONGEST:
        return as_tuples([[first + offset for offset in offsets.tolist()], blocks.rows(block)])
    numbers = Values(offsets + first)
    return as_tuples([numbers if isinstance(block, Columnar) else numbers.rows(), block])


def _in_the_whole(place: Places, count: int, after: After, index: int) -> State:
    return [place(count + index) + 1, after(index)]
