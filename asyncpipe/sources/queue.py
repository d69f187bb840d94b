"""`from_queue`: the messages of an asyncio queue or an anyio stream."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

from asyncpipe.calls.async_iterators import AsyncReader, pulled
from asyncpipe.calls.iterables import count_elements
from asyncpipe.calls.iterators import Lists
from asyncpipe.core.chunk import NO_STATE, Chunk, State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.errors import ArgumentTypeError
from asyncpipe.core.faults import locate
from asyncpipe.core.node import Node
from asyncpipe.core.stopping import Stop, Stopped
from asyncpipe.sources.waiting import unless_stopped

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
        if singly and getattr(type(self._queue), "get", None) is asyncio.Queue.get:
            return _one_at_a_time(context, self._queue)
        if isinstance(self._queue, asyncio.Queue):
            lists = pulled(_gets(self._queue), 0, context.stop, from_any_task=singly)
        else:
            lists = _receives(self._queue, context.stop)
        if not singly:
            lists = AsyncReader(context, lists, self.needs._replace(held=True)).read()
        return count_elements(context, lists, 0, live=True)


async def _one_at_a_time(context: Context, queue: asyncio.Queue[Any]) -> Stream:
    """What `_gets` gives, without the layers that an iterator of the user's needs."""
    stop, meter = context.stop, context.meter

    def shortcut(began: float) -> list[Any] | None:
        if stop.requested or queue.empty():
            return None
        meter.elements += 1
        return [queue.get_nowait()]

    context.status.offer(shortcut)
    try:
        while not stop.requested:
            if queue.empty():
                yield Chunk([await unless_stopped(stop, queue.get)], NO_STATE)
            else:
                yield Chunk([queue.get_nowait()], NO_STATE)
    except _QueueShutDown:
        return
    except Exception as error:
        raise locate(error, context, f"at element {meter.elements}")  # noqa: B904
    raise Stopped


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
