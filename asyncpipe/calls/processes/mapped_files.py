"""Which file lies behind a memory map, and how another process opens that same file."""

import contextlib
import functools
import mmap
import os
import socket
import stat
from collections.abc import Iterator
from typing import Any, BinaryIO, Literal, NamedTuple

import numpy as np

Mode = Literal["r", "r+", "c"]  # As np.memmap's: read-only, shared, or copy-on-write.

_MAPS = "/proc/self/maps"
_DELETED = " (deleted)"
_PAGES_AT_ONCE = 1 << 17
# The top three bits of an entry in /proc/self/pagemap.
_PRESENT, _SWAPPED, _OF_FILE = 4, 2, 1


class Unreachable(Exception):
    """This process cannot open the file that the sender had mapped."""


class MappedFile(NamedTuple):
    paths: tuple[str, ...]  # Its name, and any descriptors of the sender's, which outlast the name.
    machine: str
    inode: tuple[int, int]
    version: tuple[int, int] | None  # Size and time, by which other machines know a read-only file.
    mode: Mode
    offset: int
    length: int

    def is_same(self, status: os.stat_result) -> bool:
        if self.machine == this_machine():
            return _inode(status) == self.inode
        # Machines write whole pages back, so they would undo one another's writes.
        return self.mode != "r+" and _version(status) == self.version

    def is_in_place(self) -> bool:
        """Whether the first path still leads to the file, and the file is as described."""
        try:
            status = os.stat(self.paths[0])
        except OSError:
            return False
        return self.is_same(status) and self.version in (None, _version(status))

    def open(self) -> BinaryIO:
        reason = "it has been replaced or cut short"
        for path in self.paths:
            try:
                if self.is_same(os.stat(path)):  # First, since opening a pipe could block.
                    with contextlib.ExitStack() as undo:
                        file = undo.enter_context(open(path, "r+b" if self.mode == "r+" else "rb"))
                        status = os.fstat(file.fileno())
                        if self.is_same(status) and status.st_size >= self.offset + self.length:
                            undo.pop_all()
                            return file
            except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
                reason = str(error.strerror)
        raise Unreachable(f"cannot open the memory-mapped file {self.paths[0]}: {reason}")


@functools.cache
def this_machine() -> str:
    """The same for two processes only if a path means the same file to both."""
    marks = [socket.gethostname()]
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        marks = [boot.read().strip(), os.readlink("/proc/self/ns/mnt")]
    return " ".join(marks)


def address_of(buffer: Any) -> int:
    array = buffer if isinstance(buffer, np.ndarray) else np.frombuffer(buffer, np.uint8)
    return int(array.__array_interface__["data"][0])


class Region(NamedTuple):
    """A map as the system describes it. `path` is empty for memory that belongs to no file."""

    path: str
    mode: Mode
    offset: int
    deleted_inode: int | None = None


def region_of(memory: mmap.mmap, array: Any) -> Region:
    """`array` is any view of the memory, or None."""
    address = address_of(memory)
    for start, end, line in listed_maps():
        if start <= address < end:
            return parse_region(line, address - start)
    return _from_numpy(array, address)


def listed_maps() -> list[tuple[int, int, bytes]]:
    """The addresses and the description of each map of this process, in order, if it has a list."""
    try:
        with open(_MAPS, "rb") as lines:
            bounds = ((*line[: line.index(b" ")].split(b"-"), line) for line in lines)
            return [(int(start, 16), int(end, 16), line) for start, end, line in bounds]
    except FileNotFoundError:
        return []


def parse_region(line: bytes, skipped: int) -> Region:
    _, access, offset, _, inode, *name = os.fsdecode(line).rstrip("\n").split(maxsplit=5)
    mode: Mode = "r" if "w" not in access else "r+" if "s" in access else "c"
    path = name[0].replace("\\012", "\n") if name else ""
    if not path.startswith("/") or path.startswith("/dev/zero"):
        return Region("", mode, 0)
    deleted = int(inode) if path.endswith(_DELETED) else None
    return Region(path, mode, int(offset, 16) + skipped, deleted)


def _from_numpy(array: Any, address: int) -> Region:
    """Where the system has no list of maps, only an np.memmap knows its file."""
    while array is not None and not isinstance(getattr(array, "base", None), mmap.mmap):
        array = getattr(array, "base", None)
    if not isinstance(array, np.memmap) or array.mode is None:
        return Region("", "c", 0)
    mode: Mode = "r" if array.mode == "r" else "c" if array.mode == "c" else "r+"
    return Region(str(array.filename or "?"), mode, array.offset - (address_of(array) - address))


def find(region: Region, length: int, *, with_descriptors: bool) -> MappedFile | None:
    """None if no other process could open the file."""
    if not region.path:
        return None
    status, paths = None, []
    if region.deleted_inode is not None:
        # An mmap keeps a descriptor, through which Linux lets the file be opened again.
        for number, held in _descriptors():
            path = f"/proc/{os.getpid()}/fd/{number}"
            if held.st_ino == region.deleted_inode and _target(path) == region.path:
                status = held
                paths.append(path)
    else:
        try:
            status, paths = os.stat(region.path), [region.path]
        except OSError:
            return None
        is_verified = os.path.exists(_MAPS) or os.name == "nt"  # Windows locks a mapped file.
        if with_descriptors or not is_verified:
            numbers = [n for n, held in _descriptors() if _inode(held) == _inode(status)]
            if not numbers and not is_verified:  # The name has been given to another file.
                return None
            paths += [f"/proc/{os.getpid()}/fd/{number}" for number in numbers]
    if status is None or not stat.S_ISREG(status.st_mode):
        return None
    version = None if region.mode == "r+" else _version(status)
    return MappedFile(
        tuple(paths), this_machine(), _inode(status), version, region.mode, region.offset, length
    )


def _descriptors() -> Iterator[tuple[int, os.stat_result]]:
    for name in os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else ():
        try:
            status = os.fstat(int(name))
        except OSError:
            continue
        yield int(name), status


def _target(link: str) -> str:
    try:
        return os.readlink(link)
    except OSError:
        return ""


def _inode(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _version(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def may_be_edited(start: int, stop: int) -> bool:
    """Whether a copy-on-write map may differ from its file between these addresses."""
    first, end = start // mmap.PAGESIZE, -(-stop // mmap.PAGESIZE)
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as pages:
            for page in range(first, end, _PAGES_AT_ONCE):
                size = 8 * min(_PAGES_AT_ONCE, end - page)
                flags = np.frombuffer(os.pread(pages.fileno(), size, 8 * page), np.uint64) >> 61
                is_private = (flags & (_PRESENT | _SWAPPED) != 0) & (flags & _OF_FILE == 0)
                if flags.nbytes != size or is_private.any():
                    return True
    except OSError:
        return True
    return False
