"""Ownership: whatever a stage starts or opens ends when that stage does."""

import asyncio
import inspect
from collections.abc import AsyncGenerator, Callable, Coroutine
from typing import Any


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
        interruption: BaseException | None = None
        for task in self._tasks:
            task.cancel()
        while self._tasks or self.streams or self._cleanups:
            try:
                if self._tasks:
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


class Stop:
    """Whether `stop()` was called, and whom to tell."""

    __slots__ = ("listeners", "requested")

    def __init__(self) -> None:
        self.requested = False
        self.listeners: set[Callable[[], object]] = set()

    def announce(self) -> None:
        while self.listeners:
            self.listeners.pop()()


def is_our_cancel(error: BaseException) -> bool:
    """Whether `error` ends this task, as opposed to having escaped from the user's code."""
    if isinstance(error, GeneratorExit):
        return True
    task = isinstance(error, asyncio.CancelledError) and asyncio.current_task()
    return bool(task and task.cancelling())
