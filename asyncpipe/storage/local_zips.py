"""Members of zips on this machine. Everything here blocks."""

import functools
import os
import stat
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from asyncpipe.core import descriptors
from asyncpipe.core.errors import StorageError
from asyncpipe.core.locations import digest
from asyncpipe.storage import zips
from asyncpipe.storage.config import File
from asyncpipe.storage.paths import READ_ONLY, failure, path_of
from asyncpipe.storage.reply import changed
from asyncpipe.storage.zips import Directory, Member

_BLOCK = 64 << 10
_SMALL = _BLOCK // 4

_digest = functools.lru_cache(256)(digest)


def _version(status: os.stat_result) -> str:
    """As `version_of` gives it, without a hash for each member."""
    return _digest(status.st_size, status.st_mtime_ns)


def _status(archive: str) -> os.stat_result | None:
    """None unless it is a file."""
    try:
        status = os.stat(path_of(archive))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise failure(archive, error) from None
    return status if stat.S_ISREG(status.st_mode) else None


def directory_of(archive: str) -> Directory | None:
    """None if no file has that name."""
    if (status := _status(archive)) is None:
        return None
    version = _version(status)
    key = status.st_dev, status.st_ino, status.st_ctime_ns, version
    if (known := zips.directories.get(key)) is not None:
        return known
    try:
        file: Any = descriptors.retrying(open, path_of(archive), "rb")
        with file:
            return zips.directories.read(key, archive, version, file)
    except OSError as error:
        raise failure(archive, error) from None


def find(location: str) -> tuple[str, Member] | None:
    """The archive and the member that a name stands for, unless it is an ordinary file's."""
    if isinstance(location, File) and (listed := location.member):
        status = _status(location.archive)
        if status and _version(status) == listed.archive_version:
            return location.archive, listed
    for archive, name in zips.splits(location):
        if (directory := directory_of(archive)) is not None:
            return archive, zips.member_of(directory, archive, name)
    return None


def read_member(location: str, limit: int) -> tuple[bytes | None, Member] | None:
    """The content, unless it is more than `limit` bytes. None for an ordinary file's name."""
    if isinstance(location, File) and (member := location.member) and member.size <= limit:
        try:  # Without looking first, since the read shows whether the listing still holds.
            return _read(location, location.archive, member), member
        except StorageError:
            pass
    if (found := find(location)) is None:
        return None
    archive, member = found
    return _read(location, archive, member) if member.size <= limit else None, member


def _read(location: str, archive: str, member: Member) -> bytes:
    try:
        if (kept := _thread.kept) is None:
            with closing(_Archive()) as once:
                stretch = once.read(archive, member)
        else:
            stretch = kept.read(archive, member)
    except OSError as error:
        raise failure(location, error) from None
    return zips.unpack(location, member, stretch)


@contextmanager
def keeping_open() -> Iterator[None]:
    """Meanwhile, members that this thread reads share a descriptor, and small neighbours a read.

    Each system call gives up the GIL, which costs more than a small member does.
    """
    before, _thread.kept = _thread.kept, (kept := _Archive())
    try:
        yield
    finally:
        _thread.kept = before
        kept.close()


class _Archive:
    """The one that was last read from. If it changes while it is open, a member's CRC shows it."""

    def __init__(self) -> None:
        self._identity: tuple[str, str] | None = None
        self._descriptor = self._start = self._last_end = -1
        self._block = b""  # Its bytes from `_start` on.

    def read(self, archive: str, member: Member) -> bytes:
        if self._identity != (archive, member.archive_version):
            self._open(archive, member.archive_version)
        start, end = member.start, member.start if member.refusal else member.end
        is_next, self._last_end = start == self._last_end, end
        if not self._start <= start <= end <= self._start + len(self._block):
            if not (is_next and end - start <= _SMALL):
                return _read_at(self._descriptor, start, end - start)
            self._start, self._block = start, _read_at(self._descriptor, start, _BLOCK)
        return self._block[start - self._start : end - self._start]

    def _open(self, archive: str, version: str) -> None:
        self.close()
        self._descriptor = descriptors.retrying(os.open, path_of(archive), READ_ONLY)
        if _version(os.fstat(self._descriptor)) != version:
            raise changed(archive)
        self._identity = archive, version

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        self._identity, self._block = None, b""
        if descriptor >= 0:
            os.close(descriptor)


class _Thread(threading.local):
    kept: _Archive | None = None


_thread = _Thread()


def _read_at(descriptor: int, start: int, size: int) -> bytes:
    if hasattr(os, "pread") and size < 1 << 30:  # One system call, but Linux ends it at 2 GiB.
        return os.pread(descriptor, size, start)
    with open(descriptor, "rb", closefd=False) as file:
        file.seek(start)
        return file.read(size)
