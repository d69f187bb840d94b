"""A wait for storage that `stop()` cuts short, since a server may stall or fail for minutes."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from asyncpipe.core.scope import raise_if_cancelled
from asyncpipe.core.stopping import Stop, Stopped

T = TypeVar("T")


async def unless_stopped(stop: Stop, read: Callable[..., Awaitable[T]], *args: Any) -> T:
    """`await read(*args)`, which `stop` cancels and turns into `Stopped`.

    The state stays exact, because a position counts only what was given. Whatever `read` opens
    must belong to the stage's scope, as its result may be dropped.
    """
    stop.check()
    task = asyncio.current_task()
    assert task is not None
    cancels, interrupted = task.cancelling(), False

    def interrupt() -> None:
        nonlocal interrupted
        interrupted = task.cancel()

    stop.listeners.add(interrupt)
    try:
        return await read(*args)
    finally:
        stop.listeners.discard(interrupt)
        # Whatever became of the cancel: as a storage error it could be skipped, and the file lost.
        if interrupted:
            if task.uncancel() > cancels:
                raise asyncio.CancelledError
            raise_if_cancelled()
            raise Stopped
