"""`prefetch`: works ahead of the next stage."""

from asyncpipe.core.buffer import Buffer
from asyncpipe.core.chunk import State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.node import Node, Passing
from asyncpipe.core.traits import Needs

_ENOUGH_BYTES = 256 << 20


class Prefetch(Passing):
    kind = "prefetch"
    splits = True

    def __init__(self, source: Node, size: int | None) -> None:
        super().__init__(source)
        self._size = size
        self.declare_buffer()

    async def run(self, context: Context, state: State) -> Stream:
        stream = context.open_ahead(self.source, state)
        buffer = Buffer(context, stream, self._size, enough_bytes=_ENOUGH_BYTES)
        # One chunk at a time, so that what the consumer holds is not a second buffer.
        while (ready := await buffer.get(everything=False)) is not None:
            yield ready
            del ready

    def needs_of_input(self, needs: Needs) -> Needs:
        ahead = needs.moved()._replace(held=True, buffered=True, most_ahead=self._size)
        return ahead._replace(most=needs.most, last=needs.last)
