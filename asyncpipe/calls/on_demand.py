"""A stream of calls that takes no input before it is asked, and so needs no task of its own.

Such input mostly comes one message at a time. If the function runs on the loop, the task that asks
then calls it directly. Anything else goes through the dispatcher. After a source that offers a
`Shortcut`, the stage offers one too.
"""

import asyncio
import contextvars
import types
from collections.abc import Callable, Generator
from contextlib import aclosing, suppress
from time import perf_counter
from typing import Any

from asyncpipe.calls.dispatch import Outcome
from asyncpipe.calls.job import Failure, is_fatal
from asyncpipe.calls.ledgers import InOrder
from asyncpipe.calls.working_ahead import CallStream
from asyncpipe.core.chunk import NO_STATE, Chunk, Stream
from asyncpipe.core.scope import forget_stray_cancels, is_our_cancel, raise_if_cancelled
from asyncpipe.core.stopping import Shortcut, Stopped
from asyncpipe.elements.reuse import Guard

Caller = Generator[Any, Any, None]

_DONE = object()


class OnDemand(CallStream):
    _ledger: InOrder
    _is_feeding = False
    _caller: Caller | None = None  # None if the function does not run on the loop.
    _input: Shortcut | None = None  # Set while this stage may take a shortcut of its own.
    _begun: tuple[Chunk, list[Any], Any] | None = None  # A call that a shortcut could not finish.

    async def chunks(self) -> Stream:
        self._start()
        self._run = contextvars.copy_context().run  # What the function sets, no other stage sees.
        context, ledger = self._context, self._ledger
        context.scope.streams[ledger] = ledger.chunks
        context.scope.defer(self._close)
        if self._function.is_stage:
            context.status.offer(self._shortcut)
        async with aclosing(ledger.chunks) as source:
            while True:
                if self._begun is not None:
                    (chunk, box, signal), self._begun = self._begun, None
                else:
                    try:
                        chunk = await source.__anext__()
                    except StopAsyncIteration:
                        return
                    box, signal = self._begin(chunk)
                if signal is not _DONE:
                    await self._finish_call(signal)
                if box and type(box[0]) is not Failure and (not self._function.is_filter or box[0]):
                    self._input = context.status.shortcut
                    yield self._output(chunk, box)
                    self._input = None
                    del chunk, box
                    continue
                outcomes = [self._outcome(chunk, box)] if box else []
                del chunk, box
                while outcomes or (outcomes := await self._collect()):
                    given, failure = await self._outputs.of_outcomes(outcomes)
                    outcomes = []
                    if given is not None:
                        yield given
                        del given
                    if failure is not None:
                        raise failure
                if self._dispatcher.is_halted:
                    with suppress(Exception):  # Read on, so that the calls upstream can finish.
                        async for _ in source:
                            pass
                    raise Stopped

    def _shortcut(self, began: float) -> list[Any] | None:
        if self._input is None:
            return None
        meter, function = self._context.meter, self._function
        if (items := self._input(began)) is not None:
            box = [
                items[0] if function.key is None else (items[0], function.key, self._ledger.done)
            ]
            signal = self._run(self._send, box)
            if signal is not _DONE or type(box[0]) is Failure:
                self._begun, items = (Chunk(items, NO_STATE), box, signal), None
            else:
                self._ledger.done += 1
                meter.failures_in_a_row = 0
                if not function.is_filter:
                    items = box
                elif not box[0]:
                    items = None
                meter.elements += items is not None
        meter.pull_clock += perf_counter() - began
        return items

    def _begin(self, chunk: Chunk) -> tuple[list[Any], Any]:
        """The box of a direct call, and what that waits for. It is empty if a job was submitted."""
        items, key = chunk.items, self._function.key
        is_one = type(items) is list and len(items) == 1
        if is_one and not self._context.stop.requested and (self._caller or self._find_caller()):
            box = [items[0] if key is None else (items[0], key, self._ledger.done)]
            return box, self._run(self._send, box)
        self._submit(chunk)
        return [], _DONE

    def _output(self, chunk: Chunk, box: list[Any]) -> Chunk:
        items, after, tickets = chunk
        self._ledger.done += 1
        self._context.meter.failures_in_a_row = 0
        after = after if after is NO_STATE else self._ledger.after_one(after)
        return Chunk(items if self._function.is_filter else box, after, tickets)

    def _submit(self, chunk: Chunk) -> None:
        if self._context.stop.requested:
            self._halt_if_due()
        if not self._dispatcher.is_halted:
            self._dispatcher.submit_alone(*self._admit(self._ledger.span_of(chunk))[0])

    def _outcome(self, chunk: Chunk, results: list[Any]) -> Outcome:
        """Of a direct call that failed, or that filtered its element out."""
        [(position, inputs)] = self._admit(self._ledger.span_of(chunk))
        return Outcome(position, inputs, results, type(results[0]) is Failure, 0)

    def _find_caller(self) -> Caller | None:
        """Asked until there is one, since the function may turn out to be async."""
        function = self._function
        if (fn := self._dispatcher.direct) is not None:
            # Unless results are held, each has been used before the next call, as in plain Python.
            guard = self._guard if function.held else None
            self._caller = _calls(
                fn, guard, is_async=function.is_async, is_filter=function.is_filter
            )
            self._send = self._caller.send
            next(self._caller)
        return self._caller

    def _close(self) -> None:
        self._context.status.offer(None)
        self._input = self._begun = None
        if self._caller is not None:
            self._caller.close()

    @types.coroutine
    def _finish_call(self, signal: Any) -> Any:
        """Waits on behalf of a call that has to."""
        assert self._caller is not None
        task, began = asyncio.current_task(), perf_counter()
        cancels = task.cancelling() if task else 0
        while signal is not _DONE:
            try:
                yield signal
            except BaseException as error:
                signal = self._run(self._caller.throw, error)
            else:
                signal = self._run(self._send, None)
        self._context.meter.busy_seconds += perf_counter() - began
        raise_if_cancelled()
        forget_stray_cancels(cancels)


@types.coroutine
def _calls(
    fn: Callable[[Any], Any], guard: Guard | None, *, is_async: bool, is_filter: bool
) -> Caller:
    """Is sent a box with an argument, and yields `_DONE` once the result or a `Failure` is in it.

    Stepping each call from outside would cost a StopIteration, which is more than a quick call.
    """
    while True:
        box = yield _DONE
        argument = box[0]
        try:
            if guard is not None:
                before = guard.before_job()
                guard.before_call()
            box[0] = fn(argument)
            if type(box[0]) is types.CoroutineType:
                box[0] = yield from box[0]  # type: ignore[misc]
            elif is_async:
                box[0] = yield from box[0].__await__()
            if guard is not None:
                box[0] = guard.after_call(box, argument)
                guard.after_job(box, argument, before)
                guard.settle(box, "copy arrays")
            elif is_filter:
                box[0] = bool(box[0])
        except BaseException as error:
            if is_our_cancel(error):
                raise
            box[0] = Failure(error, fatal=is_fatal(error))
        del box, argument
