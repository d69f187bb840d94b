"""`apply`: an async generator function of the user's over the elements.

It resumes by running from the start and skipping, so its state is a count, with a note of how far
it had read.
"""

import asyncio
import inspect
from collections.abc import AsyncGenerator, AsyncIterable, Callable
from contextlib import aclosing
from functools import partial
from typing import Any

from asyncpipe.calls.around import around_calls
from asyncpipe.calls.async_iterators import AsyncReader, one_by_one, pulled
from asyncpipe.calls.iterators import Lists
from asyncpipe.calls.node import function_name
from asyncpipe.core import faults
from asyncpipe.core.chunk import After, Chunk, State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.errors import ArgumentTypeError
from asyncpipe.core.history import NO_HISTORY, History, checksum, history_of, without_note
from asyncpipe.core.node import Node
from asyncpipe.core.replay import Replay, bookmark
from asyncpipe.core.scope import is_our_cancel
from asyncpipe.core.spans import Mark
from asyncpipe.core.stopping import Stop, Stopped, cut_short
from asyncpipe.core.traits import Needs

Read = tuple[int, After]  # The fields of a `Mark`.


class Apply(Node):
    kind = "apply"

    def __init__(self, source: Node, fn: Callable[..., AsyncIterable[Any]]) -> None:
        super().__init__(source)
        if inspect.isgeneratorfunction(fn) or inspect.iscoroutinefunction(fn):
            raise ArgumentTypeError(
                "apply takes an async generator function: "
                "`async def stage(elements): async for x in elements: yield x`"
            )
        self._fn, self.content, self.name = fn, (fn,), f"apply({function_name(fn)})"
        self.declare_replay()
        self.declare(makes_calls=True)

    async def run(self, context: Context, state: State) -> Stream:
        given = without_note(state)[0] or 0
        feed = _Feed(context, self.source, state["input"] if isinstance(state, dict) else None)
        inputs = context.scope.streams[feed] = feed.elements()
        outputs = self._fn(inputs)
        if not isinstance(outputs, AsyncIterable):
            raise ArgumentTypeError(
                f"apply's function gave a {type(outputs).__name__}, not an async generator"
            )
        singly, around = (
            self.traits.live and self.traits.on_demand,
            around_calls(context, self.traits.device),
        )
        lists = feed.noting(pulled(outputs, given, feed.stop, around, from_any_task=singly), inputs)
        if not singly:
            needs = self.needs if self.traits.on_demand else Needs()
            lists = AsyncReader(context, lists, needs).read()
        elif self.needs.held:
            lists = one_by_one(lists)
        try:
            async with aclosing(lists):
                async for items in lists:
                    reads = feed.reads[: len(items)]
                    del feed.reads[: len(items)]
                    is_timed = feed.reads_in_background
                    yield Chunk(items, partial(_state, given, feed.origin, reads, is_timed))
                    given += len(items)
                    del items
        except BaseException as error:
            notes = getattr(error, "__notes__", ())
            if is_our_cancel(error) or any(note.startswith("asyncpipe:") for note in notes):
                raise
            raise faults.locate(error, context, f"at element {given}")  # noqa: B904
        if feed.has_stopped:
            raise Stopped

    def needs_of_input(self, needs: Needs) -> Needs:
        return Needs(most_ahead=needs.most_ahead)


class _Feed:
    """The function's input, and how far that had been read at each of its outputs."""

    def __init__(self, context: Context, source: Node, saved: State) -> None:
        self._context, self._replay = context, Replay(context, source, saved, ahead=True)
        self.origin = self._replay.origin
        self._read: Read = self.origin
        self.reads: list[Read] = []
        self.stop = Stop()  # Ends the function where it stands.
        self.has_stopped = self.reads_in_background = False
        self._task: asyncio.Task[Any] | None = None  # That runs the function.

    async def elements(self) -> AsyncGenerator[Any, None]:
        stop, status = self._context.stop, self._context.status
        try:
            async with aclosing(self._replay.spans) as spans:
                async for span in spans:
                    self.reads_in_background |= asyncio.current_task() is not self._task
                    for position, item in enumerate(span.rows, span.start + 1):
                        if stop.requested and not status.may_be_live:
                            raise Stopped
                        self._read = position, span.at
                        yield item
        except Stopped:
            self.has_stopped = True
            if status.may_be_live and self._read[0] >= self._replay.newest:
                self._read = 0, cut_short("apply")  # The function now gives what it still holds.
                return
            # To the function, this must not look like the end of the data.
            asyncio.get_running_loop().call_soon(self.stop.announce)
            await asyncio.Event().wait()

    async def noting(self, outputs: Lists, inputs: AsyncGenerator[Any, None]) -> Lists:
        """Also closes the input in the task that pulled it."""
        self._task = asyncio.current_task()
        async with aclosing(inputs), aclosing(outputs):
            async for box in outputs:
                self.reads.append(self._read)
                yield box


def _state(given: int, origin: Mark, reads: list[Read], is_timed: bool, index: int) -> State:
    read = bookmark(origin, Mark(*reads[index]))
    # A count alone would not tell a replay downstream that other elements were counted.
    history = History(endings=checksum(read))
    if is_timed:  # How far it has read differs from run to run, so only its own replay checks that.
        history = NO_HISTORY.minus(history_of(read))
    return {"at": given + index + 1, "input": read, "history": history}
