"""`take`: the first elements."""

from functools import partial

from asyncpipe.core.chunk import Chunk, State, Stream, numbered
from asyncpipe.core.context import Context
from asyncpipe.core.indexed import Order, Reordering
from asyncpipe.core.node import Node
from asyncpipe.core.traits import Needs


class Take(Reordering):
    kind = "take"

    def __init__(self, source: Node, count: int) -> None:
        super().__init__(source, count=count)
        self._count = count
        self.length = None if source.length is None else min(source.length, count)

    def reorder(self, context: Context, order: Order) -> Order:
        return order._replace(length=min(order.length, self._count))

    async def stream(self, context: Context, state: State) -> Stream:
        taken, upstream = state or (0, None)
        source = context.open(self.source, upstream)
        while taken < self._count and (chunk := await anext(source, None)) is not None:
            items = chunk.items[: self._count - taken]
            yield Chunk(items, partial(numbered, taken, chunk.after))
            taken += len(items)

    def needs_of_input(self, needs: Needs) -> Needs:
        return needs.moved()._replace(most=min(self._count, needs.most or self._count))
