"""Reads what the function of a served `flat_map` gives, one output at a time.

All sync code of a stage takes turns on one thread, so the function never runs beside itself.
"""

import contextvars
import copy
import inspect
import sys
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterable
from contextlib import aclosing
from time import perf_counter
from typing import Any, NamedTuple

from asyncpipe.calls.around import Around, around_calls, awaited_inside, carrying
from asyncpipe.calls.iterators import elements
from asyncpipe.calls.job import Job
from asyncpipe.calls.runners import ThreadRunner
from asyncpipe.core.context import Context
from asyncpipe.core.modes import DEFAULT_MODES
from asyncpipe.core.scope import Signal, cancellable
from asyncpipe.core.stopping import Stop
from asyncpipe.core.threads import raisable
from asyncpipe.elements.reuse import Guard
from asyncpipe.lanes.opening import is_in_memory, not_a_lane
from asyncpipe.serving.isolation import protected
from asyncpipe.serving.tickets import ServedTicket

_BLOCKED_AFTER_SECONDS = 0.1
_CLEANUP_SECONDS = 5.0


class Output(NamedTuple):
    value: Any
    variables: contextvars.Context  # As the function had them, for the stages after it.


Outputs = AsyncGenerator[Output, None]


class LaneReader:
    def __init__(
        self, context: Context, fn: Callable[[Any], Any], is_async: bool, device: Any
    ) -> None:
        self._context, self._fn, self._is_async = context, fn, is_async
        self._around = _around_lanes(context, device)
        self._runner = ThreadRunner()
        context.meter.placement = "task" if is_async else "thread"
        context.scope.defer(self._runner.close)

    async def read(self, item: Any, ticket: ServedTicket) -> Outputs:
        """To be read by one task, which has the request's context variables."""
        around, variables = carrying(self._around), contextvars.copy_context()

        def call() -> Any:
            ticket.started = ticket.started or perf_counter()
            box = [self._fn(item)]
            return list(protected(Guard(strict=True), box)) if is_in_memory(box[0]) else box[0]

        if self._is_async:
            lane = call()
        else:
            lane = await self._on_thread(call, around, variables)
            for variable, value in variables.items():
                variable.set(value)
        if inspect.isawaitable(lane):
            lane = await self._on_loop(lane, around)
            variables = contextvars.copy_context()
        if is_in_memory(lane):
            outputs = _from_memory(list(lane), variables)
        elif isinstance(lane, AsyncIterable):
            outputs = self._from_async(lane, around)
        elif isinstance(lane, Iterable):
            outputs = self._from_sync(elements(lane, 0, Stop()), around, variables)
        else:
            raise not_a_lane(lane)
        async with aclosing(outputs):
            async for output in outputs:
                yield output
                del output

    async def _from_async(self, lane: AsyncIterable[Any], around: Around) -> Outputs:
        iterator, guard = aiter(lane), Guard(strict=True)
        try:
            while True:
                try:
                    box = [await self._on_loop(anext(iterator), around)]
                except StopAsyncIteration:
                    return
                yield Output(protected(guard, box), contextvars.copy_context())
        finally:
            if hasattr(iterator, "aclose"):
                await awaited_inside(around, iterator.aclose())

    async def _from_sync(
        self, lane: Generator[Any, None, None], around: Around, variables: contextvars.Context
    ) -> Outputs:
        guard = Guard(strict=True)

        def step() -> Output | None:
            try:
                box = [next(lane)]
            except StopIteration:
                return None
            return Output(protected(guard, box), contextvars.copy_context())

        try:
            while (output := await self._on_thread(step, around, variables)) is not None:
                yield output
                del output
        finally:
            if inspect.getgeneratorstate(lane) != inspect.GEN_CLOSED:
                # Wait for its `finally` blocks, unless the thread is stuck inside a call.
                job, closed = self._submit(lane.close, around, variables)
                await closed.wait(_BLOCKED_AFTER_SECONDS)
                if job.began and not job.results:
                    await closed.wait(_CLEANUP_SECONDS)

    async def _on_loop(self, step: Any, around: Around) -> Any:
        began, context = perf_counter(), self._context
        try:
            result = await cancellable(awaited_inside(around, step))
        finally:
            context.meter.busy_seconds += (perf_counter() - began) / (context.meter.lanes or 1)
        if perf_counter() > context.shared.slice_ends:
            await context.shared.share_loop()
        return result

    async def _on_thread(
        self, fn: Callable[[], Any], around: Around, variables: contextvars.Context
    ) -> Any:
        job, finished = self._submit(fn, around, variables)
        try:
            await finished.wait()
        finally:
            job.take_back()  # If the wait was cancelled, a call that has not begun is not made.
        if job.failed:
            raise raisable(job.results.pop().error)
        return job.results.pop()

    def _submit(
        self, fn: Callable[[], Any], around: Around, variables: contextvars.Context
    ) -> tuple[Job, Signal]:
        meter, finished = self._context.meter, Signal()

        def call(_: None) -> Any:
            with around():
                return variables.run(fn)

        def finish(job: Job) -> None:
            meter.busy_seconds += job.seconds
            meter.cpu_seconds += job.cpu_seconds
            finished.wake()

        job = Job(call, [None], finish)
        self._runner.submit(job)
        return job, finished


async def _from_memory(values: list[Any], variables: contextvars.Context) -> Outputs:
    for value in values:
        yield Output(value, variables.copy())


def _around_lanes(context: Context, device: Any) -> Around:
    """A generator that yields inside `torch.no_grad()` must not leave it on for the others."""
    if context.shared.modes is None and hasattr(sys.modules.get("torch"), "amp"):
        context = context.replace(shared=copy.copy(context.shared))
        context.shared.modes = DEFAULT_MODES
    return around_calls(context, device)
