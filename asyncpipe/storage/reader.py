"""How stages read a file, wherever it is: as a stream, by ranges, or whole."""

import tempfile
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from functools import partial
from typing import Any, NamedTuple, cast

from asyncpipe.core.context import Context
from asyncpipe.core.errors import StateError
from asyncpipe.core.threads import off_loop
from asyncpipe.storage import local
from asyncpipe.storage.cache import Entry, FileCache, Filling, put
from asyncpipe.storage.config import File, digest, identity, is_local, shown
from asyncpipe.storage.download import Download, RangeReader
from asyncpipe.storage.ranges import Ranges, is_worth_splitting
from asyncpipe.storage.reply import BLOCK, Body, Content, too_large
from asyncpipe.storage.session import session_of

_JOINED_ON_LOOP = 8 * BLOCK


class OpenFile:
    """Closed at the end of `blocks()`, by `aclose()`, or with the stage that opened it."""

    def __init__(self, context: Context, source: Content) -> None:
        self.version = source.version
        self.size = source.size
        self._source = source
        # Not deferred, or a stage that reads a million files would remember them all.
        self._owner = context.scope.streams
        self._owner[self] = cast(Any, self)

    async def blocks(self) -> AsyncGenerator[bytes, None]:
        try:
            while block := await self._source.read():
                yield block
        finally:
            await self.aclose()

    async def aclose(self) -> None:
        self._owner.pop(self, None)
        await self._source.aclose()


class RandomFile(NamedTuple):
    version: str
    size: int
    read_within: Callable[[int, int], Awaitable[bytes]]
    spool: OpenFile | None = None

    async def read(self, start: int, stop: int) -> bytes:
        stop = min(stop, self.size)
        return await self.read_within(start, stop) if start < stop else b""

    async def aclose(self) -> None:
        """Gives back any temporary copy now, and not only at the end of the stage."""
        if self.spool is not None:
            await self.spool.aclose()


async def open_file(
    context: Context, file: File, *, offset: int = 0, version: str | None = None
) -> OpenFile:
    """The file's content from `offset` on. It must still have `version`, if that is given."""
    if is_local(file):
        source: Content = await local.open_off_loop(local.open_stream, file, offset)
    else:
        source = await _open_remote(context, file, offset)
    opened = OpenFile(context, source)
    try:
        _note(context, file, opened.version, version)
    except StateError:
        await opened.aclose()
        raise
    return opened


async def open_random(context: Context, file: File, *, version: str | None = None) -> RandomFile:
    """A file whose ranges can be read in any order, and at the same time."""
    if is_local(file):
        opened = await _open_local_random(file)
    else:
        opened = await _open_remote_random(context, file)
    _note(context, file, opened.version, version)
    return opened


async def file_version(context: Context, file: File) -> str:
    if is_local(file):
        return local.version_of(await off_loop(local.look_at, file))
    download = _download(context, file)
    cache = download.session.cache(file.storage)
    if cache and not file.storage.revalidate:
        for key in _key(file), _key(file, "stamp"):
            if entry := await _current_entry(download, cache, key):
                entry.close()
                return entry.version
    return (await download.probe()).version


async def read_remote(context: Context, file: File) -> bytes:
    """A whole object, up to the storage's limit."""
    source, limit = await _open_remote(context, file, 0), file.storage.max_object_size
    if context.files_read is not None:
        context.files_read[file] = source.version
    if (source.size or 0) > limit or (content := await _gather(source, limit)) is None:
        await source.aclose()
        raise too_large(file)
    return content


def _note(context: Context, file: File, version: str, expected: str | None) -> None:
    if expected is not None and version != expected:
        raise StateError(
            f"{shown(file)} has changed since the state was saved, so its position means nothing "
            "now. Restore the file, or start the epoch again with iterate(epoch=...)"
        )
    if context.files_read is not None:
        context.files_read[file] = version


def _download(context: Context, file: File) -> Download:
    return Download(session_of(context), context.meter, file)


def _key(file: File, *part: object) -> str:
    options = file.storage.options or {}
    return digest(identity(file), options.get("endpoint"), options.get("account_name"), *part)


async def _gather(body: Body, limit: int) -> bytes | None:
    """All of a body, which is then closed; None if that is more than `limit` bytes."""
    blocks, size = [], 0
    try:
        while block := await body.read():
            blocks.append(block)
            size += len(block)
            if size > limit:
                return None
    except BaseException:
        blocks.clear()  # The error may be kept for long, and this frame with it.
        raise
    finally:
        await body.aclose()
    return b"".join(blocks) if size <= _JOINED_ON_LOOP else await off_loop(b"".join, blocks)


async def _current_entry(
    download: Download, cache: FileCache, key: str, offset: int = 0
) -> Entry | None:
    entry = await local.open_off_loop(cache.open, key, offset)
    if entry is None or not download.file.storage.revalidate:
        return entry
    current = False
    try:
        current = entry.stamp.trusted and entry.stamp.matches(await download.probe(entry.stamp))
    finally:
        if not current:
            entry.close()
    return entry if current else None


async def _open_range(
    context: Context, download: Download, start: int, stop: int | None
) -> Content:
    reader = RangeReader(download, start, stop)
    await reader.open()
    return Ranges(context, download, reader) if is_worth_splitting(download, reader) else reader


async def _open_remote(context: Context, file: File, offset: int) -> Content:
    download, storage = _download(context, file), file.storage
    if (cache := download.session.cache(storage)) is None:
        return await _open_range(context, download, offset, None)
    key = _key(file)
    if entry := await _current_entry(download, cache, key, offset):
        return entry
    source = await _open_range(context, download, offset, None)
    assert download.stamp is not None
    usable = download.cacheable and (download.stamp.trusted or not storage.revalidate)
    if offset == 0 and usable and (source.size or 0) < cache.size:
        return Filling(source, cache, key, download.stamp)
    return source


async def _open_local_random(path: str) -> RandomFile:
    status = await off_loop(local.look_at, path)
    version = local.version_of(status)
    return RandomFile(version, status.st_size, partial(off_loop, local.read_range, path, version))


async def _open_remote_random(context: Context, file: File) -> RandomFile:
    download = _download(context, file)
    cache, key = download.session.cache(file.storage), _key(file, "stamp")
    if cache and (entry := await _current_entry(download, cache, key)):
        stamp = download.stamp = entry.stamp
    else:
        stamp = await download.probe()
        if not download.ranged:
            return await _spool(context, file)
        if not download.cacheable:
            cache = None
        if cache:
            await put(cache, key, stamp, b"")
    assert stamp.size is not None
    return RandomFile(stamp.version, stamp.size, partial(_read_range, context, download, cache))


async def _read_range(
    context: Context, download: Download, cache: FileCache | None, start: int, stop: int
) -> bytes:
    assert download.stamp is not None
    key = _key(download.file, download.stamp, start, stop) if cache else ""
    entry = await local.open_off_loop(cache.open, key) if cache else None
    content = await _gather(
        entry or await _open_range(context, download, start, stop), stop - start
    )
    assert content is not None
    if cache and not entry:
        await put(cache, key, download.stamp, content)
    return content


class _Spool:
    """Stands as the source of an `OpenFile`, so that a stage's end removes the copy."""

    def __init__(self, source: Content) -> None:
        self.version, self.size, self.read = source.version, source.size, source.read
        self.file = tempfile.NamedTemporaryFile(prefix="asyncpipe-")  # noqa: SIM115

    async def aclose(self) -> None:
        await off_loop(self.file.close)


async def _spool(context: Context, file: File) -> RandomFile:
    """For a server that has no ranges to give, the whole object goes to a temporary file."""
    async with aclosing(await _open_remote(context, file, 0)) as source:
        spool = await off_loop(_Spool, source)
        owner, size = OpenFile(context, spool), 0
        while block := await source.read():
            size += await off_loop(spool.file.write, block)
            if source.size is None and size > file.storage.max_object_size:
                await owner.aclose()
                raise too_large(file)
    await off_loop(spool.file.flush)
    copy = await _open_local_random(spool.file.name)
    return copy._replace(version=source.version, spool=owner)
