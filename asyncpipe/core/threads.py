"""The library's threads: started on demand, kept warm for a while, and never joined at exit.

`ThreadPoolExecutor` will not do, because a call that blocks there holds up the interpreter's exit.
"""

import _thread
import asyncio
import atexit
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
_EXIT_SECONDS = 1.0
_CROWD = 8
_idle: list[_Inbox] = []
_busy: set[_Inbox] = set()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)
    os.register_at_fork(after_in_child=_busy.clear)


@atexit.register
def _let_calls_return() -> None:
    """The process aborts if it ends while a thread comes back from C++, as from OpenCV or Arrow."""
    deadline = time.monotonic() + _EXIT_SECONDS
    while _busy and time.monotonic() < deadline:
        time.sleep(0.001)


def start(work: Callable[[], None]) -> None:
    """Run `work`, which must not raise, on a thread that has nothing else to do."""
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = queue.SimpleQueue()
        thread = threading.Thread(
            target=_serve, args=(inbox,), name="asyncpipe-worker", daemon=True
        )
        if len(_busy) < _CROWD:
            thread.start()
        else:  # start() waits until the thread has run, which in a crowd would stall the loop.
            _thread.start_new_thread(thread.start, ())
    _busy.add(inbox)
    inbox.put(work)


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
