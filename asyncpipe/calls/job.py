"""A job is a run of elements handed to a worker in one go, to share the cost of the hop."""

import inspect
from collections.abc import Callable
from itertools import islice
from operator import length_hint
from time import perf_counter, thread_time
from types import CoroutineType
from typing import Any

from asyncpipe.core.scope import is_our_cancel

_OVERRUN = 8  # A job gives up its remaining elements after this many times its budget.
_MOST_BETWEEN_CLOCKS = 64


class Failure:
    """Stands among the results for a call that raised."""

    __slots__ = ("error", "fatal")

    def __init__(self, error: BaseException, *, fatal: bool = False) -> None:
        self.error = error
        self.fatal = fatal  # The executor's fault, not the element's, so never to be skipped.


class Wave:
    """The jobs planned on one estimate. When one ends early, those not yet begun stand down.

    That keeps calls in order, and bounds memory even while the loop is blocked.
    """

    __slots__ = ("broken_by",)

    def __init__(self) -> None:
        self.broken_by: object = None


class Job:
    """Workers take inputs from `rest` and append to `results`, in order, and then call `finish`.

    The loop may empty `rest` at any moment to take inputs back, and may read `results` early.
    A runner that sends inputs elsewhere claims them first, with `list(job.rest)`. Inputs left
    without a result are handed out again.
    """

    __slots__ = (
        "abandoned",
        "began",
        "budget",
        "collected",
        "cpu_seconds",
        "failed",
        "finish",
        "fn",
        "items",
        "rest",
        "results",
        "seconds",
        "size",
        "start",
        "tolerant",
        "wanted",
        "wave",
    )  # fmt: skip

    def __init__(
        self,
        fn: Callable[[Any], Any],
        items: list[Any],
        finish: Callable[["Job"], None],
        *,
        start: int = 0,
        budget: float = 0.0,
        tolerant: bool = False,
        wave: Wave | None = None,
        wanted: Callable[[int, int], bool] | None = None,
    ) -> None:
        self.fn = fn
        self.items = items
        self.finish = finish  # To be called on the loop.
        self.start = start
        self.budget = budget
        self.tolerant = tolerant  # Go on after a failure.
        self.wave = wave or Wave()
        self.wanted = wanted
        self.size = len(items)  # Less what was taken back.
        self.rest = iter(items)
        self.results: list[Any] = []
        self.collected = 0
        self.failed = self.abandoned = False
        self.began = 0.0
        self.seconds = 0.0
        self.cpu_seconds = 0.0

    def begin(self) -> bool:
        """Start the clock, or say that the job should be finished without running."""
        if self.wave.broken_by or (self.wanted and not self.wanted(self.start, len(self.items))):
            return False
        self.began = perf_counter()
        return True

    def break_wave(self) -> None:
        self.wave.broken_by = self.wave.broken_by or self

    def fail(self, error: BaseException, *, fatal: bool = False) -> bool:
        """Record a failed call, and say whether to go on."""
        self.failed = True
        self.results.append(Failure(error, fatal=fatal))
        if fatal or not self.tolerant:
            self.break_wave()
        return self.tolerant and not fatal

    def run(self) -> None:
        if not self.begin():
            return
        fn, rest, results, stride = self.fn, self.rest, self.results, self._stride()
        cpu = thread_time()
        while True:
            try:
                for item in islice(rest, stride):
                    results.append(fn(item))
            except BaseException as error:
                if not self.fail(error):
                    break
            if self._is_over():
                break
        self.seconds = perf_counter() - self.began
        self.cpu_seconds = thread_time() - cpu

    async def run_async(self) -> None:
        if not self.begin():
            return
        fn, rest, results, stride = self.fn, self.rest, self.results, self._stride()
        while True:
            try:
                for item in islice(rest, stride):
                    results.append(await fn(item))
            except BaseException as error:
                if is_our_cancel(error):
                    raise
                if not self.fail(error):
                    break
            if self._is_over():  # Calls that never suspend keep the loop from cutting this short.
                break
        self.seconds = perf_counter() - self.began

    def _stride(self) -> int:
        """Reading the clock for every element would cost a quarter of a trivial map's speed."""
        return min(_MOST_BETWEEN_CLOCKS, len(self.items) // 8 + 1)

    def _is_over(self) -> bool:
        if not length_hint(self.rest):
            return True
        if late := perf_counter() > self.began + _OVERRUN * self.budget:
            self.break_wave()
        return late


def are_flags(results: list[Any]) -> bool:
    """Whether these are a predicate's plain answers, found without asking each's type."""
    try:
        return type(results[0]) is bool and bool(bytearray(results))
    except (TypeError, ValueError):
        return False


def has_coroutine(results: list[Any]) -> bool:
    return not are_flags(results) and CoroutineType in map(type, results)


def is_async(fn: Any) -> bool:
    """Whether calling `fn` is known beforehand to give a coroutine."""
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)
