"""A default `map` over the batches of a service, which is how a model is usually called.

The line already bounds the batches in flight, and each is a job of its own, so the dispatcher would
have nothing to decide. Its bookkeeping would be most of what a lone caller waits for.
"""

import asyncio
from collections import deque
from contextlib import aclosing
from functools import partial
from itertools import count
from types import CoroutineType
from typing import Any

from asyncpipe.calls.around import around_calls, awaited_inside
from asyncpipe.calls.dispatch import Abandoned
from asyncpipe.calls.job import Job
from asyncpipe.calls.options import Calls
from asyncpipe.calls.per_worker import PerWorker
from asyncpipe.calls.runners import ThreadRunner
from asyncpipe.calls.tickets import Call, call_isolated
from asyncpipe.core import faults
from asyncpipe.core.chunk import NO_STATE, Chunk, State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.node import Node
from asyncpipe.core.scope import Signal, end, is_our_cancel
from asyncpipe.elements.columns import unwrapped
from asyncpipe.elements.reuse import Guard
from asyncpipe.serving.isolation import protected
from asyncpipe.stages.map import Map

_LOOK_SECONDS = 0.02


def is_direct(node: Map) -> bool:
    is_default = node.calls == Calls(served=True, name=node.calls.name)
    return is_default and not (node.is_async or isinstance(unwrapped(node.fn), PerWorker))


class DirectMap(Node):
    kind = "map"

    def __init__(self, node: Map) -> None:
        super().__init__(node.source)
        self.name, self.fn = node.name, node.fn

    async def run(self, context: Context, state: State) -> Stream:
        calls = _Calls(self, context)
        context.spawn(calls.feed(context.open(self.source, None)))
        while True:
            while not calls.finished:
                if calls.crash is not None:
                    raise calls.crash
                await calls.changed.wait()
            job = calls.finished.popleft()
            batch, ticket = job.items[0]
            try:
                result = await calls.result_of(job)
            except Abandoned as error:
                ticket.fail(error)
            except BaseException as error:
                if is_our_cancel(error):
                    raise
                where = f"at element {job.start}"
                await faults.report(context, "raise", error, batch, where, ticket)
            else:
                del job, batch
                yield Chunk([result], NO_STATE, [ticket])
                del result


class _Calls:
    def __init__(self, node: DirectMap, context: Context) -> None:
        self._fn, self._context = node.fn, context
        self._around = around_calls(context, node.traits.device)
        self._runner, self._guard = ThreadRunner(self._around), Guard(strict=True)
        self.finished: deque[Job] = deque()
        self.changed = Signal()
        self.crash: BaseException | None = None
        self._is_closed = False
        context.meter.placement = self._runner.placement
        context.scope.defer(self._close)

    async def feed(self, source: Stream) -> None:
        numbers = count()
        try:
            async with aclosing(source):
                async for chunk in source:
                    for call in map(Call, chunk.items, chunk.tickets or ()):
                        wanted = partial(self._is_wanted, call.ticket)
                        self._runner.submit(
                            Job(
                                self._call, [call], self._finish, start=next(numbers), wanted=wanted
                            )
                        )
                    del chunk, call, wanted
        except BaseException as error:
            if is_our_cancel(error):
                raise
            self.crash = error
            self.changed.wake()

    def _is_wanted(self, ticket: Any, *_: int) -> bool:
        return not (self._is_closed or ticket.abandoned)

    def _call(self, call: Call) -> Any:
        """On the thread, which goes on to the next batch without waiting for the loop."""
        call.ticket.worked_on = True
        box = [call_isolated(self._fn, call)]
        return (
            box[0] if type(box[0]) is CoroutineType else protected(self._guard, box, call.argument)
        )

    def _finish(self, job: Job) -> None:
        meter = self._context.meter
        meter.busy_seconds += job.seconds
        meter.cpu_seconds += job.cpu_seconds
        self.finished.append(job)
        self.changed.wake()
        if self._is_closed:
            self._discard()

    async def result_of(self, job: Job) -> Any:
        if not job.results:
            raise Abandoned
        if job.failed:
            raise job.results.pop().error
        if type(job.results[0]) is not CoroutineType:
            return job.results.pop()
        return protected(self._guard, await self._awaited(job), job.items[0].argument)

    async def _awaited(self, job: Job) -> list[Any]:
        """For a function that turns out to be async. It is cancelled once its callers have left."""
        box: list[Any] = []
        errors: list[BaseException] = []

        async def wait() -> None:
            try:
                box.append(await awaited_inside(self._around, job.results.pop()))
            except BaseException as error:
                if is_our_cancel(error):
                    raise
                errors.append(error)

        loop, meter = asyncio.get_running_loop(), self._context.meter
        began, task = loop.time(), self._context.spawn(wait())
        while not (await asyncio.wait([task], timeout=_LOOK_SECONDS))[0]:
            if job.items[0].ticket.abandoned:
                end(task, patient=False)
        meter.busy_seconds += loop.time() - began
        if not box:
            raise errors.pop() if errors else Abandoned
        return box

    def _close(self) -> None:
        self._is_closed = True
        self._runner.close()
        self._discard()

    def _discard(self) -> None:
        while self.finished:
            for result in self.finished.pop().results:
                if type(result) is CoroutineType:
                    result.close()
