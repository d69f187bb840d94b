"""A run's share of the process's file descriptors.

A read that ends by itself *borrows* one, and waits if there is none. A file that stays open for as
long as its consumer likes *keeps* one, and never waits, since the consumer may need that very file
before it closes another. Part of the share is never kept, so borrowers always get on.
"""

import asyncio
import os
import weakref
from collections import deque
from time import monotonic

from asyncpipe.core import descriptors

_SMALLEST = 8  # Every run gets this many, so that no run ever waits for another.
_PAUSE_SECONDS = 1.0  # Before a share that could not grow tries again.

_quotas: dict[int, "weakref.ref[Quota]"] = {}  # Of all the runs, on whichever thread.

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_quotas.clear)


class Quota:
    """Grows with demand. It holds on to its size, as connections stay open between requests."""

    def __init__(self) -> None:
        self.size = _SMALLEST
        self._kept = self._borrowed = 0
        self._waiting: deque[tuple[asyncio.Future[None], int]] = deque()
        self._grows_at = 0.0
        key = id(self)
        _quotas[key] = weakref.ref(self, lambda _: _quotas.pop(key, None))

    def try_keep(self, count: int = 1) -> bool:
        while self._kept + count > self.size - max(self._borrowed, self.size // 4):
            if not self._grow():
                return False
        self.keep(count)
        return True

    def keep(self, count: int = 1) -> None:
        """Also beyond the share, for a file that cannot be read in any other way."""
        self._kept += count

    def release(self, count: int = 1) -> None:
        self._kept -= count
        self._admit()

    async def borrow(self, count: int = 1) -> None:
        if not self._waiting and self._try_borrow(count):
            return
        waiter = asyncio.get_running_loop().create_future()
        self._waiting.append((waiter, count))
        try:
            await waiter
        except asyncio.CancelledError:
            if not waiter.cancelled():
                self.give_back(count)
            raise

    def give_back(self, count: int = 1) -> None:
        self._borrowed -= count
        self._admit()

    def shrink(self) -> None:
        """The process has run out, so others need more than was thought."""
        if monotonic() >= self._grows_at:
            self.size = max(_SMALLEST, self.size // 2)
            self._grows_at = monotonic() + _PAUSE_SECONDS

    def close(self) -> None:
        _quotas.pop(id(self), None)

    def _try_borrow(self, count: int) -> bool:
        while self._borrowed + count > max(self.size - self._kept, self.size // 4):
            if not self._grow():
                return False
        self._borrowed += count
        return True

    def _admit(self) -> None:
        while self._waiting:
            waiter, count = self._waiting[0]
            if not waiter.cancelled():
                if not self._try_borrow(count):
                    return
                waiter.set_result(None)
            self._waiting.popleft()

    def _grow(self) -> bool:
        """Runs may have two thirds of the limit, and each half of what the others leave of that."""
        if monotonic() < self._grows_at:
            return False
        limit = descriptors.limit()
        quotas = (reference() for reference in _quotas.copy().values())
        others = sum(quota.size for quota in quotas if quota and quota is not self)
        size = min(2 * self.size, (2 * limit // 3 - others) // 2)
        if size > self.size:  # The program may have many files open itself.
            size = min(size, self._kept + self._borrowed + descriptors.free() - limit // 4)
        if size <= self.size:
            self._grows_at = monotonic() + _PAUSE_SECONDS
            return False
        self.size = size
        return True
