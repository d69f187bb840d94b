"""A job is a run of elements handed to a worker in one go, to share the cost of the hop."""

import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from operator import length_hint
from time import perf_counter, thread_time
from types import CoroutineType
from typing import Any, TypeVar

from asyncpipe.calls.overruns import patrol
from asyncpipe.core.scope import raise_if_cancelled
from asyncpipe.elements.reuse import Guard, NoResult, Reused

E = TypeVar("E", bound=BaseException)

_NEVER_SKIPPED = "_asyncpipe_never_skipped"
PATIENCE = 5  # A job is cut short after this many times its budget.


class Failure(NoResult):
    """Stands among the results for a call that raised."""

    __slots__ = ("error", "fatal")

    def __init__(self, error: BaseException, *, fatal: bool = False) -> None:
        self.error = error
        self.fatal = fatal  # The executor's fault, not the element's, so never to be skipped.


def never_skipped(error: E) -> E:
    """Mark an error for which no element is to blame, so it is neither retried nor skipped."""
    vars(error)[_NEVER_SKIPPED] = True
    return error


def is_fatal(error: BaseException) -> bool:
    return isinstance(error, Reused) or _NEVER_SKIPPED in vars(error)


class Wave:
    """The jobs planned on one estimate. When one ends early, those not yet begun stand down.

    That keeps calls in order, and bounds memory even while the loop is blocked.
    """

    __slots__ = ("broken_by",)

    def __init__(self) -> None:
        self.broken_by = 0  # An id, since a job and its wave would keep each other alive.


class Job:
    """Workers take inputs from `rest` and append to `results`, in order, and then call `finish`.

    The loop may empty `rest` at any moment to take inputs back, and may read `results` early.
    A runner that sends inputs elsewhere claims them first, with `list(job.rest)`. Inputs left
    without a result are handed out again.
    """

    __slots__ = (
        "_is_cut",
        "_taken_back",
        "abandoned",
        "began",
        "budget",
        "collected",
        "cpu_seconds",
        "failed",
        "finish",
        "fn",
        "guard",
        "items",
        "rest",
        "results",
        "seconds",
        "size",
        "start",
        "supervise",
        "tolerant",
        "wanted",
        "wave",
        "worker",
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
        guard: Guard | None = None,
        supervise: Callable[["Job", Any], Awaitable[Any]] | None = None,
    ) -> None:
        self.fn = fn
        self.guard = guard
        self.items = items
        self.finish = finish  # To be called on the loop.
        self.start = start
        self.budget = budget
        self.tolerant = tolerant  # Go on after a failure.
        self.wave = wave or Wave()
        self.wanted = wanted
        self.supervise = supervise  # Makes each async call on the job's behalf.
        self.size = len(items)  # Less what was taken back.
        self.rest = iter(items)
        self._taken_back: list[Any] = []
        self.results: list[Any] = []
        self.collected = 0
        self.failed = self.abandoned = self._is_cut = False
        self.began = 0.0
        self.seconds = 0.0
        self.cpu_seconds = 0.0
        self.worker = -1  # The index of the thread that has taken it.

    def begin(self) -> bool:
        """Start the clock, or say that the job should be finished without running."""
        if self.wave.broken_by or (self.wanted and not self.wanted(self.start, len(self.items))):
            return False
        self.began = perf_counter()
        return True

    def break_wave(self) -> None:
        self.wave.broken_by = self.wave.broken_by or id(self)

    def fail(self, error: BaseException, *, fatal: bool = False) -> bool:
        """Record a failed call, and say whether to go on."""
        self.failed, fatal = True, fatal or is_fatal(error)
        self.results.append(Failure(error, fatal=fatal))
        if fatal or not self.tolerant:
            self.break_wave()
        return self.tolerant and not fatal

    def release(self) -> None:
        """Once its results are taken. An error among them leads, by its frames, back to them all.

        That cycle would hold them until the next collection, which large arrays do not bring on.
        """
        self.results.clear()

    def cut_short(self) -> None:
        """From any thread: make no call after the one in progress."""
        self._is_cut = True
        self._taken_back.extend(self.rest)

    def take_back(self) -> int:
        """Like `cut_short`, for the one who hands the rest out again. Says how many are kept."""
        self._taken_back.extend(self.rest)
        return len(self.items) - len(self._taken_back)

    def run(self) -> None:
        if not self.begin():
            return
        fn, rest, results, guard = self.fn, self.rest, self.results, self.guard
        cpu = thread_time()
        before = self._watch()
        while length_hint(rest):
            try:
                if guard is not None and guard.checks_all:
                    for item in rest:
                        results.append(guard.call(fn, item))
                        if not guard.checks_all:
                            break
                for item in rest:
                    results.append(fn(item))
            except BaseException as error:
                if not self.fail(error):
                    break
        self._end(before)
        self.cpu_seconds = thread_time() - cpu

    async def run_async(self) -> None:
        if not self.begin():
            return
        fn, rest, results, guard = self.fn, self.rest, self.results, self.guard
        if self.supervise is not None:
            fn = partial(self.supervise, self)
        before = self._watch()
        try:
            while length_hint(rest):
                try:
                    for item in rest:
                        if guard is not None and guard.checks_all:
                            guard.before_call()
                            results.append(guard.after_call([await fn(item)], item))
                        else:
                            results.append(await fn(item))
                except BaseException as error:
                    # Only a cancel of ours ends a worker. Any other is this call's failure.
                    if isinstance(error, GeneratorExit):
                        raise
                    raise_if_cancelled()
                    if not self.fail(error):
                        break
        finally:
            self._end(before)

    def _watch(self) -> Any:
        if self.size > 1:
            patrol.watch(self.cut_short, self.began + PATIENCE * self.budget)
        return self.guard and self.guard.before_job()

    def _end(self, before: Any) -> None:
        if self.guard is not None and self.results:
            self.guard.after_job(self.results, self.items[len(self.results) - 1], before)
        if len(self.items) > 1:
            patrol.forget(self.cut_short)
        if self._is_cut:
            self.break_wave()
        self.seconds = perf_counter() - self.began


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
