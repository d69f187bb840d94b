"""The names, versions and errors of files on this machine."""

import os
import stat
from urllib.parse import unquote

from asyncpipe.core import descriptors
from asyncpipe.core.errors import StorageError
from asyncpipe.core.locations import digest
from asyncpipe.storage.reply import Forbidden, NotFound

READ_ONLY = os.O_RDONLY | getattr(os, "O_BINARY", 0)


def path_of(location: str) -> str:
    if "://" not in location or location[:7].lower() != "file://":
        return location
    host, slash, path = location[7:].partition("/")
    if host not in ("", "localhost"):
        raise StorageError(f"{location} names a host: write file:///path, with three slashes")
    return unquote(path if os.name == "nt" else slash + path, errors="surrogateescape")


def version_of(status: os.stat_result) -> str:
    # A pipe's time changes with every write.
    return digest(status.st_size, status.st_mtime_ns) if stat.S_ISREG(status.st_mode) else ""


def failure(file: str, error: OSError) -> StorageError:
    if isinstance(error, StorageError):
        return error
    kinds = {FileNotFoundError: NotFound, PermissionError: Forbidden}
    hint = f"; for its files write {file}/" if isinstance(error, IsADirectoryError) else ""
    if descriptors.is_out_of_descriptors(error):
        hint = f"; {descriptors.ADVICE}"
    ours = kinds.get(type(error), StorageError)(f"cannot read {file}: {error.strerror}{hint}")
    ours.errno = error.errno
    return ours
