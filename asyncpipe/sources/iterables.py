"""Sources over the user's iterables and queues, and `apply`. Their state is a count to skip."""

import asyncio
import inspect
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterable, Set
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

from asyncpipe.calls.iterating import (
    IteratorThread,
    Lists,
    elements,
    one_by_one,
    pulled,
    read_ahead,
)
from asyncpipe.calls.options import around_calls
from asyncpipe.core.chunk import NO_STATE, Chunk, State, Stream, counted
from asyncpipe.core.context import Context
from asyncpipe.core.errors import ArgumentTypeError, PipelineError
from asyncpipe.core.faults import locate
from asyncpipe.core.node import Node, Plan
from asyncpipe.core.scope import Stop, cancellable, is_our_cancel
from asyncpipe.stages.mapping import function_name

_QueueShutDown = getattr(asyncio, "QueueShutDown", ())


class Counted(Node):
    """A stage whose elements come from code of the user's, which can only be run from its start."""

    def lists(self, context: Context, skip: int) -> Lists:
        raise NotImplementedError

    def gathered(self, context: Context, source: AsyncGenerator[Any, None]) -> Lists:
        return one_by_one(source) if self.traits.on_demand else read_ahead(context, source)

    async def run(self, context: Context, state: State) -> Stream:
        position = state or 0
        try:
            async with aclosing(self.lists(context, position)) as lists:
                async for items in lists:
                    yield Chunk(items, NO_STATE if self.traits.live else partial(counted, position))
                    position += len(items)
                    del items
        except BaseException as error:
            upstream = any(
                note.startswith("asyncpipe:") for note in getattr(error, "__notes__", ())
            )
            if is_our_cancel(error) or (upstream and self.inputs):
                raise
            raise locate(error, context, f"at element {position}")  # noqa: B904


class FromIterable(Counted):
    """`source` is an iterable, sync or async, or a function that makes one for each pass."""

    kind = "from_iterable"

    def __init__(self, source: Any, read_ahead: bool | None, *, live: bool = False) -> None:
        super().__init__()
        self._source = source
        self._used: list[None] = []
        self.content = (source,)
        if live:
            self.declare(live=True, unresumable="a live source has no position to return to")
        elif hasattr(source, "__len__") and not isinstance(source, Plan | type):
            with suppress(TypeError):  # A DataLoader has __len__ even where it has no length.
                self.length = len(source)
        if isinstance(source, Set) and not isinstance(source, type({}.keys()) | type({}.items())):
            reason = "a set has another order in each process (pass sorted(...) instead)"
            self.declare(unordered=reason, unresumable=reason)
        is_async = isinstance(source, AsyncIterable)
        self.declare(on_demand=live and is_async if read_ahead is None else not read_ahead)

    def claim(self) -> None:
        if self.traits.live and self._used:
            raise PipelineError(
                "this source is a one-shot iterator, and an earlier pass has used it. For several "
                "passes, give from_iterable a list, or the generator function without calling it"
            )
        self._used.append(None)

    async def lists(self, context: Context, skip: int) -> Lists:
        self.claim()
        source = self._source
        if inspect.isasyncgenfunction(source):
            source = source()
        elif inspect.iscoroutinefunction(source):
            source = await cancellable(source())
        if isinstance(source, Plan) or not isinstance(source, AsyncIterable):
            made: list[Any] = []
            generator = _made_elements(source, made, skip, context.stop)
            reading = IteratorThread(context).read(generator, on_demand=self.traits.on_demand)
            async with aclosing(reading):
                async for items in reading:
                    yield items
                    del items
            if not made:
                return
            source = made[0]
            if inspect.isawaitable(source):
                awaited = FromIterable(await cancellable(source), not self.traits.on_demand)
                async with aclosing(awaited.lists(context, skip)) as reading:
                    async for items in reading:
                        yield items
                return
        each = pulled(source, skip, context.stop, on_demand=self.traits.on_demand)
        async with aclosing(self.gathered(context, each)) as reading:
            async for items in reading:
                yield items
                del items


def _made_elements(
    source: Any, made: list[Any], skip: int, stop: Stop
) -> Generator[Any, None, None]:
    """On the thread. If `source` makes something async, that goes into `made` instead."""
    if callable(source) and (isinstance(source, type) or not isinstance(source, Iterable)):
        source = source()
        if isinstance(source, AsyncIterable) or inspect.isawaitable(source):
            made.append(source)
            return
    yield from elements(source, skip, stop)


class FromQueue(Counted):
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
        self.declare(
            live=True, on_demand=not read_ahead, unresumable="a queue has no position to return to"
        )

    def lists(self, context: Context, skip: int) -> Lists:
        if isinstance(self._queue, asyncio.Queue):
            each = pulled(_gets(self._queue), 0, context.stop, on_demand=self.traits.on_demand)
            return self.gathered(context, each)
        return self.gathered(context, _receives(self._queue, context.stop))


async def _gets(queue: asyncio.Queue[Any]) -> AsyncGenerator[Any, None]:
    while True:
        try:
            item = await queue.get()
        except _QueueShutDown:
            return
        yield item


async def _receives(stream: Any, stop: Stop) -> AsyncGenerator[Any, None]:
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
            yield item


class Apply(Counted):
    kind = "apply"
    replays = flushes = True

    def __init__(self, source: Node, fn: Callable[..., AsyncIterable[Any]]) -> None:
        super().__init__(source)
        if inspect.isgeneratorfunction(fn) or inspect.iscoroutinefunction(fn):
            raise ArgumentTypeError(
                "apply takes an async generator function: "
                "`async def stage(elements): async for x in elements: yield x`"
            )
        self._fn = fn
        self.content = (fn,)
        self.name = f"apply({function_name(fn)})"
        if lossy := self.traits.lossy:
            self.declare(unresumable=f"apply resumes by running again from the start, but {lossy}")

    def lists(self, context: Context, skip: int) -> Lists:
        inputs = context.scope.streams[self._fn] = _flattened(context.open(self.source, None))
        outputs = self._fn(inputs)
        if not isinstance(outputs, AsyncIterable):
            raise ArgumentTypeError(
                f"apply's function gave a {type(outputs).__name__}, not an async generator"
            )
        # stop() ends the input, and the function then gives what it still holds.
        around = around_calls(context, self.source)
        each = pulled(outputs, skip, Stop(), around, on_demand=self.traits.on_demand)
        return self.gathered(context, _then_close(each, inputs))


async def _flattened(stream: Stream) -> AsyncGenerator[Any, None]:
    async with aclosing(stream):
        async for chunk in stream:
            for item in chunk.items:
                yield item


async def _then_close(
    outputs: AsyncGenerator[Any, None], inputs: AsyncGenerator[Any, None]
) -> AsyncGenerator[Any, None]:
    """Closes the input in the task that pulled it."""
    async with aclosing(inputs), aclosing(outputs):
        async for item in outputs:
            yield item
