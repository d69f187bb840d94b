"""One of several inputs that a stage takes from a few elements at a time."""

from functools import partial

from asyncpipe.core.blocks import Block
from asyncpipe.core.buffer import Buffer
from asyncpipe.core.chunk import After, Chunk, State, constant
from asyncpipe.core.context import Context
from asyncpipe.core.node import Node
from asyncpipe.core.spans import state_at
from asyncpipe.core.stopping import Status


class Cursor:
    """`items[offset:]` are still to be taken, and `at(n)` is the state once `items[:n]` are."""

    def __init__(self, state: State) -> None:
        self.items: Block = []
        self.offset = self._length = 0
        self.at: After = partial(constant, state)
        self._after: After = self.at

    @property
    def available(self) -> int:
        return self._length - self.offset

    def load(self, chunk: Chunk | None) -> bool:
        """Move on to the next chunk; False at the end of the input."""
        if chunk is None:
            return False
        self.at = partial(state_at, 0, self._after, self._length - 1, chunk.after)
        self._length = len(chunk.items)
        self.items, self._after, self.offset = chunk.items, chunk.after, 0
        return True

    def take(self, count: int) -> Block:
        """Taking the last element lets go of them all."""
        items, start = self.items, self.offset
        self.offset += count
        if self.offset == len(items):
            self.items = []
        return items if count == len(items) else items[start : self.offset]


class InputCursor(Cursor):
    """Reads its input ahead, so that all inputs work at once, unless that could lose a message."""

    def __init__(self, context: Context, source: Node, state: State, slot: int) -> None:
        super().__init__(state)
        self.status = Status(consumer=context.status)  # Of this input alone.
        self._stream = context.replace(status=self.status).open_ahead(source, state, slot)
        self._buffer = None
        if not source.traits.on_demand:
            self._buffer = Buffer(context, self._stream, optional=True)

    async def refill(self) -> bool:
        """Wait until something is available; False at the end of the input. Raises `Stopped`."""
        if self.available:
            return True
        return self.load(await (self._buffer.get() if self._buffer else anext(self._stream, None)))
