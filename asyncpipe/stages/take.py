"""`take`: the first elements."""

from functools import partial
from operator import itemgetter

from asyncpipe.core import handover
from asyncpipe.core.chunk import Chunk, State, Stream, numbered
from asyncpipe.core.context import Context
from asyncpipe.core.handover import Change
from asyncpipe.core.indexed import Order, Reordering
from asyncpipe.core.node import Node
from asyncpipe.core.traits import Needs


class Take(Reordering):
    kind = "take"

    def __init__(self, source: Node, count: int) -> None:
        super().__init__(source, count=count)
        self._count = count
        self.length = self.measure()

    def measure(self) -> float | None:
        return None if self.source.length is None else min(self.source.length, self._count)

    def upstream(self, context: Context) -> Context:
        return context.descend(sliced=True)

    def reorder(self, context: Context, order: Order) -> Order:
        return order.sliced(range(min(order.length, self._count)))

    async def stream(self, context: Context, state: State) -> Stream:
        taken, upstream = state or (0, None)
        source = context.open(self.source, upstream)
        while taken < self._count and (chunk := await anext(source, None)) is not None:
            items = chunk.items[: self._count - taken]
            yield Chunk(items, partial(numbered, taken, chunk.after))
            taken += len(items)

    def hand_over_stream(self, states: list[State], change: Change) -> State:
        """What the ranks together had still to take is shared among the new ones."""
        taken = [state[0] if state else 0 for state in states if state is not handover.ENDED]
        left = sum(self._count - count for count in taken)
        own = len(range(change.rank, left, change.ranks))
        upstream = handover.convert_parts(self.source, states, change, itemgetter(1))
        return [self._count - own, upstream]

    def needs_of_input(self, needs: Needs) -> Needs:
        return needs.moved()._replace(most=min(self._count, needs.most or self._count))
