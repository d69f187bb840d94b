"""Memory maps cross to another process as maps of the same file: no copy, and writes arrive.

Where that cannot be, an array is copied. The copy of a writable map is read-only, so that a write
fails instead of getting lost.
"""

import mmap
import os
import weakref
from bisect import bisect_left
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from asyncpipe.calls.processes import mapped_files
from asyncpipe.calls.processes.arena import LARGE
from asyncpipe.calls.processes.mapped_files import MappedFile, Mode, address_of

_ARRAYS = (np.ndarray, np.memmap, np.recarray, np.matrix)  # Other subclasses may have more state.
_ACCESS = {"r": mmap.ACCESS_READ, "r+": mmap.ACCESS_WRITE, "c": mmap.ACCESS_COPY}
_LONGEST_CHAIN = 32
_REFUSED_WRITE = (
    "asyncpipe: this worker could not map the file of a writable memory map, so it got a read-only "
    "copy. Return the values and write them in the loop, or run the stage on threads"
)

_files: weakref.WeakKeyDictionary[mmap.mmap, MappedFile] = weakref.WeakKeyDictionary()
# All views of a file share one map, since each map takes a descriptor.
_opened: "weakref.WeakValueDictionary[MappedFile, NDArray[Any]]" = weakref.WeakValueDictionary()
_got_read_only_copy = False


def mmap_under(array: NDArray[Any]) -> mmap.mmap | None:
    owner: Any = array.base
    for _ in range(_LONGEST_CHAIN):
        if owner is None or isinstance(owner, mmap.mmap):
            return owner
        # as_strided() puts an object that is no array between the view and its base.
        owner = owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)
    return None


class _SentMap:
    """One map of the sender's. A pickle holds it once, and it is loaded as the map's bytes."""

    def __init__(self, memory: Any, address: int, file: MappedFile | None, mode: Mode) -> None:
        self._memory = memory  # Held, so that no other map gets its address meanwhile.
        self.address, self.file, self.mode = address, file, mode

    def __reduce__(self) -> tuple[Any, ...]:
        return _open_bytes, (self.file,)


class Sender:
    """Reduces the maps in one pickle."""

    def __init__(self, *, reply: bool, share: bool, is_kept: bool) -> None:
        self._reply, self._share, self._is_kept = reply, share, is_kept
        self._sent: dict[int, _SentMap] = {}
        self._of_tensors: dict[int, _SentMap] = {}
        self._listed: list[tuple[int, int, bytes]] | None = None

    def reduce_array(self, array: Any) -> tuple[Any, ...] | None:
        """None if the array should be copied like any other."""
        if self._is_kept and hasattr(type(array.base), "untyped_storage") and array.size:
            return self._reduce_tensor_data(array)
        if (memory := mmap_under(array)) is None or not array.size:
            return None
        if type(array) not in _ARRAYS:
            return _reduce_masked(array)
        if self._reply and array.nbytes < LARGE and not array.flags.writeable:
            return None  # Cheaper than a map, which would hold a descriptor.
        sent = self._sent_map(memory, array)
        if sent.file is None:
            if sent.mode == "r+" and array.flags.writeable and not self._reply:
                return _read_only, (np.array(array), type(array))
            return None
        if sent.mode == "c" and (self._reply or mapped_files.may_be_edited(*byte_bounds(array))):
            return None
        layout = array.shape, array.dtype, address_of(array) - sent.address, array.strides
        named = (array.filename, array.offset, array.mode) if type(array) is np.memmap else None
        return _view, (sent, type(array), layout, array.flags.writeable, named)

    def _reduce_tensor_data(self, array: Any) -> tuple[Any, ...] | None:
        """A tensor does not tell what it was made from, so its address is looked up.

        That is too slow for elements, and is done only for what a function holds.
        """
        if self._listed is None:
            self._listed = mapped_files.listed_maps() if self._share else []
        low, high = byte_bounds(array)
        place = bisect_left(self._listed, (low + 1,)) - 1
        if place < 0 or high > self._listed[place][1]:
            return None
        start, end, line = self._listed[place]
        if start not in self._of_tensors:
            region, file = mapped_files.parse_region(line, 0), None
            if region.mode != "c":
                file = mapped_files.find(region, end - start, with_descriptors=True)
            if file is not None:
                # The system rounds a map up to whole pages, and PyTorch has no read-only tensors.
                length = min(file.length, os.stat(file.paths[0]).st_size - file.offset)
                file = file._replace(length=length, mode="c" if file.mode == "r" else "r+")
            self._of_tensors[start] = _SentMap(array, start, file, region.mode)
        if (sent := self._of_tensors[start]).file is None:
            return None
        layout = array.shape, array.dtype, address_of(array) - start, array.strides
        return _view, (sent, np.ndarray, layout, True, None)

    def reduce_mmap(self, memory: mmap.mmap) -> tuple[Any, ...]:
        sent = self._sent_map(memory, None)
        bounds = sent.address, sent.address + len(memory)
        if sent.file and not (sent.mode == "c" and mapped_files.may_be_edited(*bounds)):
            return _open_mmap, (sent.file, memory.tell())
        raise TypeError(
            "this mmap has no file that the other process can open, or is a changed copy-on-write "
            "map; send bytes(...) of it"
        )

    def _sent_map(self, memory: mmap.mmap, array: Any) -> _SentMap:
        if id(memory) not in self._sent:
            file, mode = self._find(memory, array)
            self._sent[id(memory)] = _SentMap(
                memory, address_of(memory), file if self._share else None, mode
            )
        return self._sent[id(memory)]

    def _find(self, memory: mmap.mmap, array: Any) -> tuple[MappedFile | None, Mode]:
        file = None if self._is_kept else _files.get(memory)
        if file and file.length == len(memory) and file.is_in_place():
            return file, file.mode
        region = mapped_files.region_of(memory, array)
        if self._reply and region.deleted_inode is not None:
            return None, region.mode  # The worker's descriptor may close before the parent looks.
        if file := mapped_files.find(region, len(memory), with_descriptors=self._is_kept):
            _files[memory] = file
        # Memory that belongs to no file is private to its process, like any other array's.
        return file, region.mode if region.path else "c"


def _reduce_masked(array: Any) -> tuple[Any, ...] | None:
    """NumPy would pickle a masked array's values as bytes. Apart, they are a map like any other."""
    if type(array) is not np.ma.MaskedArray:
        return None
    rebuild = partial(np.ma.MaskedArray, fill_value=array.fill_value, hard_mask=array.hardmask)
    return rebuild, (array.data, array.mask)


def _open_bytes(file: MappedFile) -> NDArray[Any]:
    if (data := _opened.get(file)) is None:
        with file.open() as handle:
            data = np.memmap(handle, np.uint8, file.mode, file.offset, (file.length,))
        if (memory := mmap_under(data)) is not None:
            _files[memory] = file
        if file.mode != "c":  # What one element writes to such a map, the next must not see.
            _opened[file] = data
    return data


def _open_mmap(file: MappedFile, position: int) -> mmap.mmap:
    with file.open() as handle:
        access = _ACCESS[file.mode]
        memory = mmap.mmap(handle.fileno(), file.length, access=access, offset=file.offset)
    memory.seek(position)
    _files[memory] = file
    return memory


def _view(data: NDArray[Any], kind: Any, layout: Any, writeable: bool, named: Any) -> Any:
    shape, dtype, offset, strides = layout
    view = np.ndarray.__new__(kind, shape, dtype, data, offset, strides)
    if named:
        view.__array_finalize__(data)  # Makes it a map in NumPy's eyes, as slicing would have.
        view.filename, view.offset, view.mode = named
    if not writeable:
        view.flags.writeable = False
    return view


def _read_only(copy: NDArray[Any], kind: Any) -> Any:
    global _got_read_only_copy
    _got_read_only_copy = True
    copy.flags.writeable = False
    return copy.view(kind)


def explain_refused_write(error: BaseException) -> None:
    if _got_read_only_copy and type(error) is ValueError and "read-only" in str(error):
        error.add_note(_REFUSED_WRITE)
