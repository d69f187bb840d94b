"""Files on this machine. Everything that blocks is meant for a thread."""

import asyncio
import os
import stat
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from io import BufferedReader
from typing import Any, TypeVar

from asyncpipe.core import descriptors
from asyncpipe.core.threads import POOL, off_loop
from asyncpipe.storage import local_zips, zips
from asyncpipe.storage.config import File, Storage
from asyncpipe.storage.paths import READ_ONLY
from asyncpipe.storage.paths import failure as failure
from asyncpipe.storage.paths import path_of as path_of
from asyncpipe.storage.paths import version_of as version_of
from asyncpipe.storage.reply import BLOCK, changed, too_large

Opened = TypeVar("Opened", bound="LocalStream | None")


def look_at(file: str) -> os.stat_result:
    try:
        return os.stat(path_of(file))
    except OSError as error:
        raise failure(file, error) from None


def open_to_read(path: str) -> BufferedReader:
    return descriptors.retrying(lambda: open(path, "rb"))


def read_any(location: str, storage: Storage) -> tuple[bytes, Callable[[], str]]:
    """The bytes of a file or of a zip's member, and a function that gives its version."""
    limit = storage.max_object_size
    if ".zip" in location.lower() and (found := local_zips.read_member(location, limit)):
        content, member = found
        if content is None:
            raise too_large(File(location, storage))
        return content, lambda: member.version
    data, status = read_whole(location, storage)
    return data, partial(version_of, status)


def read_whole(location: str, storage: Storage) -> tuple[bytes, os.stat_result]:
    """A file's bytes and status in four system calls, since each one gives up the GIL."""
    limit = storage.max_object_size
    try:
        descriptor = descriptors.retrying(os.open, path_of(location), READ_ONLY)
        try:
            status = os.fstat(descriptor)
            size = status.st_size
            if size <= limit:
                data = os.read(descriptor, size + 1)
                if len(data) == size:
                    return data, status
                # A pipe, or a file that is not the size that it claims.
                blocks, size = [data], len(data)
                while size <= limit and (data := os.read(descriptor, BLOCK)):
                    blocks.append(data)
                    size += len(data)
                if size <= limit:
                    return b"".join(blocks), status
        finally:
            os.close(descriptor)
    except OSError as error:
        raise failure(location, error) from None
    raise too_large(File(location, storage))


def read_small(file: File, limit: int) -> tuple[bytes, str] | None:
    """The bytes and version of a regular file of at most `limit` bytes; None for any other."""
    if ".zip" in file.lower():
        if found := local_zips.read_member(file, limit):
            content, member = found
            return (content, member.version) if content else None
        if zips.is_zip(file):
            return None
    status = look_at(file)  # Before opening, which would disturb the writer of a pipe.
    if not (stat.S_ISREG(status.st_mode) and 0 < status.st_size <= limit):
        return None
    data, status = read_whole(file, file.storage)
    return (data, version_of(status)) if len(data) == status.st_size else None


def read_range(file: str, version: str, start: int, stop: int) -> bytes:
    try:
        with open_to_read(path_of(file)) as handle:
            handle.seek(start)
            data = handle.read(stop - start)
            if version_of(os.fstat(handle.fileno())) != version:
                raise changed(file)
            return data
    except OSError as error:
        raise failure(file, error) from None


class LocalStream:
    """Made on a thread, where it reads its first block, so that a small file costs one hop."""

    def __init__(
        self,
        name: str,
        handle: BufferedReader,
        offset: int,
        version: str,
        size: int | None,
        block_size: int = BLOCK,
    ) -> None:
        self._block_size = min(BLOCK, block_size)
        self.version = version
        self.size = size
        self._name = name
        self._handle = handle
        self._left = None if size is None else max(0, size - offset)
        self._reading = False
        self._try_cache = size is not None and hasattr(os, "RWF_NOWAIT")
        self._stream: Any = None
        self._inode: int | None = None  # Set once the file is opened anew for each block.
        if offset:
            handle.seek(offset)
        self._first = self._count(handle.read1(self._wanted()))
        if self._left == 0:
            handle.close()
        else:
            from aiofiles.threadpool.binary import AsyncBufferedReader  # Here, off the loop.

            self._stream = AsyncBufferedReader(handle, loop=None, executor=POOL)

    def _wanted(self) -> int:
        return self._block_size if self._left is None else min(self._block_size, self._left)

    def _count(self, block: bytes) -> bytes:
        if self._left is None:
            self._left = None if block else 0
        elif self._left and not block:
            raise changed(self._name)
        else:
            self._left -= len(block)
        return block

    async def read(self) -> bytes:
        if self._first or self._left == 0:
            block, self._first = self._first, b""
            return block
        if self._inode is not None:
            return self._count(await off_loop(self._reopen_and_read))
        self._reading = True
        try:
            block = self._count(self._cached() or await self._stream.read1(self._wanted()))
            if self._left == 0:
                await off_loop(self.finish)
        except OSError as error:
            self._reading = False
            raise failure(self._name, error) from None
        self._reading = False
        return block

    def release_descriptor(self) -> bool:
        """From now on, open the file for each block. False if that cannot be done, as of a pipe."""
        if self._left == 0:
            return True
        if self.size is None:
            return False
        self._inode = os.fstat(self._handle.fileno()).st_ino
        self._handle.close()
        return True

    def _reopen_and_read(self) -> bytes:
        assert self.size is not None and self._left is not None
        try:
            with open_to_read(path_of(self._name)) as handle:
                handle.seek(self.size - self._left)
                block = handle.read(self._wanted())
                status = os.fstat(handle.fileno())
        except OSError as error:
            raise failure(self._name, error) from None
        if status.st_ino != self._inode or not self._is_unchanged(status):
            raise changed(self._name)
        return block

    def _is_unchanged(self, status: os.stat_result) -> bool:
        return self.size is None or version_of(status) == self.version

    def _cached(self) -> Any:
        """What the page cache has of the next block. This never waits, so it needs no thread."""
        if not self._try_cache:
            return None
        block, offset = bytearray(self._wanted()), self._handle.tell()
        try:
            del block[os.preadv(self._handle.fileno(), [block], offset, os.RWF_NOWAIT) :]
        except OSError as error:
            self._try_cache = isinstance(error, BlockingIOError)  # Else the file system cannot.
            return None
        self._handle.seek(offset + len(block))
        return block

    def finish(self) -> None:
        with self._handle as handle:
            if not self._is_unchanged(os.fstat(handle.fileno())):
                raise changed(self._name)

    def close(self) -> None:
        self._left, self._first = 0, b""
        if self._reading:  # Closing waits for the abandoned read.
            POOL.submit(self._handle.close)
        else:
            self._handle.close()

    async def aclose(self) -> None:
        self.close()


def open_stream(file: str, offset: int, block_size: int = BLOCK) -> LocalStream:
    handle = None
    try:
        handle = open_to_read(path_of(file))
        status = os.fstat(handle.fileno())
        # Pipes, and the files under /proc, have content but no size.
        size = status.st_size if stat.S_ISREG(status.st_mode) and status.st_size else None
        return LocalStream(file, handle, offset, version_of(status), size, block_size)
    except OSError as error:
        if handle is not None:
            handle.close()
        raise failure(file, error) from None


async def open_off_loop(opener: Callable[..., Opened], *args: Any) -> Opened:
    """Like `off_loop`, but a stream that opens after a cancel is closed."""
    future = POOL.submit(opener, *args)
    try:
        return await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        future.add_done_callback(_close_late)
        raise


def _close_late(future: Future[Any]) -> None:
    if not future.cancelled() and not future.exception() and (stream := future.result()):
        stream.close()
