"""`skip`: all but the first elements."""

from asyncpipe.core import handover
from asyncpipe.core.chunk import State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.errors import ArgumentError
from asyncpipe.core.handover import Change
from asyncpipe.core.indexed import Order, Reordering
from asyncpipe.core.node import Node
from asyncpipe.core.traits import Needs


class Skip(Reordering):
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
        self.length = self.measure()

    def measure(self) -> float | None:
        return None if self.source.length is None else max(0, self.source.length - self._count)

    def upstream(self, context: Context) -> Context:
        return context.descend(sliced=True)

    def reorder(self, context: Context, order: Order) -> Order:
        return order.sliced(range(min(self._count, order.length), order.length))

    async def stream(self, context: Context, state: State) -> Stream:
        left = self._count if state is None else 0  # Any state lies past the skipped elements.
        async for chunk in context.open(self.source, state):
            if left < len(chunk.items):
                yield chunk.cut(left) if left else chunk
            left = max(0, left - len(chunk.items))

    def hand_over_stream(self, states: list[State], change: Change) -> State:
        if None in states:
            raise handover.refusal("a rank had not yet passed what its skip leaves out")
        return handover.convert(self.source, states, change)

    def needs_of_input(self, needs: Needs) -> Needs:
        return needs.moved()._replace(columns=True, most=needs.most and needs.most + self._count)
