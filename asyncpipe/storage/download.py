"""The one resumable reader: retries, resumption and version pinning for every remote back end."""

import logging
import zlib
from asyncio import sleep
from collections.abc import Awaitable, Callable

from asyncpipe.core import descriptors
from asyncpipe.core.backoff import backoff
from asyncpipe.core.errors import StorageError
from asyncpipe.core.locations import shown
from asyncpipe.core.meter import Meter
from asyncpipe.core.threads import off_loop_if
from asyncpipe.storage.config import File
from asyncpipe.storage.encoding import Inflated, codings
from asyncpipe.storage.reply import (
    BLOCK,
    Backend,
    BadRange,
    Body,
    ByteRange,
    Reply,
    Route,
    Stamp,
    Transient,
    Unchanged,
    changed,
)
from asyncpipe.storage.session import Session

FIRST_DELAY = 0.2
LONGEST_DELAY = 20.0
LONGEST_RETRY_AFTER = 300.0
_JOINED_ON_LOOP = 8 * BLOCK

logger = logging.getLogger("asyncpipe")


class Download:
    """One remote object, pinned to the version that the first reply showed."""

    __slots__ = (
        "_find_backend", "_ignores_ranges", "_route", "cacheable", "encoded", "file", "meter",
        "ranged", "session", "stamp", "watchdog",
    )  # fmt: skip

    def __init__(
        self,
        session: Session,
        meter: Meter,
        file: File,
        find_backend: Callable[[File], Awaitable[Backend]] | None = None,
    ) -> None:
        self._find_backend = find_backend or session.backend
        self._route = Route()
        self._ignores_ranges = False
        self.session = session
        self.meter = meter
        self.file = file
        self.watchdog = session.watchdog(file.storage.timeout)
        self.stamp: Stamp | None = None
        self.ranged = False  # Ranges of it can be had, and proved to be of one version.
        self.encoded = False
        self.cacheable = True  # A copy would be whole, and right for whoever asks next.

    async def probe(self, known: Stamp | None = None) -> Stamp:
        """Learn the version. A one-byte GET does it, since a signed URL may refuse HEAD."""
        reader = RangeReader(self, 0, 1)
        try:
            await reader.open(known.etag if known else "")
        except Unchanged:
            self.stamp = known
        finally:
            await reader.aclose()
        assert self.stamp is not None
        return self.stamp

    async def request(self, byte_range: ByteRange | None, unless: str) -> Reply:
        """One attempt. The reply, already decoded, may start earlier than was asked."""
        backend, file = await self._find_backend(self.file), self.file
        if self.encoded or self._ignores_ranges:
            byte_range = None
        try:
            reply = await self.watchdog.wait(backend.get(file, byte_range, unless, self._route))
        except (BadRange, Unchanged) as answer:
            if isinstance(answer, Unchanged) and unless:
                raise
            if byte_range is None:
                raise StorageError(f"cannot read {shown(file)}: the reply has no body") from None
            return await self.request(None, unless)  # It is empty, encoded or has shrunk.
        if byte_range is not None and reply.start is None and self._may_be_part(reply, byte_range):
            self._ignores_ranges = True
            await reply.body.aclose()
            return await self.request(None, unless)
        if reply.encoding and codings(reply.encoding):
            # Servers differ on whether a range counts plain or encoded bytes.
            self.encoded = True
            if byte_range is not None and reply.start is not None:
                await reply.body.aclose()
                return await self.request(None, unless)
            for coding in codings(reply.encoding):
                reply = reply._replace(body=Inflated(file, reply, coding))
            reply = reply._replace(stamp=reply.stamp._replace(size=None), ranged=False)
        stamp = reply.stamp
        if self.stamp is None:
            self.stamp = stamp
        elif not self.stamp.matches(stamp):
            await reply.body.aclose()
            raise changed(file)
        told_apart = not reply.personal or (bool(stamp.etag) and file.storage.revalidate)
        self.cacheable &= told_apart and (reply.framed or reply.can_confirm_end or self.encoded)
        ignored = self._ignores_ranges or (byte_range is not None and reply.start is None)
        self.ranged = reply.ranged and not ignored and stamp.trusted and stamp.size is not None
        return reply

    def _may_be_part(self, reply: Reply, byte_range: ByteRange) -> bool:
        """Status 200 means the whole object, but some servers send it with only the range."""
        (start, stop), size = byte_range, reply.stamp.size
        if size is not None and self.stamp is not None and size == self.stamp.size:
            return False
        return start > 0 or size == stop


class RangeReader:
    """Reads a download from `start` to `stop` or its end, over as many connections as it takes."""

    __slots__ = (
        "_at", "_checksum", "_confirming", "_download", "_failures", "_origin", "_reply",
        "_reread", "position", "retries", "size", "stop",
    )  # fmt: skip

    def __init__(self, download: Download, start: int = 0, stop: int | None = None) -> None:
        self._download = download
        self._origin = self.position = start
        self.stop = stop
        self.size = download.stamp and download.stamp.size
        self.retries = download.file.storage.retries
        self._reply: Reply | None = None
        self._at = 0  # The offset of the reply's next byte.
        self._failures = 0
        self._confirming = False
        self._checksum = self._reread = 0

    @property
    def version(self) -> str:
        assert self._download.stamp is not None
        return self._download.stamp.version

    async def open(self, unless: str = "") -> Reply:
        download = self._download
        while self._reply is None:
            # Where the server names no version, only the same bytes again show that it is the same.
            trusted = download.stamp is None or download.stamp.trusted
            start = self.position if trusted else self._origin
            if self.stop is None:
                start = max(0, start - 1)  # A range that begins at the very end would be refused.
            byte_range = None if (start, self.stop) == (0, None) else (start, self.stop)
            try:
                self._reply = reply = await download.request(byte_range, unless)
            except Transient as fault:
                await self._recover(fault)
                continue
            self._at, self._reread = reply.start or 0, 0
            if reply.stamp.size is not None:
                self.size = reply.stamp.size
            if self._at > start:
                await self.aclose()
                raise StorageError(f"{shown(download.file)} was sent from the wrong byte")
        return self._reply

    async def read(self) -> bytes:
        while True:
            end = self.size if self.stop is None else self.stop
            if end is not None and self.position >= end:
                return b""
            if (reply := self._reply) is None:
                await self.open()
                continue
            try:
                block = await self._download.watchdog.wait(reply.body.read())
                if not block and (self.size is not None or self._at < self.position):
                    raise Transient(f"the reply ended at byte {self._at}")
            except Transient as fault:
                await self._recover(fault)
                continue
            if not block:
                await self._reach_end(reply)
            elif block := self._unseen(block, reply.stamp.trusted, end):
                self._failures = -1  # The first attempt after progress need not wait.
                self._confirming = False
                return block

    def _unseen(self, block: bytes, trusted: bool, end: int | None) -> bytes:
        """The part of a block that lies between the position and `end`."""
        at, position = self._at, self.position
        self._at += len(block)
        if at < position:
            if not trusted:
                seen = block[max(0, self._origin - at) : position - at]
                self._reread = zlib.crc32(seen, self._reread)
                if self._at >= position and self._reread != self._checksum:
                    raise changed(self._download.file)
            block = block[position - at :]
        if end is not None and self._at > end:
            block = block[: end - position]
        if not trusted:
            self._checksum = zlib.crc32(block, self._checksum)
        self.position += len(block)
        return block

    async def _reach_end(self, reply: Reply) -> None:
        """A body of no stated size has ended. If a broken connection would look the same, ask."""
        await self.aclose()
        if reply.framed or self._confirming or not reply.can_confirm_end:
            self.stop = self.position
        self._confirming = True

    async def _recover(self, fault: Transient) -> None:
        await self.aclose()
        file, attempts = self._download.file, max(self._failures, 0) + 1
        if is_starved := descriptors.is_out_of_descriptors(fault):
            self._download.session.quota.shrink()
        if attempts > self.retries:
            if is_starved:
                message = f"cannot read {shown(file)}: Too many open files; {descriptors.ADVICE}"
                raise StorageError(message) from None
            raise StorageError(
                f"cannot read {shown(file)} at byte {self.position}: {fault} "
                f"(tried {attempts} times; Storage(retries=...) sets how often)"
            ) from None
        delay = backoff(attempts, FIRST_DELAY, LONGEST_DELAY) if self._failures >= 0 else 0.0
        delay += min(fault.delay, LONGEST_RETRY_AFTER)
        self._failures = attempts
        self._download.meter.retries += 1
        logger.info("trying %s again in %.1f s: %s", shown(file), delay, str(fault))
        await sleep(delay)

    async def aclose(self) -> None:
        if self._reply is not None:
            reply, self._reply = self._reply, None
            await reply.body.aclose()


async def gather(body: Body, limit: int) -> bytes | None:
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
    return await off_loop_if(size > _JOINED_ON_LOOP, b"".join, blocks)
