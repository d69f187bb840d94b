"""`enumerate`: each element with its number."""

from functools import partial

import numpy as np

from asyncpipe.core import blocks
from asyncpipe.core.blocks import Block, Columnar
from asyncpipe.core.chunk import Chunk, State, Stream, numbered
from asyncpipe.core.context import Context
from asyncpipe.core.node import Node
from asyncpipe.core.traits import Needs
from asyncpipe.elements.columnar import Values
from asyncpipe.elements.fields import as_tuples


class Enumerate(Node):
    kind = "enumerate"
    servable = True

    def __init__(self, source: Node, start: int) -> None:
        super().__init__(source, start=start)
        self._start, self.length = start, source.length

    async def run(self, context: Context, state: State) -> Stream:
        count, upstream = state or (0, None)
        async for chunk in context.open(self.source, upstream):
            pairs = _numbered(chunk.items, self._start + count)
            yield Chunk(pairs, partial(numbered, count, chunk.after), chunk.tickets)
            count += len(pairs)

    def needs_of_input(self, needs: Needs) -> Needs:
        return needs.moved()._replace(most=needs.most)


def _numbered(block: Block, first: int) -> Block:
    if isinstance(block, Columnar) and abs(first) < 1 << 62:
        return as_tuples([Values(np.arange(first, first + len(block))), block])
    return list(enumerate(blocks.rows(block), first))
