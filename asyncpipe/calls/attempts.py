"""Retries, time limits and rate limits around single calls."""

import asyncio
import math
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from numbers import Real
from time import monotonic, perf_counter
from types import CoroutineType
from typing import Any

from asyncpipe.calls.job import Job, is_async, is_fatal, never_skipped
from asyncpipe.calls.runners import Runner
from asyncpipe.core import checks
from asyncpipe.core.backoff import backoff
from asyncpipe.core.errors import ArgumentTypeError, ElementError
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
    """At most `rate` calls in `per` seconds, evenly spaced, over all the maps that share it.

    With `cost`, a quick function of an element, `rate` is a total of costs, such as tokens: after
    each attempt, the next waits for as long as that element's cost takes to earn back. A cost that
    is not a number from 0 up fails its element.

        tokens = ap.RateLimit(90_000, per=60, cost=lambda text: len(text) // 4)
        titles.map(embed, rate=tokens), bodies.map(embed, rate=tokens)
    """

    _lock = threading.Lock()  # On the class, so that instances can be pickled.
    per = 1.0
    cost: Callable[[Any], float] | None = None

    def __init__(
        self, rate: float, *, per: float = 1, cost: Callable[[Any], float] | None = None
    ) -> None:
        self.rate = checks.number("rate", rate)
        self._next = 0.0
        # A function may hold a limit, and a stored cache's fingerprint then has its attributes.
        if checks.number("per", per) != 1:
            self.per = float(per)
        if cost is not None:
            if is_async(checks.function("cost", cost)):
                raise ArgumentTypeError("cost must be a plain function of an element, not async")
            self.cost = cost

    def __repr__(self) -> str:
        per = "" if self.per == 1 else f", per={self.per:g}"
        cost = "" if self.cost is None else f", cost={self.cost!r}"
        return f"RateLimit({self.rate:g}{per}{cost})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_next": 0.0}

    def pause(self, seconds: float) -> None:
        """Let no call start for this long, as a Retry-After asks. Safe from any thread.

        A later pause never shortens an earlier one. Raises `ArgumentError` if `seconds` is below 0.

            if reply.status == 429:
                limit.pause(int(reply.headers["Retry-After"]))
                reply.raise_for_status()  # The map's `retries` then wait for the pause.
        """
        until = monotonic() + checks.number("seconds", seconds, zero=True)
        with self._lock:
            self._next = max(self._next, until)

    async def acquire(self, cost: float = 1) -> None:
        """Wait until a call is due, in code that has no `rate=`, such as a generator.

        The next call then waits for as long as `cost` takes to earn back. Raises `ArgumentError`
        if that is below 0.

            async def pages(query):
                for page in range(10):
                    await limit.acquire()
                    yield await search(query, page)
        """
        # No call is booked ahead, or a stalled loop would burst.
        cost = checks.number("cost", cost, zero=True)
        while wait := self._take_or_wait(cost):
            await asyncio.sleep(wait)

    def _cost_of(self, element: Any) -> float:
        cost = 1 if self.cost is None else self.cost(element)
        if not isinstance(cost, Real) or not 0 <= float(cost) < math.inf:
            raise ElementError(f"a RateLimit's cost must be a number from 0 up, not {cost!r}")
        return float(cost)

    def _take_or_wait(self, cost: float) -> float:
        """Seconds until a call is due, or 0 for one that the caller may now make."""
        with self._lock:
            now = monotonic()
            if (wait := self._next - now) > 0:
                return wait
            self._next = (self._next if wait > -_TIMER_SLACK else now) + cost * self.per / self.rate
            return 0


class Attempts:
    """A call that backs off keeps its worker, which is what relieves a struggling server.

    `cost` gives what a call counts for in `rate`. `check` raises if a call is no longer wanted.
    """

    def __init__(
        self,
        meter: Meter,
        retries: int,
        retry_on: Retryable,
        rate: RateLimit | None,
        cost: Callable[[Any], float] | None = None,
        check: Callable[[], None] | None = None,
    ) -> None:
        self._meter, self._retries, self._retry_on, self._rate = meter, retries, retry_on, rate
        self._cost, self._check = cost, check or (lambda: None)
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
        failures, cost = 0, self._cost(item) if self._cost else 1
        while True:
            if self._rate is not None:
                async with self._line:
                    self._check()
                    while wait := self._rate._take_or_wait(cost):
                        await self._sleep(wait)
            try:
                return await (attempt(item) if failures or begun is None else begun)
            except Exception as error:
                raise_if_cancelled()
                self._check()
                failures += 1
                if (seconds := self._backoff(error, failures)) is None:
                    raise
            await self._sleep(seconds)

    async def _sleep(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._halted.wait()
            raise Stopped
        self._check()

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
    runner: Runner,
    fn: Callable[[Any], Any],
    item: Any,
    timeout: float | None,
    guard: Guard | None,
    wanted: Callable[[int, int], bool] | None = None,
) -> Job:
    """One call, timed from when it really begins. Raises what it raised.

    The job has no result if it was no longer `wanted` by then.
    """
    finished = Signal()
    has_ended = False

    def finish(job: Job) -> None:
        nonlocal has_ended
        has_ended = True
        finished.wake()

    job = Job(fn, [item], finish, guard=guard, wanted=wanted)
    runner.submit(job)
    try:
        while not has_ended:
            left = timeout
            if timeout is not None and job.began and not job.results:
                left = job.began + timeout - perf_counter()
                if left <= 0:
                    runner.abandon(job)
                    raise too_slow(timeout)
            await finished.wait(left)
    finally:
        list(job.rest)
    if not job.results and (wanted is None or wanted(0, 1)):  # Its worker was lost before the call.
        return await call_on(runner, fn, item, timeout, guard, wanted)
    if job.failed:
        if job.results[0].fatal:
            never_skipped(job.results[0].error)
        raise raisable(job.results.pop().error)
    return job
