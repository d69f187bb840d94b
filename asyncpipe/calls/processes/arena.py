"""The memory that a worker shares with its parent: one sparse, nameless file, a half each way.

The sender picks a slot and fills it. The receiver lends it out as an array, and hands it back once
the last view of that array has died.
"""

import contextlib
import ctypes
import functools
import math
import mmap
import os
import threading
import weakref
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from asyncpipe.core import machine
from asyncpipe.core.free_list import FreeList

Memory = Any  # A ctypes array over the whole mapping.
Extent = tuple[int, int]  # Offset and size.

LARGE = 32 << 10  # Anything smaller is cheaper to send through the socket.
_ROOMY_MEGABYTES = 4096
_MADV_REMOVE = 9
_MFD_CLOEXEC = 1
_MREMAP_MAYMOVE = 1
_forks = 0
_arenas: "weakref.WeakValueDictionary[int, Memory]" = weakref.WeakValueDictionary()  # By id.


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork)


def capacity() -> int:
    """Bytes for one direction of one worker. Only the pages that get used cost memory."""
    megabytes = machine.memory() // (8 * machine.cores()) >> 20
    return min(max(megabytes, 16), 512) << 20


def _roomy_capacity() -> int:
    """For a worker that has several whole batches on their way."""
    return max(capacity(), min(machine.memory() // 4 >> 20, _ROOMY_MEGABYTES) << 20)


def create(*, roomy: bool = False) -> tuple[int, Memory] | None:
    """A new arena and its descriptor, or None where the system has no such memory to give."""
    with contextlib.suppress(AttributeError, OSError), contextlib.ExitStack() as undo:
        # From libc, since Pythons that were built for old systems, as conda's are, leave it out.
        if (descriptor := _libc().memfd_create(b"asyncpipe", _MFD_CLOEXEC)) == -1:
            return None
        undo.callback(os.close, descriptor)
        os.ftruncate(descriptor, 2 * (_roomy_capacity() if roomy else capacity()))
        memory = attach(descriptor)
        undo.pop_all()
        return descriptor, memory
    return None


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    span: list[Any] = [ctypes.c_void_p, ctypes.c_size_t]
    libc.mmap.argtypes = [*span, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    libc.mmap.restype = ctypes.c_ssize_t
    libc.mremap.argtypes = [*span, ctypes.c_size_t, ctypes.c_int]
    libc.mremap.restype = ctypes.c_ssize_t
    libc.munmap.argtypes = span
    libc.madvise.argtypes = [*span, ctypes.c_int]
    return libc


def attach(descriptor: int) -> Memory:
    # Before Python 3.13 the mmap module keeps a descriptor for as long as any result is held.
    size = os.fstat(descriptor).st_size
    access = mmap.PROT_READ | mmap.PROT_WRITE
    memory = _own(_libc().mmap(None, size, access, mmap.MAP_SHARED, descriptor, 0), size)
    _arenas[id(memory)] = memory
    return memory


def map_again(memory: Memory, offset: int, size: int) -> Memory:
    """A part of an arena at a second address, which stays mapped for as long as it is held."""
    return _own(_libc().mremap(ctypes.addressof(memory) + offset, 0, size, _MREMAP_MAYMOVE), size)


def _own(address: int, size: int) -> Memory:
    if address == -1:
        raise OSError(ctypes.get_errno(), "cannot map shared memory")
    memory = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(memory, _libc().munmap, address, size).atexit = False
    return memory


def locate(array: NDArray[Any]) -> tuple[Memory, int] | None:
    """The arena and the offset of an array whose bytes lie in one, in order and without gaps."""
    owner: Any = array.base
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if hasattr(type(owner), "untyped_storage"):  # A tensor does not tell what it was made from.
        owner = _arena_at(array.ctypes.data)
    if id(owner) not in _arenas or not array.flags.c_contiguous:
        return None
    return owner, array.ctypes.data - ctypes.addressof(owner)


def _arena_at(address: int) -> Memory | None:
    for reference in _arenas.valuerefs():
        memory = reference()
        if memory is not None and 0 <= address - ctypes.addressof(memory) < len(memory):
            return memory
    return None


class Slot:
    """Room in an outbox. It goes back by itself if it is dropped without having been sent."""

    __slots__ = ("_returned", "data", "extent", "sent")

    def __init__(self, extent: Extent, data: NDArray[Any], returned: deque[Extent]) -> None:
        self.extent = extent
        self.data = data
        self.sent = False
        self._returned = returned

    def __del__(self) -> None:
        if not self.sent:
            self._returned.append(self.extent)


class Slab:
    """One slot for a job's arrays of one shape, so that the parent finds them already stacked."""

    def __init__(self, slot: Slot) -> None:
        self.slot = slot
        self._used = 0

    def store(self, array: NDArray[Any]) -> "Row | None":
        data = self.slot.data
        if (array.shape, array.dtype) != (data.shape[1:], data.dtype):
            return None
        data[self._used] = array
        self._used += 1
        return Row(self.slot, self._used - 1)


class Row:
    """Is rebuilt as a view of its slab, which a pickle holds only once."""

    def __init__(self, slot: Slot, index: int) -> None:
        self.slot = slot
        self.index = index


class Outbox:
    """The slots in one half of the memory, which one side writes and the other reads."""

    def __init__(self, memory: Memory, half: int) -> None:
        size = len(memory) // 2
        self.returned: deque[Extent] = deque()
        self._memory = memory
        self._free = FreeList(half * size, size)
        self._lock = threading.Lock()
        self._under: dict[int, Slot] = {}  # The slot of each array from `empty`, by its id.

    def take(self, nbytes: int, shape: tuple[int, ...], dtype: Any) -> Slot | None:
        size = nbytes + -nbytes % mmap.PAGESIZE
        with self._lock:
            while self.returned:
                self._free.give_back(*self.returned.popleft())
            if (offset := self._free.take(size)) is None:
                return None
        return Slot((offset, size), np.ndarray(shape, dtype, self._memory, offset), self.returned)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> NDArray[Any] | None:
        """An array that `store` need not copy. Once it has been sent, it is the receiver's."""
        dtype = np.dtype(dtype)
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes < LARGE or dtype.hasobject or not (slot := self.take(nbytes, shape, dtype)):
            return None
        # Not the slot's own array, which the slot would keep alive. This is the base of its views.
        array: NDArray[Any] = np.ndarray(shape, dtype, self._memory, slot.extent[0])
        self._under[id(array)] = slot
        weakref.finalize(array, self._under.pop, id(array)).atexit = False
        return array

    def store(self, array: NDArray[Any]) -> Slot | None:
        """A slot that holds the array, if it is worth one and there is room."""
        if array.nbytes < LARGE or array.dtype.hasobject:
            return None
        if (slot := self._under.get(id(array))) and not slot.sent:
            return slot
        if slot := self.take(array.nbytes, array.shape, array.dtype):
            slot.data[...] = array
        return slot


class Inbox:
    """The other end of an outbox. `freed` is what the next message should hand back."""

    def __init__(self, memory: Memory, half: int) -> None:
        size = len(memory) // 2
        self.freed: deque[Extent] = deque()
        self._memory = memory
        # The last quarter is never lent, so that a consumer who keeps everything cannot clog it.
        self._lendable = half * size + size * 3 // 4
        self._lent: dict[int, int] = {}
        self._closed = False

    def lend(self, offset: int, size: int) -> NDArray[np.uint8]:
        # NumPy makes this array the base of every view of it, since its own base is no array.
        view: NDArray[np.uint8] = np.ndarray(size, np.uint8, self._memory, offset)
        self._lent[offset] = size
        weakref.finalize(view, self._take_back, offset, size, _forks).atexit = False
        return view

    def keep(self, offset: int, size: int) -> NDArray[np.uint8]:
        """The slot's bytes, for the receiver to hold as long as it likes."""
        view = self.lend(offset, size)
        return view if offset + size <= self._lendable else view.copy()

    def _take_back(self, offset: int, size: int, forks: int) -> None:
        if forks != _forks:  # The other side of a fork may still be reading it.
            return
        del self._lent[offset]
        if self._closed:
            self._discard(offset, size)
        else:
            self.freed.append((offset, size))

    def close(self) -> None:
        """Once the sender has gone: give the system every page that no array uses."""
        self._closed = True
        start = 0
        for offset, size in [*sorted(self._lent.copy().items()), (len(self._memory), 0)]:
            self._discard(start, offset - start)
            start = offset + size

    def _discard(self, offset: int, size: int) -> None:
        _libc().madvise(ctypes.addressof(self._memory) + offset, size, _MADV_REMOVE)
