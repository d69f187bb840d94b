"""Finding a member in a zip, wherever that is. A run opens each remote archive once."""

import asyncio
import io
import weakref
from collections import deque
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any, NamedTuple

from asyncpipe.core.context import Context
from asyncpipe.core.errors import StorageError
from asyncpipe.core.locations import identity, is_local
from asyncpipe.core.recent import Recent
from asyncpipe.core.scope import Scope
from asyncpipe.core.threads import notify, off_loop
from asyncpipe.storage import local, local_zips, plain, zips
from asyncpipe.storage.config import File
from asyncpipe.storage.plain import OpenFile, RandomFile
from asyncpipe.storage.reply import Forbidden, NotFound, too_large
from asyncpipe.storage.zips import Directory, Member

_TAIL = 66 << 10  # The end records, after the longest comment.
_MOST_OPEN = 4096
_MOST_COPIES = 32  # Of archives whose server has no ranges. Each takes a descriptor and disk space.
_ABSENT_SECONDS = 60  # For so long, names below a missing archive are taken as ordinary ones.
_BLOCK = 1 << 20
_BLOCKS_KEPT = 64
_SMALL = _BLOCK // 4
_IN_A_ROW = 4  # So many in a row show that members are read in the archive's order.
_BUSY = 16  # So many reads of tiny members cost more than the whole block that holds them.


class Found(NamedTuple):
    """`read(start, stop)` gives bytes of the archive."""

    file: File
    member: Member
    read: Callable[[int, int], Awaitable[bytes]]


async def find(context: Context, file: File) -> Found | None:
    """None if the name is an ordinary file's after all."""
    if is_local(file):
        found = await off_loop(local_zips.find, file)
        return found and _on_disk(context, file, *found)
    for name, inner in zips.splits(file):
        archive = _archive(context, _beside(file, name))
        try:
            opened = await archive.open()
        except (NotFound, Forbidden):
            continue
        if file.member and file.member.archive_version == opened.version:
            return Found(file, file.member, archive.read)
        if (directory := await archive.directory()) is not None:
            return Found(file, zips.member_of(directory, name, inner), archive.read)
    return None


async def find_only_member(context: Context, file: File) -> Found | None:
    """None if the file is no zip, whatever its name."""
    if (directory := await directory_of(context, file)) is None:
        return None
    member = await off_loop(zips.only_member, directory, file)
    if is_local(file):
        return _on_disk(context, file, file, member)
    return Found(file, member, _archive(context, file).read)


async def directory_of(context: Context, file: File) -> Directory | None:
    if is_local(file):
        return await off_loop(_local_directory, file)
    return await _archive(context, _beside(file, file)).directory()


def _local_directory(file: File) -> Directory | None:
    try:
        return local_zips.directory_of(file)
    except StorageError:
        with local.open_to_read(local.path_of(file)) as handle:
            if handle.read(len(zips.MAGIC)) == zips.MAGIC:
                raise
        return None


def _on_disk(context: Context, file: File, archive: str, member: Member) -> Found:
    opened = plain.local_random(context, archive, member.archive_version, member.end)
    return Found(file, member, opened.read)


def _beside(file: File, name: str) -> File:
    """The archive, reached as its member would be."""
    archive = File(str(name), file.storage)
    archive.pin = file.pin
    return archive


class _Archives:
    def __init__(self, memory_limit: int) -> None:
        self.open: Recent[Any, _Archive] = Recent(_MOST_OPEN)
        self.blocks: Recent[Any, _Block] = Recent(
            min(_BLOCKS_KEPT, 2 + memory_limit // (8 * _BLOCK))
        )

        self._copied: deque[_Archive] = deque()

    def note_copy(self, archive: "_Archive") -> None:
        self._copied.append(archive)
        if len(self._copied) > _MOST_COPIES:
            oldest = self._copied.popleft()
            for key in [key for key, each in self.open.items() if each is oldest]:
                del self.open[key]

    def close(self) -> None:
        self.open.clear()
        self.blocks.clear()
        self._copied.clear()


def _remove_copy(scope: Scope, copy: OpenFile) -> None:
    if copy in scope.streams:  # Else the run has ended, and removed it.
        scope.spawn(copy.aclose())


def _archive(context: Context, file: File) -> "_Archive":
    """A `File` from a worker process has a copy of the storage, so only its settings count."""
    shared, storage = context.shared, file.storage
    kept = shared.run_scope.keep(_Archives, lambda: _Archives(shared.budget.limit))
    key = str(file), file.pin, repr((storage.options, storage.headers, storage.client))
    return kept.open.use(key, lambda: _Archive(context, file, kept))


class _Block:
    """A stretch of an archive that has been read from lately."""

    def __init__(self) -> None:
        self.lock = asyncio.Lock()
        self.data: bytes | None = None
        self.is_wanted = False  # As a whole.
        self._reads = self._bytes = 0

    def note(self, size: int, is_in_order: bool) -> None:
        self._reads += 1
        self._bytes += size
        self.is_wanted |= is_in_order or (self._reads >= _BUSY and self._bytes <= _SMALL)


class _Archive:
    def __init__(self, context: Context, file: File, kept: _Archives) -> None:
        # A temporary copy, made for a server without ranges, outlasts the stage that asked first.
        self._context = context.replace(scope=context.shared.run_scope)
        self._file, self._kept = file, kept
        self._opening, self._listing = asyncio.Lock(), asyncio.Lock()
        self._opened: RandomFile | None = None
        self._absence, self._absent_until = StorageError(), 0.0
        self._version: object = None  # What the process remembers the directory by.
        self._is_zip = True
        self._last_stop = self._in_a_row = 0

    async def open(self) -> RandomFile:
        if self._opened is not None:
            return self._opened
        async with self._opening:
            if monotonic() < self._absent_until:
                raise type(self._absence)(*self._absence.args)
            try:
                self._opened = self._opened or await self._open_anew()
            except (NotFound, Forbidden) as error:
                self._absence, self._absent_until = error, monotonic() + _ABSENT_SECONDS
                raise
            return self._opened

    async def _open_anew(self) -> RandomFile:
        opened = await plain.open_random(self._context, self._file)
        self._version = identity(self._file), opened.version, opened.size
        if opened.spool is not None:
            self._version = object()  # A server without ranges may name no version either.
            self._kept.note_copy(self)
            # Members may still be read after the run has dropped this archive.
            remove = asyncio.get_running_loop(), _remove_copy, self._context.scope, opened.spool
            weakref.finalize(self, notify, *remove).atexit = False
        return opened

    async def directory(self) -> Directory | None:
        """None if this is no zip. Some servers describe a.zip, and serve it as a.zip/content."""
        opened = await self.open()
        async with self._listing:
            directory = await self._read_directory(opened) if self._is_zip else None
            self._is_zip = directory is not None
            return directory

    async def _read_directory(self, opened: RandomFile) -> Directory | None:
        file, size, key = self._file, opened.size, self._version
        if (known := zips.directories.get(key)) is not None:
            return known
        tail, start = b"", max(0, size - _TAIL)
        while True:
            if size - start > max(_TAIL, file.storage.max_object_size):
                raise too_large(file)
            tail = await opened.read(start, size - len(tail)) + tail
            try:
                end = _Tail(tail, size)
                return await off_loop(zips.directories.read, key, file, opened.version, end)
            except _BeforeTail as missing:
                start = missing.args[0]
            except StorageError:
                if await opened.read(0, len(zips.MAGIC)) == zips.MAGIC:
                    raise
                return None

    async def read(self, start: int, stop: int) -> bytes:
        """Exactly these bytes, unless the blocks that they lie in are likely to serve again."""
        self._in_a_row = self._in_a_row + 1 if start == self._last_stop else 0
        self._last_stop, is_in_order = stop, self._in_a_row >= _IN_A_ROW
        opened = await self.open()
        try:
            if not 0 < stop - start <= _SMALL:
                return await opened.read(start, stop)
            blocks = {
                first: self._kept.blocks.use((self._version, first), _Block)
                for first in range(start - start % _BLOCK, stop, _BLOCK)
            }
            for block in blocks.values():
                block.note(stop - start, is_in_order)
            if not all(block.is_wanted for block in blocks.values()):
                return await opened.read(start, stop)
            pieces = []
            for first, block in blocks.items():
                if block.data is None:
                    async with block.lock:
                        block.data = block.data or await opened.read(first, first + _BLOCK)
                pieces.append(block.data[max(0, start - first) : stop - first])
            return b"".join(pieces)
        except StorageError:
            self._opened = None  # It may have been replaced, and a service runs for long.
            raise


class _BeforeTail(Exception):
    """`zipfile` wants the bytes from this offset on."""


class _Tail(io.RawIOBase):
    """A file of which only the end is at hand."""

    def __init__(self, data: bytes, size: int) -> None:
        self._data, self._size, self._position = data, size, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("cannot seek before the start")
        self._position = position
        return position

    def read(self, size: int = -1, /) -> bytes:
        start = self._position - (self._size - len(self._data))
        if start < 0:
            raise _BeforeTail(self._position)
        data = self._data[start : None if size < 0 else start + size]
        self._position += len(data)
        return data
