"""The user's async iterators, read on the loop."""

import asyncio
import inspect
from collections.abc import AsyncGenerator, AsyncIterable
from contextlib import aclosing, nullcontext
from time import perf_counter
from typing import Any

from asyncpipe.calls.around import Around, awaited_inside, carrying
from asyncpipe.calls.iterators import Lists, settle, too_short
from asyncpipe.core.context import Context
from asyncpipe.core.pace import Demand, fitting_in_memory
from asyncpipe.core.scope import Signal, ending, is_our_cancel
from asyncpipe.core.stopping import Stop, Stopped
from asyncpipe.core.threads import raisable
from asyncpipe.core.traits import Needs
from asyncpipe.elements.lifetimes import Lifetimes
from asyncpipe.elements.reuse import Guard

_SKIPS_A_PASS = 4096
_MOST_SECONDS = 0.003  # Without a pause, so that other tasks run and large elements stay few.


async def pulled(
    iterable: AsyncIterable[Any],
    skip: int,
    stop: Stop,
    around: Around = nullcontext,
    *,
    from_any_task: bool,
) -> AsyncGenerator[list[Any], None]:
    """From element `skip` on, each in a list. `stop` cancels a wait for the next one."""
    iterator, left, around = aiter(iterable), skip, carrying(around)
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
            if task is None or from_any_task:
                task = asyncio.current_task()
            waiting = task
            try:
                step = iterator.__anext__()
                box = [await (step if around is nullcontext else awaited_inside(around, step))]
            except StopAsyncIteration:
                if cancels:  # It caught the cancel and left.
                    break
                if left:
                    raise too_short(skip) from None
                return
            except asyncio.CancelledError:
                if cancels and task.cancelling() <= cancels:
                    break
                raise
            finally:
                waiting = None
                if cancels:
                    task.uncancel()
                if task in ending:
                    raise asyncio.CancelledError
            if left:
                left -= 1
                if not left % _SKIPS_A_PASS:
                    await asyncio.sleep(0)
            else:
                yield box
        raise Stopped
    finally:
        stop.listeners.discard(interrupt)
        if inspect.isasyncgen(iterator):
            await iterator.aclose()


async def one_by_one(source: Lists) -> Lists:
    """One element for each pull, where the next may be taken while that is still in use."""
    guard = Guard()
    async with aclosing(source):
        while True:
            before = guard.before_job()
            guard.before_call()
            if (box := await anext(source, None)) is None:
                return
            box[0] = guard.after_call(box, None)
            guard.after_job(box, None, before)
            guard.settle(box, "copy")
            yield box


class AsyncReader:
    """Runs `source` as far as is asked, in one task so that its cancel scopes stay valid."""

    def __init__(self, context: Context, source: Lists, needs: Needs) -> None:
        self._context, self._source, self._needs = context, source, needs
        self._demand, self._lifetimes = Demand(context, needs), Lifetimes(held=needs.held)
        self._guard = Guard()
        self._gathered: list[Any] = []
        self._credit = 0  # How many more elements the task may take.
        self._is_done = False
        self._error: BaseException | None = None
        self._arrived, self._granted = Signal(), Signal()

    async def read(self) -> Lists:
        self._context.spawn(self._gather())
        gathered, fitting = self._gathered, self._guard.steps_wanted
        while gathered or not self._is_done:
            if not gathered:
                if not self._credit:
                    size = self._demand.next_size(self._guard.steps_wanted)
                    self._credit = self._lifetimes.allow(min(fitting, size))
                    self._granted.wake()
                await self._arrived.wait()
                continue
            items = gathered.copy()
            gathered.clear()
            settle(self._guard, items, self._needs, is_over=not self._credit, is_last=self._is_done)
            self._lifetimes.note(items)
            fitting = fitting_in_memory(self._context, items)
            count, given_at = len(items), perf_counter()
            yield items
            del items
            self._demand.used(count, given_at)
        if self._error is not None:
            raise self._error

    async def _gather(self) -> None:
        try:
            async with aclosing(self._source):
                while True:
                    while not self._credit:
                        await self._granted.wait()
                    await self._use_credit()
                    self._arrived.wake()
        except StopAsyncIteration:
            pass
        except BaseException as error:
            self._error = raisable(error)
            if is_our_cancel(error):
                raise
        finally:
            self._is_done = True
            self._arrived.wake()

    async def _use_credit(self) -> None:
        gathered, guard, left = self._gathered, self._guard, self._credit
        is_guarded, deadline = self._needs.held or left > 1, perf_counter() + _MOST_SECONDS
        checks, before = is_guarded and guard.checks_all, guard.before_job()
        guard.before_call()
        async for box in self._source:
            if not gathered:
                self._arrived.wake()
            if checks:
                box[0], checks = guard.after_call(box, None), guard.checks_all
                guard.before_call()
            gathered.append(box.pop())
            left -= 1
            if not left or perf_counter() > deadline:
                break
        else:
            left = -1
        if is_guarded:
            guard.after_job(gathered, None, before)
        if left < 0:
            raise StopAsyncIteration
        self._credit = 0
