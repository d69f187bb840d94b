"""A sync iterator and the default functions after it, run element by element on one thread.

The iterator's stage does the work of all of them. Each fused stage then only picks its part out of
the outcome, so its errors, statistics and state are just what they would be without fusion.
"""

from collections.abc import Callable, Iterator
from time import perf_counter
from types import CoroutineType
from typing import Any, NamedTuple

from asyncpipe.calls.around import Around
from asyncpipe.calls.job import Failure, Job
from asyncpipe.calls.runners import Runner, ThreadRunner
from asyncpipe.core.context import Context
from asyncpipe.core.meter import Meter
from asyncpipe.core.node import MOST_DEPTH, Node
from asyncpipe.elements.reuse import NoResult


class Step(NamedTuple):
    place: int  # The iterator has place 0.
    fn: Callable[[Any], Any]
    is_filter: bool
    meter: Meter


class Halted(NoResult):
    """Stands for an element that a step dropped, failed on, or gave a coroutine for."""

    __slots__ = ("element", "place", "result")

    def __init__(self, place: int, element: Any, result: Any) -> None:
        self.place, self.element, self.result = place, element, result


_DROPPED = [Halted(place, None, False) for place in range(MOST_DEPTH)]


class Computed(list[Any]):
    """What came of each element, through all the steps up to `last`."""

    last = 0
    has_halted = False

    def after(self, place: int, items: list[Any]) -> list[Any]:
        """What the stage at `place` hands on."""
        if place == self.last:
            return list(items)
        block = Computed(items)
        block.last, block.has_halted = self.last, self.has_halted
        return block


class EndOfJob(BaseException):
    """No element may be taken before this one has been dealt with."""

    def __init__(self, halted: Halted) -> None:
        self.halted = halted


class Fusion:
    """Shared by the stages of one group. They open from last to first, and each adds its step."""

    def __init__(self) -> None:
        self.was_used = False
        self._runner: Runner | None = None
        self._steps: dict[int, Step] = {}
        self._first_async: float = float("inf")
        self._plain: list[Step] = []
        self._next: list[Step] = []
        self._sampled: dict[int, float] = {}
        self._has_halted = False
        self._calls: list[CoroutineType[Any, Any, Any]] = []  # To close, if never awaited.

    @staticmethod
    def of(context: Context, source: Node) -> "Fusion | None":
        """For the stage that reads the iterator. None if no others have joined it."""
        fusion = source.fusion and context.run_scope.keep(source.fusion[0], Fusion)
        return fusion if fusion and fusion._steps else None

    @staticmethod
    def join(context: Context, group: object, step: Step) -> "Fusion":
        fusion = context.run_scope.keep(group, Fusion)
        # The last stage outlives the others. Under a repeat, the thread is kept for every round.
        if not (fusion._steps or context.lineage.rounds):
            context.scope.defer(fusion.close)
        fusion._steps[step.place] = step
        return fusion

    def thread(self, around: Around) -> Runner:
        self._runner = self._runner or ThreadRunner(around)
        return self._runner

    def begin_job(self) -> None:
        """Only its first element is timed, since the clock costs as much as a trivial call."""
        self._plain = [step for at, step in sorted(self._steps.items()) if at < self._first_async]
        self._next = [step._replace(fn=self._timed(step)) for step in self._plain]
        self._sampled, self._has_halted = {}, False

    def _timed(self, step: Step) -> Callable[[Any], Any]:
        def call(element: Any) -> Any:
            began = perf_counter()
            try:
                return step.fn(element)
            finally:
                self._sampled[step.place] = perf_counter() - began

        return call

    def __call__(self, iterator: Iterator[Any]) -> Any:
        steps, self._next = self._next, self._plain
        element = next(iterator)
        for place, fn, is_filter, _ in steps:
            try:
                result = fn(element)
                if type(result) is CoroutineType:
                    self._note_async(place, result)
                    raise EndOfJob(Halted(place, element, result))
                if not is_filter:
                    element = result
                elif not result:
                    self._has_halted = True
                    return _DROPPED[place]
            except EndOfJob:
                raise
            except BaseException as error:
                raise EndOfJob(Halted(place, element, Failure(error))) from None
        return element

    def _note_async(self, place: int, call: "CoroutineType[Any, Any, Any]") -> None:
        """That stage and all after it do their own work from now on."""
        self._first_async = place
        self._calls.append(call)
        if not self._steps:
            call.close()

    def block(self, results: list[Any], halted: Halted | None = None) -> Computed:
        block = Computed(results if halted is None else [halted])
        block.last = len(self._plain) if halted is None else halted.place
        block.has_halted = self._has_halted or halted is not None
        return block

    def charge(self, job: Job, source: Meter) -> None:
        """Move each step's share of the job's time from the stages before it to its own."""
        estimates = {place: seconds * len(job.results) for place, seconds in self._sampled.items()}
        scale = min(1.0, job.seconds / (sum(estimates.values()) or 1))
        later = 0.0
        for step in reversed(self._plain):
            seconds = estimates.get(step.place, 0.0) * scale
            step.meter.pull_clock -= later
            step.meter.busy_seconds += seconds
            step.meter.cpu_seconds += job.cpu_seconds * seconds / (job.seconds or 1)
            step.meter.placement = "thread"
            later += seconds
        source.pull_clock -= later
        source.busy_seconds -= later

    def close(self) -> None:
        self._steps.clear()
        self._plain = self._next = []
        for call in self._calls:
            call.close()
        if self._runner is not None:
            self._runner.close()
            self._runner = None
