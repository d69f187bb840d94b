"""`from_queue`: the messages of an asyncio queue or an anyio stream."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

from asyncpipe.calls.async_iterators import AsyncReader, pulled
from asyncpipe.calls.iterables import count_elements
from asyncpipe.calls.iterators import Lists
from asyncpipe.core.chunk import State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.errors import ArgumentTypeError
from asyncpipe.core.node import Node
from asyncpipe.core.stopping import Stop, Stopped

_QueueShutDown = getattr(asyncio, "QueueShutDown", ())


class FromQueue(Node):
    """A queue outlives a run, so unlike an iterator it can be read by one run after another."""

    kind = "from_queue"

    def __init__(self, queue: Any, read_ahead: bool) -> None:
        super().__init__()
        if not isinstance(queue, asyncio.Queue) and not hasattr(queue, "receive"):
            raise ArgumentTypeError(
                f"from_queue takes an asyncio.Queue or an anyio receive stream, not "
                f"{type(queue).__name__}. For a queue.Queue, use from_iterable(iter(q.get, None))"
            )
        self._queue = queue
        self.declare(live=True, may_be_live=True, on_demand=not read_ahead)
        self.declare(unresumable="a queue has no position to return to")

    def run(self, context: Context, state: State) -> Stream:
        singly = self.traits.on_demand
        if isinstance(self._queue, asyncio.Queue):
            lists = pulled(_gets(self._queue), 0, context.stop, from_any_task=singly)
        else:
            lists = _receives(self._queue, context.stop)
        if not singly:
            lists = AsyncReader(context, lists, self.needs._replace(held=True)).read()
        return count_elements(context, lists, 0, live=True)


async def _gets(queue: asyncio.Queue[Any]) -> AsyncGenerator[Any, None]:
    while True:
        try:
            item = await queue.get()
        except _QueueShutDown:
            return
        yield item


async def _receives(stream: Any, stop: Stop) -> Lists:
    """Stopped through anyio: asyncio's own cancel loses an item that is just being handed over."""
    import anyio

    while not stop.requested:
        with anyio.CancelScope() as scope:
            stop.listeners.add(scope.cancel)
            try:
                item = await stream.receive()
            except anyio.EndOfStream:
                return
            finally:
                stop.listeners.discard(scope.cancel)
        if not scope.cancelled_caught:
            yield [item]
    raise Stopped
