"""`enumerate`: each element with its number."""

from functools import partial

from asyncpipe.core.chunk import Chunk, State, Stream, numbered
from asyncpipe.core.context import Context
from asyncpipe.core.node import Node
from asyncpipe.core.traits import Needs


class Enumerate(Node):
    kind = "enumerate"
    servable = True

    def __init__(self, source: Node, start: int) -> None:
        super().__init__(source, start=start)
        self._start, self.length = start, source.length

    async def run(self, context: Context, state: State) -> Stream:
        count, upstream = state or (0, None)
        async for chunk in context.open(self.source, upstream):
            pairs = list(enumerate(chunk.rows, self._start + count))
            yield Chunk(pairs, partial(numbered, count, chunk.after), chunk.tickets)
            count += len(pairs)

    def needs_of_input(self, needs: Needs) -> Needs:
        return needs.passed_on()._replace(most=needs.most)
