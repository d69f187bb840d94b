"""HDF5 and Zarr arrays for `from_arrays`, of which only the rows that are wanted are read."""

from __future__ import annotations

import hashlib
import math
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from asyncpipe.core.errors import StorageError
from asyncpipe.core.pace import MOST_ELEMENTS

if TYPE_CHECKING:
    from asyncpipe.core.indexed import Indices

_READ_BYTES = 4 << 20
_LARGEST_READ = 64 << 20
_LARGEST_GAP = 32 << 10  # It is quicker to read so many bytes than to make another call.
_SMALL = 32 << 20  # An array that is cheaper to hold than to read out of order.
_OBJECT_BYTES = 16 << 10  # A guess, for values of varying length.


def is_instance(value: Any, library: str, kind: str) -> bool:
    """Without importing the library: no value of its types exists before someone has."""
    return isinstance(value, getattr(sys.modules.get(library), kind, ()))


def as_stored(value: Any) -> StoredArray | None:
    if is_instance(value, "zarr", "Array") and value.shape:
        return _Zarr(value)
    if is_instance(value, "h5py", "Dataset") and value.shape:
        array = _Hdf5(value)
        # What has no path is gone once its file is closed, so it is read now if that costs little.
        is_cheap = array.nbytes <= _SMALL or value.file.driver == "core"
        return None if array.path is None and is_cheap else array
    return None


class StoredArray:
    """Has the attributes of an array that need no reading."""

    def __init__(self, source: Any) -> None:
        self._source = source
        nothing = np.asarray(source[:0])
        self.dtype, self.shape = nothing.dtype, (source.shape[0], *nothing.shape[1:])
        width = _OBJECT_BYTES if self.dtype.hasobject else self.dtype.itemsize
        self.row_bytes = max(1, width * math.prod(self.shape[1:]))
        self.nbytes = self.row_bytes * len(self)
        self.chunk_rows: int = source.chunks[0] if source.chunks else 1

    def __len__(self) -> int:
        return int(self.shape[0])

    def open(self, stack: ExitStack) -> Any:
        """The library's array, which can be read until the stack is closed."""
        return self._source

    def read_sorted(self, source: Any, rows: Indices) -> Any:
        """Rows that rise, but with gaps."""
        raise NotImplementedError


class _Zarr(StoredArray):
    def read_sorted(self, source: Any, rows: Indices) -> Any:
        return source.oindex[rows]


class _Hdf5(StoredArray):
    """A data set does not pickle, and dies with its file. Either way it is found again by name."""

    def __init__(self, source: Any) -> None:
        super().__init__(source)
        file, self._name = source.file, source.name
        is_on_disk = file.driver in ("sec2", "stdio", "windows") and self._name
        self.path = os.path.abspath(file.filename) if is_on_disk else None

    def __getstate__(self) -> dict[str, Any]:
        if self.path is None:
            raise TypeError(
                "an HDF5 file must be opened by its path for another process to read it"
            )
        if self._source:
            self._source.file.flush()
        return vars(self) | {"_source": None}

    def open(self, stack: ExitStack) -> Any:
        if self._source:  # It is false once its file is closed.
            return self._source
        if self.path is None:
            raise StorageError(f"the HDF5 file of {self._name} was closed before it was read")
        import h5py  # type: ignore[import-untyped,import-not-found,unused-ignore]

        try:
            file = h5py.File(self.path, "r")
        except BlockingIOError:  # The process that sent it has it open for writing.
            file = h5py.File(self.path, "r", locking=False)
        source = stack.enter_context(file)[self._name]
        found = _Hdf5(source)
        if (found.shape, found.dtype) != (self.shape, self.dtype):
            raise StorageError(f"{self._name} in {self.path} has changed its shape or type")
        return source

    def read_sorted(self, source: Any, rows: Indices) -> Any:
        """By slices, since HDF5 is slow with a list of rows. Each chunk is inflated once."""
        is_far = np.diff(rows) > _LARGEST_GAP // self.row_bytes + 1
        span = max(1, _READ_BYTES // self.row_bytes // self.chunk_rows) * self.chunk_rows
        is_cut = (is_far & (np.diff(rows // self.chunk_rows) > 0)) | (np.diff(rows // span) > 0)
        out = np.empty((len(rows), *self.shape[1:]), self.dtype)
        for start, stop in pairwise([0, *(np.flatnonzero(is_cut) + 1).tolist(), len(rows)]):
            first, last = int(rows[start]), int(rows[stop - 1])
            out[start:stop] = source[first : last + 1][rows[start:stop] - first]
        return out


def rows_at_once(arrays: list[StoredArray], element_bytes: int) -> int:
    """Enough that a call costs little for each row, and that a chunk is not inflated for a few."""
    chunk = max(array.chunk_rows for array in arrays)
    wanted = max(chunk, min(MOST_ELEMENTS, _READ_BYTES // element_bytes))
    return max(1, min(wanted, _LARGEST_READ // element_bytes))


class Reader:
    """One array in one run. Both methods block."""

    def __init__(self, array: StoredArray) -> None:
        self._array, self._lock, self._stack = array, threading.Lock(), ExitStack()
        self._source: Any = None
        self._whole: Any = None

    def take(self, indices: Indices) -> Any:
        array = self._array
        with self._lock:
            if self._source is None or (isinstance(array, _Hdf5) and not self._source):
                self._source = array.open(self._stack)
            source = self._source
            if (np.diff(indices) == 1).all():
                return np.asarray(source[int(indices[0]) : int(indices[-1]) + 1])
            if array.nbytes <= _SMALL and not array.dtype.hasobject:
                self._whole = np.asarray(source[:]) if self._whole is None else self._whole
                return self._whole[indices]
            rows, places = np.unique(indices, return_inverse=True)
            return array.read_sorted(source, rows)[places]

    def close(self) -> None:
        with self._lock:
            self._source = self._whole = None
            self._stack.close()


class Content:
    """Stands for an array in a disk cache's fingerprint, where its name would miss a change."""

    def __init__(self, array: StoredArray) -> None:
        self._array = array

    def __reduce__(self) -> tuple[Any, ...]:
        digest = hashlib.blake2b(ascii((self._array.dtype, self._array.shape)).encode())
        for part in self._parts():
            is_plain = not part.dtype.hasobject
            for value in [part] if is_plain else part.flat:
                data = value.tobytes() if isinstance(value, np.ndarray) else ascii(value).encode()
                digest.update(b"%d;%b" % (len(data), data))
        return str, (digest.hexdigest(),)

    def _parts(self) -> Iterator[Any]:
        array = self._array
        step = rows_at_once([array], array.row_bytes)
        with ExitStack() as stack:
            source = array.open(stack)
            yield from (np.asarray(source[at : at + step]) for at in range(0, len(array), step))
