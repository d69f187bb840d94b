"""In a service: cancels the async calls, and the waits before them, whose callers have left."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from asyncpipe.calls.dispatch import Abandoned
from asyncpipe.calls.job import Job
from asyncpipe.calls.tickets import Tickets
from asyncpipe.core.context import Context
from asyncpipe.core.scope import raise_if_cancelled

# One timer for a stage costs far less than a callback on every request would.
_LOOK_SECONDS = 0.02


class Departures:
    """`positions` gives the elements that belong to a call: one, or a list with `batch_size`."""

    def __init__(self, context: Context, tickets: Tickets) -> None:
        self.positions: Callable[[int], Sequence[int]] | None = None
        self._tickets = tickets
        self._loop = asyncio.get_running_loop()
        self._calls: dict[asyncio.Task[Any] | None, int] = {}  # Each worker's, by number.
        self._cancelled: set[asyncio.Task[Any]] = set()
        self._timer: asyncio.TimerHandle | None = None
        context.scope.defer(self._close)

    def are_wanted(self, start: int, count: int) -> bool:
        """Whether someone waits for each of these calls. Any thread may ask."""
        if self.positions is None:
            return self._tickets.are_wanted(start, count)
        lists = map(self.positions, range(start, start + count))
        return all(any(self._tickets.are_wanted(at, 1) for at in each) for each in lists)

    async def call(self, job: Job, item: Any) -> Any:
        """Make the job's next call. Raises `Abandoned` if nobody waits for it any more."""
        task, number = asyncio.current_task(), job.start + len(job.results)
        if not self.are_wanted(number, 1):
            raise Abandoned
        for position in self.positions(number) if self.positions else [number]:
            # From here on, a batch is worth finishing for as long as one of its callers stays.
            if (ticket := self._tickets.waiting.get(position)) is not None:
                ticket.worked_on = True
        self._watch(task, number)
        try:
            return await job.fn(item)
        finally:
            del self._calls[task]
            if task is not None and task in self._cancelled:
                self._cancelled.remove(task)
                task.uncancel()
                raise_if_cancelled()
                raise Abandoned from None

    def check(self) -> None:
        """Within a call: raises `Abandoned` if its callers have left."""
        number = self._calls.get(asyncio.current_task())
        if number is not None and not self.are_wanted(number, 1):
            raise Abandoned

    @contextmanager
    def spared(self) -> Iterator[Callable[[int, int], bool] | None]:
        """While a call runs on a thread or process, a cancel would only lose track of it.

        Gives the `wanted` for its job.
        """
        task = asyncio.current_task()
        if (number := self._calls.pop(task, None)) is None:
            yield None
            return
        try:
            yield partial(self._is_wanted, number)
        finally:
            self._watch(task, number)

    def _is_wanted(self, number: int, *_: int) -> bool:
        return self.are_wanted(number, 1)

    def _watch(self, task: asyncio.Task[Any] | None, number: int) -> None:
        self._calls[task] = number
        self._timer = self._timer or self._loop.call_later(_LOOK_SECONDS, self._look)

    def _look(self) -> None:
        self._timer = self._loop.call_later(_LOOK_SECONDS, self._look) if self._calls else None
        for task, number in self._calls.items():
            if task and task not in self._cancelled and not self.are_wanted(number, 1):
                self._cancelled.add(task)
                task.cancel()

    def _close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
