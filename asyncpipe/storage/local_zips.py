"""Members of zips on this machine. Everything here blocks."""

import functools
import os
import stat
from typing import Any

from asyncpipe.core import descriptors
from asyncpipe.core.locations import digest
from asyncpipe.storage import zips
from asyncpipe.storage.config import File
from asyncpipe.storage.paths import READ_ONLY, failure, path_of
from asyncpipe.storage.reply import changed
from asyncpipe.storage.zips import Directory, Member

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
    listed = location.member if isinstance(location, File) else None
    for archive, name in zips.splits(location):
        if listed and (status := _status(archive)) and _version(status) == listed.archive_version:
            return archive, listed
        if (directory := directory_of(archive)) is not None:
            return archive, zips.member_of(directory, archive, name)
    return None


def read(location: str, archive: str, member: Member) -> bytes:
    try:
        descriptor = descriptors.retrying(os.open, path_of(archive), READ_ONLY)
        try:
            stretch = _read_at(descriptor, member.start, member.end - member.start)
            if _version(os.fstat(descriptor)) != member.archive_version:
                raise changed(archive)
        finally:
            os.close(descriptor)
    except OSError as error:
        raise failure(location, error) from None
    return zips.unpack(location, member, stretch)


def _read_at(descriptor: int, start: int, size: int) -> bytes:
    if hasattr(os, "pread") and size < 1 << 30:  # One system call, but Linux ends it at 2 GiB.
        return os.pread(descriptor, size, start)
    with open(descriptor, "rb", closefd=False) as file:
        file.seek(start)
        return file.read(size)
