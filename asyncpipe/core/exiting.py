"""Brings the library's threads to rest before the interpreter ends.

Python ends a daemon thread wherever it next asks for the GIL. If that is inside C++, as in a call
to OpenCV or Arrow, or merely while a tensor is freed, the process aborts.
"""

import asyncio
import atexit
import os
import threading
import time
import weakref

from asyncpipe.core import threads

_BLOCKED_SECONDS = 1.0  # A call that only waits may never return, so it is given up soon.
_COMPUTING_SECONDS = 10.0
_COMPUTING_CORES = 0.1
_PARKED_SECONDS = 5.0

_loops: weakref.WeakSet[asyncio.AbstractEventLoop] = weakref.WeakSet()


def park_at_exit(loop: asyncio.AbstractEventLoop) -> None:
    """For a loop that runs on a daemon thread."""
    _loops.add(loop)


class _Patience:
    """Lasts for as long as the process computes, and otherwise for a moment."""

    def __init__(self) -> None:
        self._began = self._looked = time.monotonic()
        self._used = time.process_time()
        self._is_over = False

    def wait(self) -> bool:
        """Sleep a little, unless patience has run out."""
        now = time.monotonic()
        if not self._is_over and now - self._looked >= _BLOCKED_SECONDS:
            used = time.process_time()
            is_computing = used - self._used > _COMPUTING_CORES * (now - self._looked)
            self._is_over = not is_computing or now - self._began >= _COMPUTING_SECONDS
            self._looked, self._used = now, used
        if not self._is_over:
            time.sleep(0.002)
        return not self._is_over


def _park(parked: threading.Event) -> None:
    parked.set()
    time.sleep(_PARKED_SECONDS)  # Python can end a thread safely in here.


def _come_to_rest() -> None:
    patience = _Patience()
    # Calls first, since they may need a loop to finish.
    while threads.any_busy() and patience.wait():
        pass
    parkings = {loop: threading.Event() for loop in _loops if loop.is_running()}
    for loop, parked in parkings.items():
        threads.notify(loop, _park, parked)
    patience_with_loops = _Patience()
    for loop, parked in parkings.items():
        while not parked.is_set() and loop.is_running() and patience_with_loops.wait():
            pass
    # A loop's last turn may have started more.
    while threads.any_busy() and patience.wait():
        pass


class _LastHandler:
    """`atexit` drops its handlers once all have run, including those that iterate a pipeline."""

    def __call__(self) -> None:
        pass

    def __del__(self) -> None:
        _come_to_rest()


atexit.register(_LastHandler())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_loops.clear)
