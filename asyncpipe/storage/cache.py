"""Copies of remote files in one folder, which any number of processes may share without a lock.

An entry is the content, a newline, and one line of JSON that describes it. It is written under
another name and renamed when whole, so it is either there in full or not at all.
"""

import asyncio
import contextlib
import json
import logging
import os
import re
import threading
from io import BufferedReader

from asyncpipe.core.atomic import AtomicFile, is_abandoned
from asyncpipe.core.threads import POOL, off_loop
from asyncpipe.storage.local import LocalStream, open_to_read
from asyncpipe.storage.reply import Content, Stamp

FORMAT = 1

_OUR_NAME = re.compile(r"[0-9a-f]{24}\.(entry|\w+\.part)")
_LONGEST_TRAILER = 4096
_SLACK = 20  # A twentieth of the size may be written between looks at what others have added.

logger = logging.getLogger("asyncpipe")


class Entry(LocalStream):
    def __init__(self, path: str, handle: BufferedReader, offset: int) -> None:
        end = handle.seek(0, os.SEEK_END)
        handle.seek(max(0, end - _LONGEST_TRAILER))
        line = handle.read().rpartition(b"\n")[2]
        trailer = json.loads(line)
        if trailer["format"] != FORMAT or trailer["length"] != end - len(line) - 1:
            raise ValueError("not a whole entry")
        self.stamp = Stamp(*trailer["stamp"])
        handle.seek(0)
        super().__init__(path, handle, offset, self.stamp.version, trailer["length"])

    def _is_unchanged(self, status: os.stat_result) -> bool:
        return True  # Its time is that of its last use, and says nothing of its content.


class FileCache:
    """Every method blocks. A cache that cannot be read or written only makes reads slower."""

    def __init__(self, parent: str, size: int) -> None:
        self.folder = os.path.join(parent, f"asyncpipe-files-v{FORMAT}")
        self.size = size
        self._lock = threading.Lock()
        self._allowance = 0  # Bytes that may be written before the folder is looked at again.
        self._warned = False

    def path(self, key: str) -> str:
        return os.path.join(self.folder, f"{key}.entry")

    def open(self, key: str, offset: int = 0) -> Entry | None:
        path = self.path(key)
        with contextlib.ExitStack() as undo:
            try:
                entry = Entry(path, undo.enter_context(open_to_read(path)), offset)
            except (OSError, ValueError, LookupError, TypeError):
                return None
            undo.pop_all()
        with contextlib.suppress(OSError):
            os.utime(path)
        return entry

    def reserve(self, size: int) -> None:
        with self._lock:
            if size > self._allowance:
                self._allowance = self._make_room(size)
            self._allowance -= size

    def _make_room(self, needed: int) -> int:
        """Evict the least recently used until `needed` bytes fit, and say how many may be added."""
        os.makedirs(self.folder, exist_ok=True)
        found = []
        for item in os.scandir(self.folder):
            if _OUR_NAME.fullmatch(item.name):
                with contextlib.suppress(FileNotFoundError):
                    status = item.stat(follow_symlinks=False)
                    found.append((status.st_mtime, status.st_size, item.path))
        free = self.size - sum(size for _, size, _ in found)
        batch = max(needed, self.size // _SLACK)
        wanted = batch if free < needed else 0
        for used, size, path in sorted(found):
            if free < wanted or is_abandoned(path, used):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(path)
                free += size
        return min(free, batch)

    def warn(self, error: OSError) -> None:
        if not self._warned:
            self._warned = True
            logger.warning("cannot write to the file cache in %s: %s", self.folder, error)


class _Writer:
    def __init__(self, cache: FileCache, key: str, stamp: Stamp) -> None:
        self.active = True
        self._cache = cache
        self._key = key
        self._stamp = stamp
        self._length = 0
        self._part: AtomicFile | None = None
        self._lock = threading.RLock()  # A cancelled write may still be running at the discard.

    def write(self, block: bytes, last: bool) -> None:
        with self._lock:
            self._length += len(block)
            if last:
                trailer = {"format": FORMAT, "length": self._length, "stamp": self._stamp}
                block += b"\n" + json.dumps(trailer).encode()
            try:
                if self.active and self._length + _LONGEST_TRAILER <= self._cache.size:
                    self._append(block, last)
                    return
            except FileNotFoundError:  # Evicted meanwhile, for want of room.
                pass
            except OSError as error:
                self._cache.warn(error)
            self.discard()

    def _append(self, block: bytes, last: bool) -> None:
        cache = self._cache
        cache.reserve(len(block))
        self._part = part = self._part or AtomicFile(cache.path(self._key), self._key)
        part.file.write(block)
        part.file.flush()  # So that other writers count these bytes.
        if last:
            part.commit()
            self._part, self.active = None, False

    def discard(self) -> None:
        with self._lock:
            part, self._part, self.active = self._part, None, False
            if part is not None:
                part.discard()


async def put(cache: FileCache, key: str, stamp: Stamp, content: bytes) -> None:
    await off_loop(_Writer(cache, key, stamp).write, content, True)


class Filling:
    """Passes a whole file's blocks on as they come, and makes an entry of them."""

    def __init__(self, source: Content, cache: FileCache, key: str, stamp: Stamp) -> None:
        self.version = source.version
        self.size = source.size
        self._source = source
        self._writer = _Writer(cache, key, stamp)
        self._position = 0

    async def read(self) -> bytes:
        block = await self._source.read()
        if self._writer.active:
            self._position += len(block)
            await off_loop(self._writer.write, block, not block or self._position == self.size)
        return block

    async def aclose(self) -> None:
        try:
            await self._source.aclose()
        finally:
            if self._writer.active:
                await asyncio.shield(asyncio.wrap_future(POOL.submit(self._writer.discard)))
