"""An iterator that runs ahead on a thread."""

import asyncio
import queue
from collections import deque
from collections.abc import AsyncGenerator, Iterator
from typing import TypeVar

from asyncpipe.core import threads
from asyncpipe.core.scope import Signal

T = TypeVar("T")


async def ahead_on_thread(iterator: Iterator[T], depth: int) -> AsyncGenerator[T, None]:
    """Up to `depth` steps ahead. Unlike with a hop for each, it goes on while the loop is busy."""
    loop, arrived = asyncio.get_running_loop(), Signal()
    ready: deque[T] = deque()
    may_go_on: queue.SimpleQueue[bool] = queue.SimpleQueue()
    is_closed = False

    def work() -> None:
        for item in iterator:
            ready.append(item)
            del item
            threads.notify(loop, arrived.wake)
            if not may_go_on.get() or is_closed:
                return

    for _ in range(depth - 1):
        may_go_on.put(True)
    working = threads.POOL.submit(work)
    working.add_done_callback(lambda _: threads.notify(loop, arrived.wake))
    try:
        while not working.done() or ready:
            if ready:
                may_go_on.put(True)
                yield ready.popleft()
            else:
                await arrived.wait()
        working.result()
    finally:
        is_closed = True
        may_go_on.put(False)
