"""An event loop on a thread of its own, for `with service:`."""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from functools import partial

from asyncpipe.core import exiting, threads

_CANCEL_SECONDS = 10.0


class LoopThread:
    """Stays inside an async context manager from `enter` until `leave`."""

    def __init__(self, manager: Callable[[], AbstractAsyncContextManager[object]]) -> None:
        self._manager = manager
        self._entered: Future[None] = Future()
        self._left: Future[None] = Future()
        self._leave = asyncio.Event()
        run = partial(contextvars.copy_context().run, self._run)
        self._thread = threading.Thread(target=run, name="asyncpipe-service", daemon=True)

    def enter(self) -> None:
        self._thread.start()
        self._entered.result()

    def leave(self) -> None:
        """An interrupt while this waits cancels the manager's exit."""
        threads.notify(self._loop, self._leave.set)
        try:
            self._left.result()
        except BaseException:
            threads.notify(self._loop, self._cancel)
            raise
        finally:
            self._thread.join(_CANCEL_SECONDS)

    def _run(self) -> None:
        try:
            asyncio.run(self._stay())
        except BaseException as error:
            (self._left if self._entered.done() else self._entered).set_exception(error)
        else:
            self._left.set_result(None)

    async def _stay(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._loop, self._cancel = asyncio.get_running_loop(), task.cancel
        exiting.park_at_exit(self._loop)
        async with self._manager():
            self._entered.set_result(None)
            await self._leave.wait()
