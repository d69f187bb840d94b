"""Ranges of a file for a decoder that runs on a thread.

The loop fetches them ahead of need. But what the system has cached of a local file takes no
waiting, so the decoder copies that itself when it gets there. The file is never mapped: one that
was then cut short would end the process by a signal, and one that was edited would change rows.
"""

import asyncio
import os
import weakref
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from asyncpipe.core import threads
from asyncpipe.core.arrays import ArrayPool
from asyncpipe.core.context import Context
from asyncpipe.core.locations import is_local
from asyncpipe.core.memory import Hold
from asyncpipe.formats.ranges import Pending
from asyncpipe.storage import paths, zips
from asyncpipe.storage.reader import RandomFile

_RANGES_AT_ONCE = 16
_PASSING = 4 << 20  # A cached range up to this size is decoded before it could be counted.
_LARGEST_REUSED, _SPARE_BUFFERS = 16 << 20, 16


class _Buffers(ArrayPool):
    """Shared by the files of one reader, which each have a few in use."""

    def __init__(self) -> None:
        super().__init__(most_spare=_SPARE_BUFFERS)


class _Lazy:
    """A `Pending` that is read by the first call of `result`."""

    def __init__(self, read: Callable[["_Lazy"], Any]) -> None:
        self._read = read
        self._data: Any = None
        self.future: Future[bytes] | None = None  # While this lives, its bytes are counted.

    def result(self) -> Any:
        if self._data is None:
            self._data = self._read(self)
        return self._data


class Fetching:
    """A `Fetcher`. Closing it fails every request, so that no thread is left waiting."""

    def __init__(self, context: Context, name: str, file: RandomFile, share: int) -> None:
        self.size, self.share = file.size, share
        self._context, self._file, self._loop = context, file, asyncio.get_running_loop()
        self._hold = Hold(context.shared.budget, context.meter)
        self._limit = asyncio.Semaphore(_RANGES_AT_ONCE)
        self._pending: set[Future[bytes]] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_closed = False
        self._name, self._pool = name, context.learned(_Buffers)
        is_plain = is_local(name) and not (zips.is_zip(name) or zips.may_be_member(name))
        self.is_cached = is_plain and hasattr(os, "RWF_NOWAIT")  # Until a read shows otherwise.

    def empty(self, size: int) -> Any:
        return (np.empty if size > _LARGEST_REUSED else self._pool.empty)((size,), np.uint8)

    def request(self, start: int, stop: int) -> Pending:
        if self.is_cached:
            return _Lazy(partial(self._read_now, start, stop))
        return self._ask_loop(start, stop)

    def _read_now(self, start: int, stop: int, lazy: _Lazy) -> Any:
        if self.is_cached and not self._is_closed:
            data = self.empty(max(0, min(stop, self.size) - start))
            if self._copy_cached(start, data):
                if len(data) > _PASSING:
                    threads.notify(self._loop, self._count_while_alive, lazy, len(data))
                return data.data
            self.is_cached = False
        lazy.future = self._ask_loop(start, stop)
        return lazy.future.result()

    def _copy_cached(self, start: int, out: Any) -> bool:
        """False if it would have to wait, or at any fault, which the usual read then reports."""
        try:
            descriptor = os.open(paths.path_of(self._name), paths.READ_ONLY | os.O_NONBLOCK)
            try:
                is_whole = os.preadv(descriptor, [out], start, os.RWF_NOWAIT) == len(out)
                return is_whole and paths.version_of(os.fstat(descriptor)) == self._file.version
            finally:
                os.close(descriptor)
        except (OSError, OverflowError):
            return False

    def _ask_loop(self, start: int, stop: int) -> Future[bytes]:
        future: Future[bytes] = Future()
        self._pending.add(future)
        if self._is_closed:  # Looked at second, so that `close` cannot miss this one.
            future.cancel()
        threads.notify(self._loop, self._start, future, start, stop)
        return future

    def _start(self, future: Future[bytes], start: int, stop: int) -> None:
        if self._is_closed:
            return
        self._count_while_alive(future, max(0, min(stop, self.size) - start))
        self._tasks.add(task := self._context.spawn(self._fetch(future, start, stop)))
        task.add_done_callback(self._tasks.discard)

    def _count_while_alive(self, holder: object, size: int) -> None:
        self._count(size)
        weakref.finalize(holder, threads.notify, self._loop, self._count, -size).atexit = False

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
