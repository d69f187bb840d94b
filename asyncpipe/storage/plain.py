"""A file that is not inside a zip, on disk or on a server: as a stream, by ranges, or whole."""

import tempfile
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import Any, NamedTuple, cast

from asyncpipe.core.context import Context
from asyncpipe.core.locations import digest, identity, is_hub, is_local
from asyncpipe.core.threads import off_loop
from asyncpipe.storage import hub, local
from asyncpipe.storage.cache import Entry, FileCache, Filling, put
from asyncpipe.storage.config import File
from asyncpipe.storage.download import Download, RangeReader, gather
from asyncpipe.storage.quota import Quota
from asyncpipe.storage.ranges import Ranges, is_worth_splitting
from asyncpipe.storage.reply import BLOCK, Content, Stamp, Unproven, too_large
from asyncpipe.storage.session import session_of


class OpenFile:
    """Closed at the end of `blocks()`, by `aclose()`, or with the stage that opened it.

    `kept` is how many descriptors it has from the run's quota.
    """

    def __init__(self, context: Context, source: Content, kept: int = 0) -> None:
        self._quota, self._kept = session_of(context).quota, kept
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
        kept, self._kept = self._kept, 0
        try:
            await self._source.aclose()
        finally:
            self._quota.release(kept)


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


async def open_stream(context: Context, file: File, offset: int) -> OpenFile:
    quota, needed = session_of(context).quota, _descriptors_for(file)
    if not quota.try_keep(needed):
        async with _borrowing(quota, needed):
            return await _open_without_keeping(context, file, offset)
    try:
        return OpenFile(context, await _open(context, file, offset), needed)
    except BaseException:
        quota.release(needed)
        raise


async def open_random(context: Context, file: File) -> RandomFile:
    if is_local(file):
        return await _open_local_random(context, file)
    async with _borrowing(session_of(context).quota, _descriptors_for(file)):
        return await _open_remote_random(context, file)


async def version_of(context: Context, file: File) -> str:
    if is_local(file):
        return local.version_of(await off_loop(local.look_at, file))
    if file.pin and file.pin.oid:
        return Stamp(file.pin.oid, "", None).version
    async with _borrowing(session_of(context).quota, _descriptors_for(file)):
        stamp = await _remote_stamp(_download(context, file))
    return stamp.version if stamp.trusted else Unproven(stamp.version)


async def _remote_stamp(download: Download) -> Stamp:
    file = download.file
    cache = download.session.cache(file.storage)
    if cache and not file.storage.revalidate:
        for key in _key(file), _key(file, "stamp"):
            if entry := await _current_entry(download, cache, key):
                entry.close()
                return entry.stamp
    return await download.probe()


async def read_remote(context: Context, file: File) -> tuple[bytes, str]:
    """A whole object, up to the storage's limit, and its version."""
    quota, needed = session_of(context).quota, _descriptors_for(file)
    await quota.borrow(needed)
    try:
        source, limit = await _open_remote(context, file, 0), file.storage.max_object_size
        if (source.size or 0) > limit or (content := await gather(source, limit)) is None:
            await source.aclose()
            raise too_large(file)
        return content, source.version
    finally:
        quota.give_back(needed)


def _descriptors_for(file: File) -> int:
    """A download that is cached has its copy open too."""
    return 1 if file.storage.cache_dir is None or is_local(file) else 2


@asynccontextmanager
async def _borrowing(quota: Quota, count: int) -> AsyncIterator[None]:
    await quota.borrow(count)
    try:
        yield
    finally:
        quota.give_back(count)


async def _open(context: Context, file: File, offset: int) -> Content:
    if is_local(file):
        return await local.open_off_loop(local.open_stream, file, offset, context.block_size(BLOCK))
    return await _open_remote(context, file, offset)


async def _open_without_keeping(context: Context, file: File, offset: int) -> OpenFile:
    """With more files open than the quota allows: if possible, no descriptor between blocks."""
    source: Content | None = None
    if not is_local(file):
        download = _download(context, file)
        if cache := download.session.cache(file.storage):
            source = await _current_entry(download, cache, _key(file), offset)
        if source is None:
            await download.probe()
            if download.ranged:
                return OpenFile(context, _BlockByBlock(context, download, offset))
    source = source or await _open(context, file, offset)
    if isinstance(source, local.LocalStream) and source.release_descriptor():
        return OpenFile(context, source)
    session_of(context).quota.keep(needed := _descriptors_for(file))
    return OpenFile(context, source, needed)


class _BlockByBlock:
    """Makes a request for each block, until the quota has room for a connection that stays."""

    def __init__(self, context: Context, download: Download, offset: int) -> None:
        assert download.stamp is not None and download.stamp.size is not None
        self.version, self.size = download.stamp.version, download.stamp.size
        self._context, self._download, self._position = context, download, offset
        self._quota = download.session.quota
        self._rest: Content | None = None
        self._kept = 0

    async def read(self) -> bytes:
        start = self._position
        if start >= self.size:
            return b""
        if not self._kept and self._quota.try_keep():
            self._kept = 1
            self._rest = await _open_range(self._context, self._download, start, None)
        if self._rest is not None:
            return await self._rest.read()
        stop = min(start + self._context.block_size(BLOCK), self.size)
        block = await _read_range(self._context, self._download, None, start, stop)
        self._position = stop
        return block

    async def aclose(self) -> None:
        kept, self._kept = self._kept, 0
        try:
            if self._rest is not None:
                await self._rest.aclose()
        finally:
            self._quota.release(kept)


def _download(context: Context, file: File) -> Download:
    session = session_of(context)
    session.block_size = context.block_size(BLOCK)
    find_backend = partial(hub.backend, context) if is_hub(file) else None
    return Download(session, context.meter, file, find_backend)


def _key(file: File, *part: object) -> str:
    options = file.storage.options or {}
    return digest(identity(file), options.get("endpoint"), options.get("account_name"), *part)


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


async def _open_local_random(context: Context, path: str) -> RandomFile:
    status = await off_loop(local.look_at, path)
    return local_random(context, path, local.version_of(status), status.st_size)


def local_random(context: Context, path: str, version: str, size: int) -> RandomFile:
    async def read(start: int, stop: int) -> bytes:
        async with _borrowing(session_of(context).quota, 1):
            return await off_loop(local.read_range, path, version, start, stop)

    return RandomFile(version, size, read)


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
    async with _borrowing(download.session.quota, 2 if cache else 1):
        entry = await local.open_off_loop(cache.open, key) if cache else None
        source = entry or await _open_range(context, download, start, stop)
        content = await gather(source, stop - start)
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
    copy = await _open_local_random(context, spool.file.name)
    return copy._replace(version=source.version, spool=owner)
