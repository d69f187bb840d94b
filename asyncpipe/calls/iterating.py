"""The user's own iterators, sync and async, read in lists without holding up the loop."""

import asyncio
import inspect
from collections.abc import AsyncGenerator, AsyncIterable, Generator, Iterable
from contextlib import aclosing, nullcontext
from itertools import islice
from time import perf_counter
from typing import Any

from asyncpipe.calls.dispatch import Dispatcher
from asyncpipe.calls.job import Job
from asyncpipe.calls.options import awaited_inside
from asyncpipe.calls.runners import Around, ThreadRunner
from asyncpipe.core.context import Context
from asyncpipe.core.errors import ElementError, StateError
from asyncpipe.core.memory import Hold, weigh
from asyncpipe.core.pace import MOST_BYTES, Pace
from asyncpipe.core.scope import Signal, Stop, ending, is_our_cancel
from asyncpipe.core.threads import raisable
from asyncpipe.core.tree import table_problem

Lists = AsyncGenerator[list[Any], None]

_BLOCKED_AFTER_SECONDS = 0.1
_CLEANUP_SECONDS = 5.0
_WEIGH_EVERY = 16
_LARGE = 1 << 16
_SKIPS_A_TURN = 4096


class IteratorThread:
    """One thread that opens, reads and closes iterators, as an SQLite cursor demands."""

    def __init__(self, context: Context, around: Around = nullcontext) -> None:
        self._runner = ThreadRunner(around)
        self._dispatcher = Dispatcher(context, self._runner, next)
        self._position = 0
        self._generator: Generator[Any, None, None] | None = None
        context.scope.defer(self._close)

    async def read(self, generator: Generator[Any, None, None], *, on_demand: bool) -> Lists:
        """The elements of a generator, which is not started on the loop.

        With `on_demand`, one element is taken for each pull.
        """
        dispatcher, self._generator = self._dispatcher, generator
        while True:
            while dispatcher.wants_input and not (on_demand and dispatcher.held):
                count = 1 if on_demand else dispatcher.job_size
                dispatcher.submit(self._position, [generator] * count)
                self._position += count
            outcomes = dispatcher.collect()
            if not outcomes:
                await dispatcher.supply.wait()
                continue
            items: list[Any] = []
            for outcome in outcomes:
                items += outcome.results
            error = items.pop().error if outcomes[-1].failed else None
            del outcomes, outcome
            if items:
                yield items
                del items
            if error is not None:
                self._generator = None
                if isinstance(error, StopIteration):
                    dispatcher.restart(self._position)
                    return
                raise raisable(error)

    async def _close(self) -> None:
        """Wait for the generator's `finally` blocks, unless it is stuck inside a call."""
        generator, closed = self._generator, Signal()
        self._dispatcher.close()
        if generator is not None:
            job = Job(type(generator).close, [generator], lambda _: closed.wake())
            self._runner.submit(job)
        self._runner.close()
        if generator is not None:
            await closed.wait(_BLOCKED_AFTER_SECONDS)
            if job.began and not job.results:
                await closed.wait(_CLEANUP_SECONDS)


def elements(iterable: Iterable[Any], skip: int, stop: Stop) -> Generator[Any, None, None]:
    """From element `skip` on, until `stop`. Closing this closes a generator beneath it."""
    if problem := table_problem(iterable):
        raise ElementError(problem)
    iterator = iter(iterable)
    try:
        if skip and sum(1 for _ in islice(iterator, skip)) < skip:
            raise too_short(skip)
        if not stop.requested:
            for item in iterator:
                yield item
                if stop.requested:
                    return
    finally:
        if isinstance(iterator, Generator):
            iterator.close()


def too_short(skip: int) -> StateError:
    return StateError(
        f"cannot resume: the saved run had received {skip} elements from here, and now there are "
        "fewer. Start the epoch again with iterate(epoch=state['epoch'])"
    )


async def pulled(
    iterable: AsyncIterable[Any],
    skip: int,
    stop: Stop,
    around: Around = nullcontext,
    *,
    on_demand: bool,
) -> AsyncGenerator[Any, None]:
    """From element `skip` on. `stop` cancels a wait for the next element, and so ends them."""
    iterator, left = aiter(iterable), skip
    waiting: asyncio.Task[Any] | None = None
    cancels = 0  # How many the task had pending, ours included, once `stop` has cancelled it.

    def interrupt() -> None:
        nonlocal cancels
        if waiting is not None and waiting.cancel():
            cancels = waiting.cancelling()

    stop.listeners.add(interrupt)
    task: Any = None
    try:
        while not stop.requested:
            if task is None or on_demand:  # The function of an `apply` may pull from any task.
                task = asyncio.current_task()
            waiting = task
            try:
                step = iterator.__anext__()
                item = await (step if around is nullcontext else awaited_inside(around, step))
            except StopAsyncIteration:
                if left:
                    raise too_short(skip) from None
                return
            except asyncio.CancelledError:
                if cancels and task.cancelling() <= cancels:
                    return
                raise
            finally:
                waiting = None
                if cancels:
                    task.uncancel()
                if task in ending:
                    raise asyncio.CancelledError
            if left:
                left -= 1
                if not left % _SKIPS_A_TURN:
                    await asyncio.sleep(0)
            else:
                yield item
    finally:
        stop.listeners.discard(interrupt)
        if inspect.isasyncgen(iterator):
            await iterator.aclose()


async def one_by_one(source: AsyncGenerator[Any, None]) -> Lists:
    async with aclosing(source):
        async for item in source:
            yield [item]


async def read_ahead(context: Context, source: AsyncGenerator[Any, None]) -> Lists:
    """Run `source` in one task, so that its cancel scopes stay valid, and give what gathers."""
    gathered: list[Any] = []
    arrived, taken = Signal(), Signal()
    hold, pace = Hold(context.shared.budget, context.meter), Pace(context.meter)
    outcome: list[BaseException | None] = []

    async def gather() -> None:
        limit, weight = 1, 0
        try:
            async with aclosing(source):
                async for item in source:
                    gathered.append(item)
                    count = len(gathered)
                    if count % _WEIGH_EVERY == 1 or weight > _LARGE:
                        weight = weigh(item)
                        hold.set(count * weight)
                        limit = min(limit, count + hold.room // weight, MOST_BYTES // weight)
                        arrived.wake()
                        if count > 1 and perf_counter() > context.shared.turn_ends:
                            await context.shared.share_loop()  # The source may never suspend.
                    if count >= limit:
                        del item
                        while gathered:
                            await taken.wait()
                        limit = max(2, pace.next_size(weight))
            outcome.append(None)
        except BaseException as error:
            outcome.append(raisable(error))
            if is_our_cancel(error):
                raise
        finally:
            arrived.wake()

    context.spawn(gather())
    try:
        while gathered or not outcome:
            if not gathered:
                await arrived.wait()
                continue
            items = gathered.copy()
            gathered.clear()
            hold.set(0)
            taken.wake()
            yield items
            del items
    finally:
        hold.set(0)
    if outcome[0] is not None:
        raise outcome[0]
