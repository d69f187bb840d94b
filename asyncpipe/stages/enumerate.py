"""`enumerate`: each element with its number."""

from functools import partial

import numpy as np

from asyncpipe.core import blocks
from asyncpipe.core.blocks import Block, Columnar
from asyncpipe.core.chunk import After, Chunk, State, Stream, numbered
from asyncpipe.core.context import Context
from asyncpipe.core.node import Node
from asyncpipe.core.split import Places
from asyncpipe.core.traits import Needs
from asyncpipe.elements.columnar import Values
from asyncpipe.elements.fields import as_tuples


class Enumerate(Node):
    kind = "enumerate"
    servable = splits = True

    def __init__(self, source: Node, start: int) -> None:
        super().__init__(source, start=start)
        self._start, self.length = start, source.length

    async def run(self, context: Context, state: State) -> Stream:
        count, upstream = state or (0, None)
        place = context.lineage.split.places(count) if context.lineage.split else None
        async for chunk in context.open(self.source, upstream):
            if place:
                pairs = [(self._start + place(n), row) for n, row in enumerate(chunk.rows, count)]
                yield Chunk(pairs, partial(_in_the_whole, place, count, chunk.after))
            else:
                pairs = _numbered(chunk.items, self._start + count)
                yield Chunk(pairs, partial(numbered, count, chunk.after), chunk.tickets)
            count += len(pairs)

    def needs_of_input(self, needs: Needs) -> Needs:
        return needs.moved()._replace(most=needs.most)


def _numbered(block: Block, first: int) -> Block:
    if isinstance(block, Columnar) and abs(first) < 1 << 62:
        return as_tuples([Values(np.arange(first, first + len(block))), block])
    return list(enumerate(blocks.rows(block), first))


def _in_the_whole(place: Places, count: int, after: After, index: int) -> State:
    return [place(count + index) + 1, after(index)]
