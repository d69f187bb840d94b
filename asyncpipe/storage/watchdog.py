"""Idle timeouts for many waits at once, on one timer."""

import asyncio
from collections.abc import Awaitable
from typing import Any, TypeVar

from asyncpipe.storage.reply import Transient

T = TypeVar("T")

_TICKS = 4


class Watchdog:
    """Counts ticks, not seconds, so that a blocked loop is not taken for a silent server."""

    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout
        self._ages: dict[asyncio.Task[Any], int] = {}
        self._timer: asyncio.TimerHandle | None = None

    async def wait(self, answer: Awaitable[T]) -> T:
        task = asyncio.current_task()
        assert task is not None
        cancels = task.cancelling()
        self._ages[task] = 0
        if self._timer is None:
            self._arm()
        try:
            return await answer
        except asyncio.CancelledError:
            if self._ages[task] > _TICKS and task.uncancel() <= cancels:
                raise Transient(f"the server was silent for {self._timeout:g} s") from None
            raise
        finally:
            del self._ages[task]

    def _arm(self) -> None:
        if self._timeout is not None:
            self._timer = asyncio.get_running_loop().call_later(self._timeout / _TICKS, self._tick)

    def _tick(self) -> None:
        self._timer = None
        for task, age in self._ages.items():
            self._ages[task] = age + 1
            if age == _TICKS:
                task.cancel()
        if self._ages:
            self._arm()

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
