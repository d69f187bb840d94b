"""The loop reads ranges of a file for a decoder that runs on a thread."""

import asyncio
import weakref
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress

from asyncpipe.core import threads
from asyncpipe.core.context import Context
from asyncpipe.core.memory import Hold
from asyncpipe.storage.reader import RandomFile

_RANGES_AT_ONCE = 16


class Fetching:
    """A `Fetcher`. Closing it fails every request, so that no thread is left waiting."""

    def __init__(self, context: Context, file: RandomFile, share: int) -> None:
        self.size, self.share = file.size, share
        self._context, self._file, self._loop = context, file, asyncio.get_running_loop()
        self._hold = Hold(context.shared.budget, context.meter)
        self._limit = asyncio.Semaphore(_RANGES_AT_ONCE)
        self._pending: set[Future[bytes]] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_closed = False

    def request(self, start: int, stop: int) -> Future[bytes]:
        future: Future[bytes] = Future()
        self._pending.add(future)
        if self._is_closed:  # Looked at second, so that `close` cannot miss this one.
            future.cancel()
        threads.notify(self._loop, self._start, future, start, stop)
        return future

    def _start(self, future: Future[bytes], start: int, stop: int) -> None:
        if self._is_closed:
            return
        size = max(0, min(stop, self.size) - start)
        self._count(size)
        weakref.finalize(future, threads.notify, self._loop, self._count, -size).atexit = False
        self._tasks.add(task := self._context.spawn(self._fetch(future, start, stop)))
        task.add_done_callback(self._tasks.discard)

    def _count(self, change: int) -> None:
        if not self._is_closed:
            self._hold.set(self._hold.size + change)

    async def _fetch(self, future: Future[bytes], start: int, stop: int) -> None:
        with suppress(InvalidStateError):  # It was cancelled meanwhile.
            try:
                async with self._limit:
                    data = await self._file.read(start, stop)
            except Exception as error:
                future.set_exception(error)
            else:
                future.set_result(data)
        self._pending.discard(future)

    def close(self) -> None:
        self._is_closed = True
        self._hold.set(0)
        for future in list(self._pending):
            future.cancel()
        for task in self._tasks:
            task.cancel()
