"""The buffer between two tasks: one reads a stream ahead, the other takes what is ready."""

import asyncio
import math
from collections import deque
from contextlib import AbstractAsyncContextManager, aclosing, nullcontext
from typing import Any

from asyncpipe.core.chunk import Chunk, Stream, join, stays_apart
from asyncpipe.core.context import Context
from asyncpipe.core.memory import Hold, weigh_all
from asyncpipe.core.scope import Signal, is_our_cancel
from asyncpipe.core.threads import raisable

_MOST_DEPTH = 256
# Many small objects that wait go cold in the processor's cache, which costs more than it hides.
_ENOUGH_ELEMENTS = 512
_MANY, _SMALL_ELEMENT, _CACHE_BYTES = 64, 16 << 10, 256 << 10  # Fewer do, if they fill it.


class _Depth:
    chunks = 4


class Buffer:
    """Reads ahead by `size` elements or, for None, by a depth that grows while that helps.

    It stays within the memory budget. An error is raised after the chunks that came before it.
    `arrived` may be shared between buffers, and each pull is made inside `limit`. It is released
    when its stage ends, unless it is `one_of_many`, which the stage should not have to remember.
    One that the user did not ask for is `optional`, and reads nothing ahead of a stage on demand.
    """

    def __init__(
        self,
        context: Context,
        stream: Stream,
        size: int | None = None,
        *,
        enough_bytes: int = 8 << 20,
        most_bytes: float = math.inf,
        arrived: Signal | None = None,
        limit: AbstractAsyncContextManager[Any] | None = None,
        one_of_many: bool = False,
        optional: bool = False,
    ) -> None:
        self.arrived = arrived or Signal()
        self.ended = False
        self._error: BaseException | None = None
        self._chunks: deque[tuple[Chunk, int]] = deque()
        self._count = 0
        self._size = size
        self._enough_bytes, self._most_bytes = enough_bytes, most_bytes
        self._learned = context.learned(_Depth)
        self._depth = self._learned.chunks
        self._status = context.status if optional else None
        self._asked = False
        self.was_full = False
        self.bytes_read = 0
        self._hold = Hold(context.shared.budget, context.meter)
        self._taken = Signal()
        if not one_of_many:
            context.scope.defer(self.release)
        context.spawn(self._fill(stream, limit or nullcontext()))

    @property
    def ready(self) -> bool:
        """Whether `take` has something to give or to say."""
        return bool(self._chunks) or self.ended

    async def get(self, *, everything: bool = True) -> Chunk | None:
        """Wait for what comes next; None is the end."""
        while not self.ready:
            self.ask()
            await self.arrived.wait()
        return self.take(everything=everything)

    def ask(self) -> None:
        """The consumer wants a chunk, and none is ready."""
        self.missed()
        self._asked = True
        self._taken.wake()

    def resize(self, size: int) -> None:
        self._size = size
        self._taken.wake()

    def missed(self) -> None:
        """The consumer has to wait. If the reader had to as well, more depth would have helped."""
        if self.was_full and self._depth < _MOST_DEPTH:
            self._learned.chunks = self._depth = 2 * self._depth
        self.was_full = False

    def take(self, *, everything: bool = True) -> Chunk | None:
        """Once `ready`: all that is worth joining, or just the first chunk; None is the end."""
        if not self._chunks:
            if self._error is not None:
                try:
                    raise self._error
                finally:
                    self._error = None
            return None
        taken = [self._chunks.popleft()]
        if everything and not stays_apart(taken[0][0].items):
            while self._chunks and not stays_apart(self._chunks[0][0].items):
                taken.append(self._chunks.popleft())
        chunk = join([chunk for chunk, _ in taken])
        self._count -= len(chunk.items)
        self._hold.set(self._hold.size - sum(weight for _, weight in taken))
        self._taken.wake()
        return chunk

    async def _fill(self, stream: Stream, limit: AbstractAsyncContextManager[Any]) -> None:
        try:
            # Closed by the task that pulled it, which the user's cancel scopes insist on.
            async with aclosing(stream):
                while True:
                    while self._status and self._status.on_demand and not self._asked:
                        await self._taken.wait()
                    async with limit:
                        chunk = await anext(stream, None)
                    if chunk is None:
                        break
                    weight = weigh_all(chunk.items)
                    self._chunks.append((chunk, weight))
                    self._count += len(chunk.items)
                    self.bytes_read += weight
                    self._hold.set(self._hold.size + weight)
                    self._asked = False
                    self.arrived.wake()
                    del chunk
                    while self._chunks and (self._is_full() or self._hold.room < weight):
                        self.was_full = True
                        await self._taken.wait()
        except BaseException as error:
            if is_our_cancel(error):
                self.release()
                self._error = asyncio.CancelledError()
                raise
            self._error = raisable(error)
        finally:
            self.ended = True
            self.arrived.wake()

    def _is_full(self) -> bool:
        if self._size is not None:
            return self._count >= self._size or self._hold.size >= self._most_bytes
        size = self._hold.size
        if self._count >= _MANY and _CACHE_BYTES <= size < _SMALL_ELEMENT * self._count:
            return True
        depth = 2 if size >= self._enough_bytes else self._depth
        return len(self._chunks) >= depth or self._count >= _ENOUGH_ELEMENTS

    def release(self) -> None:
        """Give up what was read and never taken."""
        self._chunks.clear()
        self._hold.set(0)
