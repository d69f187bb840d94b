"""Retries, time limits and rate limits around single calls."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from time import monotonic, perf_counter
from types import CoroutineType
from typing import Any

from asyncpipe.calls.job import Job, is_fatal, never_skipped
from asyncpipe.calls.runners import Runner
from asyncpipe.core import checks
from asyncpipe.core.backoff import backoff
from asyncpipe.core.meter import Meter
from asyncpipe.core.scope import Signal, raise_if_cancelled
from asyncpipe.core.stopping import Stopped
from asyncpipe.core.threads import raisable
from asyncpipe.elements.reuse import Guard

Attempt = Callable[[Any], Awaitable[Any]]
Retryable = type[BaseException] | tuple[type[BaseException], ...] | Callable[[Exception], Any]

_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.05, 30.0
_TIMER_SLACK = 0.004  # A timer fires this late at times, which should not lower the rate.


class RateLimit:
    """At most `rate` calls a second, evenly spaced, over all the maps that share this object.

    >>> limit = ap.RateLimit(10)
    >>> users.map(call_api, rate=limit), orders.map(call_api, rate=limit)
    """

    _lock = threading.Lock()  # On the class, so that instances can be pickled.

    def __init__(self, rate: float) -> None:
        self.rate = checks.number("rate", rate)
        self._next = 0.0

    def __repr__(self) -> str:
        return f"RateLimit({self.rate:g})"

    def __getstate__(self) -> dict[str, float]:
        return {"rate": self.rate, "_next": 0.0}

    async def acquire(self) -> None:
        """Wait until a call is due. None is booked ahead, or a stalled loop would burst."""
        while wait := self._take_or_wait():
            await asyncio.sleep(wait)

    def _take_or_wait(self) -> float:
        """Seconds until a call is due, or 0 for one that the caller may now make."""
        with self._lock:
            now = monotonic()
            if (wait := self._next - now) > 0:
                return wait
            self._next = (self._next if wait > -_TIMER_SLACK else now) + 1 / self.rate
            return 0


class Attempts:
    """A call that backs off keeps its worker, which is what relieves a struggling server."""

    def __init__(
        self, meter: Meter, retries: int, retry_on: Retryable, rate: RateLimit | None
    ) -> None:
        self._meter, self._retries, self._retry_on, self._rate = meter, retries, retry_on, rate
        self._line = asyncio.Lock()
        self._halted, self._halted_for_threads = asyncio.Event(), threading.Event()

    def _backoff(self, error: Exception, failures: int) -> float | None:
        """Seconds to wait after this many failures, or None to give up."""
        if is_fatal(error):
            return None
        which = self._retry_on
        wanted = isinstance(error, which) if isinstance(which, type | tuple) else which(error)
        if failures > self._retries or not wanted:
            if failures > 1:
                error.add_note(f"asyncpipe: gave up after {failures} attempts")
            return None
        self._meter.retries += 1
        return backoff(failures, _FIRST_BACKOFF, _LONGEST_BACKOFF)

    async def awaiting(
        self, attempt: Attempt, item: Any, begun: Awaitable[Any] | None = None
    ) -> Any:
        failures = 0
        while True:
            if self._rate is not None:
                async with self._line:
                    while wait := self._rate._take_or_wait():
                        await self._sleep(wait)
            try:
                return await (attempt(item) if failures or begun is None else begun)
            except Exception as error:
                raise_if_cancelled()
                failures += 1
                if (seconds := self._backoff(error, failures)) is None:
                    raise
            await self._sleep(seconds)

    async def _sleep(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._halted.wait()
            raise Stopped

    def blocking(self, fn: Callable[[Any], Any], if_async: Attempt, item: Any) -> Any:
        """On a thread, where retries then cost nothing until a call fails. Knows no rate."""
        failures = 0
        while True:
            try:
                result = fn(item)
            except Exception as error:
                failures += 1
                seconds = self._backoff(error, failures)
                if seconds is None:
                    raise
                if self._halted_for_threads.wait(seconds):
                    raise Stopped from None
            else:
                if type(result) is CoroutineType:
                    return self.awaiting(if_async, item, result)
                return result

    def halt(self) -> None:
        """A call that would have to wait raises `Stopped`, so a resumed run makes it."""
        self._halted.set()
        self._halted_for_threads.set()


def too_slow(timeout: float | None) -> TimeoutError:
    return TimeoutError(f"the call took longer than timeout={timeout:g} seconds")


async def within(timeout: float | None, call: Awaitable[Any]) -> Any:
    if timeout is None:
        return await call
    try:
        async with asyncio.timeout(timeout) as limit:
            return await call
    except TimeoutError:
        if limit.expired():
            raise too_slow(timeout) from None
        raise


async def call_on(
    runner: Runner, fn: Callable[[Any], Any], item: Any, timeout: float | None, guard: Guard | None
) -> Job:
    """One call, timed from when it really begins. Raises what it raised."""
    finished = Signal()
    ended: list[Job] = []

    def finish(job: Job) -> None:
        ended.append(job)
        finished.wake()

    job = Job(fn, [item], finish, guard=guard)
    runner.submit(job)
    try:
        while not ended:
            left = timeout
            if timeout is not None and job.began and not job.results:
                left = job.began + timeout - perf_counter()
                if left <= 0:
                    runner.abandon(job)
                    raise too_slow(timeout)
            await finished.wait(left)
    finally:
        list(job.rest)
        ended.clear()
    if not job.results:  # Its worker was lost before the call.
        return await call_on(runner, fn, item, timeout, guard)
    if job.failed:
        if job.results[0].fatal:
            never_skipped(job.results[0].error)
        raise raisable(job.results.pop().error)
    return job
