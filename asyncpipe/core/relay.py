"""A task that another may step, which spares the two a pass of the loop for each exchange.

While it is stepped, it is the current task and has its own context variables, so timeouts, cancels
and task groups inside it never concern the caller. As soon as it has to wait for anything, it goes
on by itself. This uses the hooks that asyncio documents for other implementations of tasks.
"""

import asyncio
import contextvars
import types
from asyncio import _enter_task, _leave_task, current_task
from collections.abc import Callable, Coroutine, Generator
from typing import Any, TypeVar

A = TypeVar("A")
T = TypeVar("T")

_PAUSE = object()


class _Pause(tuple[object, ...]):
    __await__: Any = tuple.__iter__  # Yields the one item, at less cost than a generator.


PAUSE: Any = _Pause([_PAUSE])  # The work awaits this, until `wake` or `step`.


class Relay:
    """Runs `work` in `task`."""

    def __init__(self, work: Coroutine[Any, Any, None]) -> None:
        self._work, self._send = work, work.send
        self._loop = asyncio.get_running_loop()
        self._variables = contextvars.copy_context()
        self._woken: asyncio.Future[None] | None = None  # What the task awaits in a pause.
        # What the last step came to: a pause, None to skip a turn, a future, or what it raised.
        self._signal: Any = None
        self.task = self._loop.create_task(self._run(), name="asyncpipe", context=self._variables)
        self.task.add_done_callback(lambda _: work.close())  # It may be cancelled before it starts.

    def wake(self) -> None:
        """Have the task go on from a pause, in the next pass of the loop."""
        if self._woken is not None and not self._woken.done():
            self._woken.set_result(None)

    def step(self, shortcut: Callable[[A], T | None] | None, argument: A) -> T | None:
        """From a task on the same loop: if the work has paused, run it now until it has to wait.

        `shortcut(argument)` is tried first, in the same task. If it has a result, the pause lasts.
        """
        loop, task, woken = self._loop, self.task, self._woken
        if woken is None or woken.done() or (caller := current_task(loop)) is None:
            return None
        self._woken = None
        _leave_task(loop, caller)
        _enter_task(loop, task)
        try:
            if shortcut is not None and (result := shortcut(argument)) is not None:
                return result
            try:
                signal = self._variables.run(self._send, None)
            except BaseException as ending:
                signal = ending
        finally:
            _leave_task(loop, task)
            _enter_task(loop, caller)
            self._woken = woken
        if signal is not _PAUSE:
            if asyncio.isfuture(signal):  # As a task does. Until then, nobody else could await it.
                signal._asyncio_future_blocking = False
            self._signal = signal
            self.wake()
        return None

    async def _run(self) -> None:
        await self._steps()

    @types.coroutine
    def _steps(self) -> Generator[Any, None, None]:
        error = ending = None
        while ending is None:
            try:
                signal = self._send(None) if error is None else self._work.throw(error)
            except StopIteration:
                return
            error = None
            try:
                if signal is not _PAUSE:
                    yield signal
                else:
                    ending = yield from self._pause()
            except BaseException as thrown:
                error = thrown
        if not isinstance(ending, StopIteration):
            raise ending

    def _pause(self) -> Generator[Any, None, BaseException | None]:
        """Until the work can go on from wherever steps have taken it. Or gives its ending."""
        self._signal, self._woken = _PAUSE, self._loop.create_future()
        cancel = None
        try:
            yield from self._woken
        except asyncio.CancelledError as error:
            cancel = error
        signal, self._signal, self._woken = self._signal, None, None
        if isinstance(signal, BaseException):
            return signal
        # A cancel goes to the future that the work waits for, as `Task.cancel` would have sent it.
        if asyncio.isfuture(signal) and (cancel is None or signal.cancel(*cancel.args)):
            yield from signal.__await__()
        elif cancel is not None:
            raise cancel
        return None
