"""Large host arrays whose memory is used again, since fresh pages cost more than the copy."""

import math
import struct
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_SPARE_BLOCKS = 8
_HUGE_PAGE = 2 << 20
_STRUCT_CODES = {int: "q", float: "d", bool: "?"}


def _private_block(size: int) -> NDArray[np.uint8]:
    """NumPy asks for huge pages, which are far cheaper to touch first but need to be aligned."""
    if size < 2 * _HUGE_PAGE:
        return np.empty(size, np.uint8)
    room = np.empty(size + _HUGE_PAGE, np.uint8)
    return room[-room.ctypes.data % _HUGE_PAGE :][:size]


def stack_arrays(allocate: Callable[..., Any], arrays: list[Any], dtype: DTypeLike) -> Any:
    """Arrays of one shape as a batch. An allocator that has a `stack` method makes it instead."""
    if (stack := getattr(allocate, "stack", None)) is not None:
        return stack(arrays, dtype)
    return copy_rows(arrays, allocate((len(arrays), *arrays[0].shape), dtype))


def from_numbers(values: Sequence[Any], kind: Any) -> NDArray[Any] | None:
    """Python's integers, floats or truth values as an array; None if an integer does not fit."""
    code = _STRUCT_CODES[kind]
    array = np.empty(len(values), kind)
    try:  # Twice as fast as np.fromiter.
        struct.pack_into(f"{len(values)}{code}", array.data, 0, *values)
    except struct.error:
        return None
    return array


def copy_rows(arrays: list[Any], out: NDArray[Any]) -> NDArray[Any]:
    if out.ndim == 1:
        out[:] = arrays
    elif out.size:
        np.concatenate(arrays, out=out.reshape(-1, *out.shape[2:]), casting="unsafe")
    return out


class ArrayPool:
    """A block is handed out again only after the last view of its array has died.

    `make_block(size)` gives any writable buffer. Arrays under `smallest` bytes are plain ones.
    Safe to use from several threads, and from finalizers, because it takes no lock.
    """

    def __init__(
        self,
        make_block: Callable[[int], Any] = _private_block,
        smallest: int = 1 << 18,
        most_spare: int | None = _SPARE_BLOCKS,
    ) -> None:
        self._make_block = make_block
        self._smallest = smallest
        self._spare: deque[memoryview] = deque(maxlen=most_spare)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        dtype = np.dtype(dtype)
        count = math.prod(shape)
        size = count * dtype.itemsize
        if size < self._smallest or not size or dtype.hasobject:
            return np.empty(shape, dtype)
        block = self._reuse(size) or memoryview(self._make_block(size)).cast("B")
        # NumPy makes this array the base of every view, so it dies last.
        root = np.frombuffer(block, dtype, count)
        weakref.finalize(root, _give_back, weakref.ref(self), block).atexit = False
        return root.reshape(shape)

    def _reuse(self, size: int) -> memoryview | None:
        for _ in range(len(self._spare)):
            try:
                block = self._spare.pop()
            except IndexError:
                break
            if size <= len(block) <= 2 * size:
                return block
            self._spare.appendleft(block)
        return None

    def close(self) -> None:
        """Drop the spare blocks, and those that come back later."""
        self._spare = deque(maxlen=0)


def _give_back(pool: "weakref.ref[ArrayPool]", block: memoryview) -> None:
    if (owner := pool()) is not None:
        owner._spare.append(block)
