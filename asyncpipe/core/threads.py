"""The library's threads: started on demand, kept warm for a while, and never joined at exit.

`ThreadPoolExecutor` will not do, because a call that blocks there holds up the interpreter's exit.
"""

import asyncio
import contextlib
import contextvars
import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any, TypeVar

from asyncpipe.core.errors import PipelineError

T = TypeVar("T")

IDLE_SECONDS = 10.0
_Inbox = queue.SimpleQueue[Callable[[], None]]
_RETRY_SECONDS = 0.1
_CROWD = 8
_idle: list[_Inbox] = []
_busy: set[_Inbox] = set()


class _Starter:
    """Starts threads for the loop, which in a crowd would stall while each waits for the GIL."""

    def __init__(self) -> None:
        self._waiting: queue.SimpleQueue[_Inbox] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._is_running = False

    def request(self, inbox: _Inbox) -> None:
        with self._lock:
            if not self._is_running:
                _start_thread(self._run)
                self._is_running = True
            self._waiting.put(inbox)

    def _run(self) -> None:
        while True:
            try:
                self._start(self._waiting.get(timeout=IDLE_SECONDS))
            except queue.Empty:
                with self._lock:
                    if self._waiting.empty():
                        self._is_running = False
                        return

    def _start(self, inbox: _Inbox) -> None:
        try:
            _start_thread(self._help_then_serve, inbox)
        except RuntimeError:  # The system allows no more threads, until some have ended.
            time.sleep(_RETRY_SECONDS)
            self.request(inbox)

    def _help_then_serve(self, inbox: _Inbox) -> None:
        """Each new thread starts up to two more, so that hundreds do not start one by one."""
        with contextlib.suppress(queue.Empty):
            for _ in range(2):
                self._start(self._waiting.get_nowait())
        _serve(inbox)


_starter = _Starter()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=partial(_Starter.__init__, _starter))
    os.register_at_fork(after_in_child=_idle.clear)
    os.register_at_fork(after_in_child=_busy.clear)


def any_busy() -> bool:
    return bool(_busy)


def start(work: Callable[[], None]) -> None:
    """Run `work`, which must not raise, on a thread that has nothing else to do."""
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = queue.SimpleQueue()
        if len(_busy) < _CROWD:
            _start_thread(_serve, inbox)
        else:
            _starter.request(inbox)
    _busy.add(inbox)
    inbox.put(work)


def _start_thread(target: Callable[..., None], *args: Any) -> None:
    """Returns only once the thread has run."""
    threading.Thread(target=target, args=args, name="asyncpipe-worker", daemon=True).start()


def _serve(inbox: _Inbox) -> None:
    while True:
        try:
            inbox.get(timeout=IDLE_SECONDS)()
        except queue.Empty:
            with contextlib.suppress(ValueError):  # Claimed just now, so work is on its way.
                _idle.remove(inbox)
                return
        else:
            _busy.discard(inbox)
            _idle.append(inbox)


def notify(loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *args: Any) -> None:
    """Call back on the loop from any thread, unless the loop has closed meanwhile."""
    try:  # noqa: SIM105 (suppress() is several times slower)
        loop.call_soon_threadsafe(callback, *args)
    except RuntimeError:
        pass


def raisable(error: BaseException) -> BaseException:
    """`error`, unless passing it on would be taken for the end of the data or for a cancel."""
    if not isinstance(error, StopIteration | StopAsyncIteration | asyncio.CancelledError):
        return error
    wrapper = PipelineError(f"the function raised {type(error).__name__}")
    wrapper.__cause__ = error
    return wrapper


class _Pool(Executor):
    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        call = partial(contextvars.copy_context().run, fn, *args, **kwargs)
        start(partial(_settle, future, call))
        return future


def _settle(future: Future[T], call: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(raisable(error))


POOL: Executor = _Pool()


async def off_loop(fn: Callable[..., T], *args: Any) -> T:
    """One blocking call on a thread. If the await is cancelled, the call is abandoned."""
    return await asyncio.wrap_future(POOL.submit(fn, *args))


async def off_loop_if(is_heavy: object, fn: Callable[..., T], *args: Any) -> T:
    """A light call is made at once, since the trip to a thread would cost more."""
    return await off_loop(fn, *args) if is_heavy else fn(*args)
