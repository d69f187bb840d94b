"""A bounded ring of page-locked host buffers, which the GPU reads at the speed of the link."""

from __future__ import annotations

import contextlib
import ctypes
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from asyncpipe.calls.parallel import ParallelLoop
from asyncpipe.core import machine, threads
from asyncpipe.core.arrays import ArrayPool, copy_rows
from asyncpipe.cuda.leaves import holds_numbers

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray

_SMALLEST = 1 << 16  # The driver stages smaller copies itself, as quickly.
_PIECE = 4 << 20
_MOST_COPY_THREADS = 8


class _Full(Exception):
    """The ring may not pin a block of this size."""


class Ring:
    """Holds at most `limit` bytes from `pin(size)`, and gives ordinary memory beyond that.

    It never waits for a buffer, because their holder may be the stage that would be waiting.
    """

    def __init__(self, pin: Callable[[int], Any], limit: int) -> None:
        self.pin = pin
        self.limit = limit
        self._sizes: dict[int, int] = {}  # Of each live block, by address.
        self._lock = threading.Lock()
        self._pinned = self._new_pool()
        self._pageable = ArrayPool()
        self._parallel = ParallelLoop(min(machine.cores(), _MOST_COPY_THREADS))

    @property
    def size(self) -> int:
        return sum(self._sizes.copy().values())

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        if holds_numbers(np.dtype(dtype)):
            with contextlib.suppress(_Full):
                return self._pinned.empty(shape, dtype)
        return self._pageable.empty(shape, dtype)

    def holds(self, array: NDArray[Any]) -> bool:
        address = array.ctypes.data
        return any(0 <= address - start < size for start, size in self._sizes.copy().items())

    def stage(self, array: NDArray[Any]) -> NDArray[Any]:
        """The array as a copy to the device needs it: contiguous, native, and pinned if it pays."""
        dtype = array.dtype.newbyteorder("=")
        flat = array.flags.c_contiguous
        fit = flat and array.dtype.isnative
        if array.nbytes < _SMALLEST or (fit and self.holds(array)):
            return array if fit else array.astype(dtype, order="C")
        staged = self.empty(array.shape, dtype)
        if fit and not self.holds(staged):
            return array
        # One thread copies at a tenth of the link's speed.
        source, target = (np.ravel(array), staged.ravel()) if flat else (array, staged)
        count = min(len(source), array.nbytes // _PIECE + 1)
        sources, targets = np.array_split(source, count), np.array_split(target, count)
        self._parallel.map(lambda index: np.copyto(targets[index], sources[index]), count)
        return staged

    def stack(self, arrays: list[Any], dtype: DTypeLike) -> NDArray[Any]:
        """Several threads fill one batch, so that few batches need to be in memory at once."""
        out = self.empty((len(arrays), *arrays[0].shape), dtype)
        rows = _PIECE * len(arrays) // (out.nbytes + 1) + 1
        if rows >= len(arrays) or out.dtype.hasobject:
            return copy_rows(arrays, out)
        parts = [slice(start, start + rows) for start in range(0, len(arrays), rows)]
        self._parallel.map(
            lambda index: copy_rows(arrays[parts[index]], out[parts[index]]), len(parts)
        )
        return out

    def _new_pool(self) -> ArrayPool:
        # The limit bounds the spare blocks, and one that was dropped would have to be pinned again.
        return ArrayPool(self._block, _SMALLEST, most_spare=None)

    def _block(self, wanted: int) -> Any:
        # Pinning is slow, so a little room to spare lets growing shapes share a block.
        step = 1 << (int(wanted).bit_length() - 3)
        size = -(-int(wanted) // step) * step
        with self._lock:
            if self.size + size > self.limit >= size:
                self._drop_misfits(wanted)
            if self.size + size > self.limit:
                raise _Full
            memory = self.pin(size)
            address = np.frombuffer(memory, np.uint8).ctypes.data
            self._sizes[address] = size
        # Only the finalizer owns the memory, so that it decides where that is freed.
        block = (ctypes.c_byte * size).from_address(address)
        weakref.finalize(block, _unpin, self._sizes, address, [memory]).atexit = False
        return block

    def _drop_misfits(self, wanted: int) -> None:
        """The shapes have changed if no block would do, in use or not."""
        if not any(wanted <= size <= 2 * wanted for size in self._sizes.copy().values()):
            stale, self._pinned = self._pinned, self._new_pool()
            stale.close()

    def rest(self) -> None:
        """Between runs, keep only what is slow to get again."""
        self._pageable, stale = ArrayPool(), self._pageable
        stale.close()

    def close(self) -> None:
        self.limit = 0
        for part in self._parallel, self._pinned, self._pageable:
            part.close()


def _unpin(sizes: dict[int, int], address: int, memory: list[Any]) -> None:
    del sizes[address]
    # Freeing waits for all the GPU's work, and the last view often dies on the loop.
    with contextlib.suppress(RuntimeError):  # The interpreter is exiting.
        threads.start(memory.clear)
