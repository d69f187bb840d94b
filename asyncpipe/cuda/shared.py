"""Lets the GPU read arrays from worker processes where they arrive, in shared memory.

What is registered with CUDA is a second mapping of the same pages. Otherwise the user's own copies
from those arrays, in a later run on the same workers, would turn asynchronous without a word.
"""

import contextlib
import ctypes
import threading
import weakref
from collections.abc import Iterable
from typing import Any

from asyncpipe.calls.processes import arena
from asyncpipe.core import threads
from asyncpipe.cuda.consumer import Consumer

Memory = Any  # A ctypes array over a mapping.
Piece = tuple[int, int]  # An address and a size.

WINDOW = 16 << 20  # Registered at a time, since an arena is sparse and mostly unused.
_SMALLEST = 128 << 10  # Smaller arrays are stacked in less time than a copy each takes to start.
_PORTABLE = 1  # cudaHostRegisterPortable

_lock = threading.Lock()
# The address of each registered window by its number, for each arena by its address. None stands
# for one that the system refused.
_windows: dict[int, dict[int, int | None]] = {}


def registered(consumer: Consumer, arrays: Iterable[Any]) -> list[Piece] | None:
    """Where the GPU can read the arrays' bytes, in order, or None unless it can read them all."""

    runs: list[list[Any]] = []
    for array in arrays:
        if array.nbytes < _SMALLEST or (place := arena.locate(array)) is None:
            return None
        memory, start = place
        if runs and runs[-1][0] is memory and runs[-1][2] == start:
            runs[-1][2] += array.nbytes
        else:
            runs.append([memory, start, start + array.nbytes])
    pieces = []
    for memory, start, stop in runs:
        while start < stop:
            number, offset = divmod(start, WINDOW)
            if (address := _window(consumer, memory, number)) is None:
                return None
            size = min(stop - start, WINDOW - offset)
            pieces.append((address + offset, size))
            start += size
    return pieces


def _window(consumer: Consumer, memory: Memory, number: int) -> int | None:
    key = ctypes.addressof(memory)
    with contextlib.suppress(KeyError):
        return _windows[key][number]
    with _lock:
        if key not in _windows:
            _windows[key] = {}
            weakref.finalize(memory, _windows.pop, key).atexit = False
        if number not in _windows[key]:
            _windows[key][number] = _register(consumer, memory, number * WINDOW)
        return _windows[key][number]


def _register(consumer: Consumer, memory: Memory, start: int) -> int | None:
    """The window lasts as long as the arena, which goes when its worker has been idle."""

    runtime = consumer.cupy.cuda.runtime
    try:
        window = arena.map_again(memory, start, min(WINDOW, len(memory) - start))
        with consumer.current():
            runtime.hostRegister(ctypes.addressof(window), len(window), _PORTABLE)
    except (OSError, RuntimeError):
        return None
    weakref.finalize(memory, _unregister, runtime, consumer.ordinal, window).atexit = False
    return ctypes.addressof(window)


def _unregister(runtime: Any, ordinal: int, window: Memory) -> None:
    def work() -> None:
        with contextlib.suppress(RuntimeError):  # CUDA has failed, or this is a forked child.
            runtime.setDevice(ordinal)
            runtime.hostUnregister(ctypes.addressof(window))

    # That waits for all the GPU's work, and the arena's last array often dies on the loop.
    with contextlib.suppress(RuntimeError):  # The interpreter is exiting.
        threads.start(work)
