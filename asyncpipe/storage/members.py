"""The content of a zip's member: whole, as a stream, or by ranges."""

import asyncio
import os
import shutil
import tempfile
import weakref
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

from asyncpipe.core.context import Context
from asyncpipe.core.locations import is_local
from asyncpipe.core.scope import Scope
from asyncpipe.core.threads import off_loop
from asyncpipe.storage import local, plain, zips
from asyncpipe.storage.archives import Found
from asyncpipe.storage.plain import RandomFile
from asyncpipe.storage.reply import BLOCK, Content

_ON_LOOP = 64 << 10  # Inflating so little is quicker than a hop to a thread.
_REMOTE_PIECE = 4 << 20
_IN_MEMORY = 4 << 20
_COPIED_BYTES = 2 << 30  # Of the copies that are kept in case they are read again.


async def read_whole(found: Found) -> bytes:
    file, member, read = found
    stretch = b"" if member.refusal else await read(member.start, member.end)
    if member.size <= _ON_LOOP:
        return zips.unpack(file, member, stretch)
    return await off_loop(zips.unpack, file, member, stretch)


async def open_stream(context: Context, found: Found, offset: int) -> Content:
    member = found.member
    if max(member.size, member.packed) <= context.block_size(BLOCK):
        return _Whole(member, (await read_whole(found))[offset:])
    if offset and member.method != zips.STORED and _copies(context).is_sought_again(found):
        copy = await _copies(context).open(context, found)
        return _Stream(context, found, _Pieces(copy.read, offset, copy.size, BLOCK), None)
    return await _open_in_archive(context, found, offset)


async def _open_in_archive(context: Context, found: Found, offset: int) -> Content:
    file, member, read = found
    start = await _data_start(found)
    size = context.block_size(BLOCK if is_local(file) else _REMOTE_PIECE)
    if offset and member.method == zips.STORED:  # The CRC is of the whole, so it goes unchecked.
        pieces = _Pieces(read, start + offset, start + member.packed, size)
        return _Stream(context, found, pieces, None)
    pieces = _Pieces(read, start, start + member.packed, size)
    return _Stream(context, found, pieces, zips.Unpacker(file, member), offset)


async def open_random(context: Context, found: Found) -> RandomFile:
    member = found.member
    if member.method == zips.STORED and member.size > _ON_LOOP:
        read = partial(_read_stored, found, await _data_start(found))
        return RandomFile(member.version, member.packed, read)
    if member.size > _IN_MEMORY:
        return await _copies(context).open(context, found)
    return RandomFile(member.version, member.size, partial(_slice, await read_whole(found)))


async def _data_start(found: Found) -> int:
    file, member, read = found
    header = await read(member.start, member.start + zips.HEADER.size)
    return member.start + zips.data_start(file, member, header)


async def _read_stored(found: Found, first: int, start: int, stop: int) -> bytes:
    return await found.read(first + start, first + stop)


async def _slice(content: bytes, start: int, stop: int) -> bytes:
    return content[start:stop]


class _Whole:
    def __init__(self, member: zips.Member, content: bytes) -> None:
        self.version, self.size, self._content = member.version, member.size, content

    async def read(self) -> bytes:
        content, self._content = self._content, b""
        return content

    async def aclose(self) -> None:
        self._content = b""


class _Pieces:
    """A range in pieces of `size`. The next is on its way while the last is used."""

    def __init__(self, read: Any, start: int, stop: int, size: int) -> None:
        self._read, self._stop, self._size = read, stop, size
        self._starts = iter(range(start, stop, size))
        self._scope = Scope()
        self._task: asyncio.Task[None] | None = None
        self._next: bytes | Exception = b""

    async def _fetch(self) -> None:
        try:
            start = next(self._starts, self._stop)
            self._next = await self._read(start, min(start + self._size, self._stop))
        except Exception as error:
            self._next = error

    async def read(self) -> bytes:
        await (asyncio.wait([self._task]) if self._task else self._fetch())
        if isinstance(piece := self._next, Exception):
            raise piece
        self._task = self._scope.spawn(self._fetch())
        return piece

    async def aclose(self) -> None:
        await self._scope.close()


class _Stream:
    """Without an `unpacker` the pieces are the content. With one, `skip` bytes are left out."""

    def __init__(
        self,
        context: Context,
        found: Found,
        pieces: _Pieces,
        unpacker: zips.Unpacker | None,
        skip: int = 0,
    ) -> None:
        self.version, self.size = found.member.version, found.member.size
        self._pieces, self._unpacker, self._skip = pieces, unpacker, skip
        self._block_size = context.block_size(BLOCK)
        self.aclose = pieces.aclose

    async def read(self) -> bytes:
        if (unpacker := self._unpacker) is None:
            return await self._pieces.read()
        while unpacker.left:
            data = b""
            if unpacker.hungry and not (data := await self._pieces.read()):
                break
            block = await off_loop(unpacker.unpack, data, self._block_size)
            if not unpacker.left:
                unpacker.finish()  # Before the last block, as a reader may not ask for more.
            block, self._skip = block[self._skip :], max(0, self._skip - len(block))
            if block:
                return block
        unpacker.finish()
        return b""


class _Copy:
    """A temporary file, which goes when the last that reads it does, or with the run."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.lock = asyncio.Lock()
        self.path = ""
        self.opened: RandomFile | None = None

    def create(self) -> Any:
        descriptor, self.path = tempfile.mkstemp(prefix="asyncpipe-")
        self.remove = weakref.finalize(self, _unlink, self.path)
        return open(descriptor, "wb")

    async def read(self, start: int, stop: int) -> bytes:
        assert self.opened is not None
        return await self.opened.read(start, stop)


def _unlink(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)


class _Copies:
    """Compressed members cannot seek, so those that are read out of order are unpacked to disk."""

    def __init__(self) -> None:
        self._kept: dict[Any, _Copy] = {}  # The least recently used first.
        self._alive: weakref.WeakValueDictionary[Any, _Copy] = weakref.WeakValueDictionary()
        self._sought: set[Any] = set()
        self._dropped: set[Any] = set()
        self._bytes = 0  # Of those that are kept.
        self._is_revisited = False

    def is_sought_again(self, found: Found) -> bool:
        """Resuming begins in the middle once, which is not worth a copy."""
        key = str(found.file), found.member
        was_sought = key in self._sought
        self._sought.add(key)
        return was_sought

    async def open(self, context: Context, found: Found) -> RandomFile:
        key, member = (str(found.file), found.member), found.member
        copy = self._alive.setdefault(key, _Copy(member.size))
        async with copy.lock:
            if copy.opened is None:
                await self._make_room(key)
                await _fill(context, found, copy)
        self._bytes += 0 if self._kept.pop(key, None) else copy.size
        self._kept[key] = copy
        return RandomFile(member.version, member.size, copy.read)

    async def _make_room(self, key: Any) -> None:
        """A member that has to be unpacked again shows a shuffle, which comes back to them all.

        From then on, the copies may take as much of the disk as they leave free.
        """
        self._is_revisited |= key in self._dropped
        room = _COPIED_BYTES
        if self._is_revisited:
            room = max(room, (await off_loop(_free_bytes) + self._bytes) // 2)
        while self._bytes > room:
            self._dropped.add(oldest := next(iter(self._kept)))
            self._bytes -= self._kept.pop(oldest).size

    async def close(self) -> None:
        for copy in list(self._alive.values()):
            if copy.path:
                await off_loop(copy.remove)
        self._kept.clear()


def _free_bytes() -> int:
    return shutil.disk_usage(tempfile.gettempdir()).free


async def _fill(context: Context, found: Found, copy: _Copy) -> None:
    if copy.path:  # An earlier attempt failed.
        await off_loop(copy.remove)
    async with aclosing(await _open_in_archive(context, found, 0)) as source:
        try:
            with copy.create() as file:
                while block := await source.read():
                    await off_loop(file.write, block)
        except OSError as error:
            raise local.failure(found.file, error) from None
    version = local.version_of(await off_loop(local.look_at, copy.path))
    copy.opened = plain.local_random(context, copy.path, version, copy.size)


def _copies(context: Context) -> _Copies:
    return context.shared.run_scope.keep(_Copies, _Copies)
