"""Ownership: whatever a stage starts or opens ends when that stage does."""

import asyncio
import inspect
import types
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator
from typing import Any, TypeVar

from asyncpipe.core.errors import PipelineError

T = TypeVar("T")

_CLEANUP_SECONDS = 2.0

# The tasks that must end, each with whether its cancel came from us. The user's code may swallow
# a cancel or turn it into another error, so whatever awaits that code looks here afterwards.
ending: dict[asyncio.Task[Any], bool] = {}


class Scope:
    """Unlike a task group, this may stay open across a `yield`: no task of it cancels its owner."""

    __slots__ = ("_cleanups", "_tasks", "streams")

    def __init__(self) -> None:
        self.streams: dict[object, AsyncGenerator[Any, None]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._cleanups: list[Callable[[], object]] = []

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Start a task. It must hand its errors to the stage rather than raise them."""
        task = asyncio.create_task(work, name="asyncpipe")
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def defer(self, cleanup: Callable[[], object]) -> None:
        """Call, and await if need be, once the tasks and streams have ended; last in, first out."""
        self._cleanups.append(cleanup)

    async def close(self) -> None:
        """Runs to its end whatever interrupts it, and then raises the interruption."""
        if self._tasks and asyncio._get_running_loop() is None:
            return  # It is being collected without its loop, as after a fork, and they cannot end.
        interruption: BaseException | None = None
        while self._tasks or self.streams or self._cleanups:
            try:
                if self._tasks:
                    self._end_tasks()
                    self._tasks -= (await asyncio.wait(self._tasks))[0]
                elif self.streams:
                    await self.streams.popitem()[1].aclose()
                elif inspect.isawaitable(result := self._cleanups.pop()()):
                    await result
            except GeneratorExit:  # The loop is gone, so nothing more can be awaited.
                raise
            except BaseException as error:
                interruption = interruption or error
        if interruption is not None:
            raise interruption

    def _end_tasks(self) -> None:
        closer = asyncio.current_task()
        from_outside = bool(closer and closer.cancelling() and not ending.get(closer))
        for task in self._tasks:
            end(task, patient=from_outside)


class Signal:
    """Wakes the tasks that wait for something to change. They look for themselves what did."""

    __slots__ = ("_waiters",)

    def __init__(self) -> None:
        self._waiters: list[asyncio.Future[None]] = []

    def wake(self) -> None:
        while self._waiters:
            waiter = self._waiters.pop()
            if not waiter.done():
                waiter.set_result(None)

    async def wait(self, timeout: float | None = None) -> None:
        loop = asyncio.get_running_loop()
        waiter = loop.create_future()
        self._waiters.insert(0, waiter)
        timer = None if timeout is None else loop.call_later(timeout, self.wake)
        try:
            await waiter
        except asyncio.CancelledError:
            if waiter in self._waiters:
                self._waiters.remove(waiter)
            raise
        finally:
            if timer is not None:
                timer.cancel()


def running_loop() -> asyncio.AbstractEventLoop:
    """For the start of whatever the user awaits."""
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        raise PipelineError(
            "asyncpipe needs asyncio, and no asyncio event loop is running here. In place of trio, "
            "use asyncio.run() or anyio.run(backend='asyncio'). Or iterate with a plain `for` on a "
            "thread, as in trio.to_thread.run_sync(list, pipeline)"
        ) from None


def end(task: asyncio.Task[Any], *, patient: bool) -> None:
    """Cancel a task for good.

    `asyncio.run()` cancels every task at once, and a second cancel would cut their cleanup short.
    So if `patient`, a task that is being cancelled already is given time first.
    """
    if task in ending or task.done():
        return
    task.add_done_callback(_ended)
    ending[task] = not (patient and task.cancelling())
    if ending[task]:
        task.cancel()
    else:
        task.get_loop().call_later(_CLEANUP_SECONDS, task.cancel)


def _ended(task: asyncio.Task[Any]) -> None:
    del ending[task]
    try:
        task.exception()  # An error on the way out concerns nobody, so asyncio need not log it.
    except asyncio.CancelledError as cancel:
        # Stages keep what ended them. Its frames would lead back to them, and that cycle would
        # hold all their elements until the next collection.
        cancel.__traceback__ = cancel.__context__ = None


def raise_if_cancelled() -> None:
    if asyncio.current_task() in ending:
        raise asyncio.CancelledError


async def cancellable(awaitable: Awaitable[T]) -> T:
    """Await something of the user's, and end even if that swallowed our cancel."""
    try:
        return await awaitable
    finally:
        raise_if_cancelled()


def is_our_cancel(error: BaseException) -> bool:
    """Whether `error` ends this task, as opposed to having escaped from the user's code."""
    if isinstance(error, GeneratorExit):
        return True
    task = asyncio.current_task()
    if isinstance(error, asyncio.CancelledError):
        return bool(task and (task.cancelling() or task in ending))
    return isinstance(error, Exception) and task in ending


@types.coroutine
def stepping(run: Callable[..., Any], awaitable: Awaitable[Any]) -> Generator[Any, Any, Any]:
    """Await, with each step between two suspensions made as `run(step, value)`.

    So a setting of the thread can hold for this code alone, while other tasks share the thread.
    """
    steps = awaitable.__await__()
    resume: Callable[[Any], Any] = steps.send
    value = None
    while True:
        try:
            signal = run(resume, value)
        except StopIteration as end:
            return end.value
        try:
            resume, value = steps.send, (yield signal)
        except BaseException as error:
            resume, value = steps.throw, error


def forget_stray_cancels(before: int = 0) -> None:
    """A task group that fails inside the user's code leaves a cancel counted against our task."""
    task = asyncio.current_task()
    while task is not None and task.cancelling() > before and task not in ending:
        task.uncancel()
