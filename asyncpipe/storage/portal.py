"""Lets blocking code use the storage's async functions, within a run or outside any."""

import asyncio
import atexit
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from asyncpipe.core import exiting, memory, threads
from asyncpipe.core.context import Context, Lineage, Shared
from asyncpipe.core.errors import StorageError
from asyncpipe.core.meter import Meter
from asyncpipe.core.scope import Scope
from asyncpipe.core.stopping import Stop
from asyncpipe.storage.session import Session

T = TypeVar("T")

_IDLE_SECONDS = 5.0
_EXIT_SECONDS = 1.0


class Portal:
    """`call` is for any thread but the loop's."""

    def __init__(self, loop: asyncio.AbstractEventLoop, context: Context) -> None:
        self._loop = loop
        self._context = context.replace(scope=Scope(), files_read=None)
        self._is_open = True
        self._pid = os.getpid()

    def call(self, fn: Callable[..., Awaitable[T]], *args: Any) -> T:
        """The result of `await fn(context, *args)`."""
        if self._pid != os.getpid():
            raise StorageError("this file was opened before a fork: open it anew in the child")
        future: Future[T] = Future()
        self._loop.call_soon_threadsafe(self._start, future, fn, args)
        return future.result()

    def _start(self, future: Future[T], fn: Callable[..., Awaitable[T]], args: Any) -> None:
        async def run() -> None:
            try:
                future.set_result(await fn(self._context, *args))
            except Exception as error:
                future.set_exception(error)

        def give_up(_: object = None) -> None:
            if not future.done():
                future.set_exception(StorageError("the read was given up"))

        if self._is_open:
            self._context.spawn(run()).add_done_callback(give_up)
        else:
            give_up()

    async def aclose(self) -> None:
        """On the loop. Calls that are waiting raise."""
        self._is_open = False
        await self._context.scope.close()


class OwnPortal(Portal):
    """For use outside a run. It stands for a short one, on a loop that is kept for this."""

    def __init__(self) -> None:
        loop = _background.loop()
        shared = Shared(memory.default_limit())
        super().__init__(loop, Context(shared, Lineage(), Meter("open", "open"), Stop()))
        loop.call_soon_threadsafe(self._enter)

    def _enter(self) -> None:
        self._context.shared.run_scope.keep(Session, partial(_background.enter, self))

    def close(self) -> None:
        """Never waits, since the garbage collector may call it on any thread."""
        if self._pid == os.getpid():
            threads.notify(self._loop, lambda: _background.tasks.spawn(self.aclose()))

    async def aclose(self) -> None:
        try:
            await super().aclose()
            await self._context.shared.run_scope.close()
        finally:
            _background.leave(self)


class _SharedSession(Session):
    """Outlives the portals that use it, so that the next file finds the connections open."""

    async def close(self) -> None:
        pass


class _Background:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.tasks = Scope()
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._portals: set[OwnPortal] = set()
        self._session: Session | None = None
        self._timer: asyncio.TimerHandle | None = None

    def loop(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._loop is None:
                loop = self._loop = asyncio.new_event_loop()
                threading.Thread(
                    target=loop.run_forever, name="asyncpipe-files", daemon=True
                ).start()
                exiting.park_at_exit(loop)
            return self._loop

    def enter(self, portal: OwnPortal) -> Session:
        self._portals.add(portal)
        self._session = self._session or _SharedSession()
        return self._session

    def leave(self, portal: OwnPortal) -> None:
        self._portals.discard(portal)
        if self._timer is not None:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(
            _IDLE_SECONDS, lambda: self.tasks.spawn(self._close_if_idle())
        )

    async def _close_if_idle(self) -> None:
        if self._session is not None and not self._portals:
            session, self._session = self._session, None
            await Session.close(session)

    async def _close_all(self) -> None:
        for portal in list(self._portals):
            await portal.aclose()
        await self._close_if_idle()

    def close(self) -> None:
        if self._loop is not None:
            with suppress(RuntimeError):
                closing = asyncio.run_coroutine_threadsafe(self._close_all(), self._loop)
                wait([closing], _EXIT_SECONDS)


_background = _Background()
atexit.register(_background.close)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_background.forget)
