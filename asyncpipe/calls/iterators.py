"""The user's sync iterators, read on a thread so that they cannot hold up the loop."""

from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, MappingView
from itertools import islice
from time import perf_counter
from typing import Any

import numpy as np

from asyncpipe.calls.around import Around, carrying
from asyncpipe.calls.fusion import EndOfJob, Fusion
from asyncpipe.calls.job import PATIENCE, Failure, Job
from asyncpipe.calls.runners import ThreadRunner
from asyncpipe.core.context import Context
from asyncpipe.core.errors import ElementError, StateError
from asyncpipe.core.node import Node
from asyncpipe.core.pace import Demand, fitting_in_memory, resize
from asyncpipe.core.replay import WAY_OUT
from asyncpipe.core.scope import Signal
from asyncpipe.core.stopping import Stop
from asyncpipe.core.threads import raisable
from asyncpipe.core.traits import Needs
from asyncpipe.core.tree import table_problem
from asyncpipe.elements.lifetimes import Lifetimes
from asyncpipe.elements.reuse import WATCHED_CALLS, Guard

Lists = AsyncGenerator[list[Any], None]

_JOB_SECONDS = 0.003
_BLOCKED_AFTER_SECONDS = 0.1
_CLEANUP_SECONDS = 5.0
_CONTAINERS = (list, tuple, range, str, bytes, dict, set, frozenset, deque, MappingView, np.ndarray)


def is_container(iterable: Any) -> bool:
    """Whether its elements are in memory. Any other iterable may be live."""
    return isinstance(iterable, _CONTAINERS)


class _JobSize:
    elements = WATCHED_CALLS + 1  # Enough for the guard to decide within the first job.


class OneThread:
    """Makes calls in order on one thread, in jobs that are cut short if they take long."""

    def __init__(self, context: Context, around: Around, group: Fusion | None = None) -> None:
        self._context, self._group, around = context, group, carrying(around)
        self._runner = ThreadRunner(around) if group is None else group.thread(around)
        self._size = context.learned(_JobSize)
        self._finished = Signal()
        self._job: Job | None = None  # The one in progress.
        context.scope.defer(self._close)

    def _submit(self, fn: Callable[[Any], Any], items: list[Any], guard: Guard | None) -> Job:
        job = self._job = Job(fn, items, self._finish, budget=_JOB_SECONDS, guard=guard)
        self._runner.submit(job)
        return job

    def _finish(self, job: Job) -> None:
        if job is self._job:
            self._job = None
        self._context.meter.busy_seconds += job.seconds
        self._context.meter.cpu_seconds += job.cpu_seconds
        if count := len(job.results) - job.failed:
            fitting = resize(self._size.elements, count, job.seconds, _JOB_SECONDS)
            most = fitting_in_memory(self._context, job.results[:count])
            self._size.elements = min(fitting, most)
        self._finished.wake()

    def _cut_short(self) -> None:
        if (job := self._job) is not None:
            job.cut_short()

    async def _close(self) -> None:
        self._context.stop.urgent.discard(self._cut_short)
        self._cut_short()
        if self._group is None:
            self._runner.close()


class Lookups(OneThread):
    """For a `__getitem__` of the user's."""

    _error: BaseException | None = None

    async def first_few(self, fn: Callable[[Any], Any], keys: list[Any]) -> list[Any]:
        """The results for one or more of the keys. An error comes after the results before it."""
        results: list[Any] = []
        while not results:
            if self._error is not None:
                raise self._error
            guard = self._context.learned(Guard)
            job = self._submit(fn, keys[: self._size.elements], guard)
            while self._job is not None:
                await self._finished.wait()
            results = job.results
            if job.failed:
                self._error = raisable(results.pop().error)
            guard.settle(results, "copy arrays")
        return results


class IteratorThread(OneThread):
    """Opens, reads and closes iterators on one thread, as an SQLite cursor demands.

    It reads only while it is asked to, never in the background.
    """

    def __init__(self, context: Context, around: Around, needs: Needs, node: Node) -> None:
        super().__init__(context, around, Fusion.of(context, node))
        self.demand: Demand | None = None
        self._needs = needs
        self._fusion: Fusion | None = None
        self._generator: Generator[Any, None, None] | None = None
        self._lifetimes = Lifetimes(held=needs.held)
        self.guard = Guard()

    def limit_to_demand(self) -> None:
        """From now on, what is read may be live, or valid only until the next step."""
        self.demand = self.demand or Demand(self._context, self._needs)

    def fuse(self, is_on: bool) -> None:
        """Whether to do the work of the group's other stages here. Once off, it must stay off."""
        self._fusion = self._group if is_on else None
        if self._fusion is not None:
            self._fusion.was_used = True

    async def read(
        self, generator: Generator[Any, None, None], stop: Stop, *, is_guarded: bool = True
    ) -> Lists:
        """The elements of a generator, which is not started on the loop."""
        self._generator, job = generator, None
        self._context.stop.urgent.add(self._cut_short)
        while True:
            if job is None:
                stop.check()
                job = self._begin(generator, is_guarded)
            await self._until_some(job)
            is_over = self._job is None
            error = job.results[-1].error if is_over and job.failed else None
            items = self._harvest(job, is_last=isinstance(error, StopIteration))
            if is_over:
                if self._fusion is not None:
                    self._fusion.charge(job, self._context.meter)
                job.release()
                job = None
            if count := len(items):
                given_at = perf_counter()
                yield items
                del items
                if self.demand is not None:
                    self.demand.used(count, given_at)
            if isinstance(error, StopIteration):
                self._generator = None
                return
            if isinstance(error, EndOfJob) and self._fusion is not None:
                yield self._fusion.block([], error.halted)
            elif error is not None:
                try:
                    raise raisable(error)
                finally:
                    del error  # Its traceback holds this frame.

    def _begin(self, generator: Generator[Any, None, None], is_guarded: bool) -> Job:
        size, guard = self._size.elements, None
        if self.demand is not None:
            size = self._lifetimes.allow(
                min(size, self.demand.next_size(self.guard.steps_wanted if is_guarded else 1))
            )
        if is_guarded and (self._needs.held or size > 1):
            guard = self.guard
        if self._fusion is not None:
            self._fusion.begin_job()
        return self._submit(self._fusion or next, [generator] * size, guard)

    async def _until_some(self, job: Job) -> None:
        """A live source may wait for its next element, which must not hold back those before."""
        is_last_call = job.size == 1 or job.collected > 0
        while self._job is not None:
            await self._finished.wait(None if is_last_call else PATIENCE * _JOB_SECONDS)
            if self._job is not None and job.began:
                job.cut_short()
                is_last_call = True
                if len(job.results) > job.collected and not job.failed:
                    return

    def _harvest(self, job: Job, *, is_last: bool) -> list[Any]:
        items = job.results[job.collected :]
        if items and type(items[-1]) is Failure:
            items.pop()
        job.collected += len(items)
        if job.guard is not None:
            settle(job.guard, items, self._needs, is_over=self._job is None, is_last=is_last)
        if items and self.demand is not None:
            self._lifetimes.note(items)
        return self._fusion.block(items) if self._fusion else items

    async def _close(self) -> None:
        """Wait for the generator's `finally` blocks, unless it is stuck inside a call."""
        generator, closed = self._generator, Signal()
        if generator is not None:
            job = Job(type(generator).close, [generator], lambda _: closed.wake())
            self._runner.submit(job)
        await super()._close()
        if generator is not None:
            await closed.wait(_BLOCKED_AFTER_SECONDS)
            if job.began and not job.results:
                await closed.wait(_CLEANUP_SECONDS)


def settle(guard: Guard, items: list[Any], needs: Needs, *, is_over: bool, is_last: bool) -> None:
    """For an iterator's elements. `is_over` means that no step is in progress."""
    is_safe = is_last or (is_over and not needs.held)
    guard.settle(items, "original" if is_safe else "copy", is_kept=not is_safe)


def elements(iterable: Iterable[Any], skip: int, stop: Stop) -> Generator[Any, None, None]:
    """From element `skip` on. Closing this closes a generator beneath it."""
    if problem := table_problem(iterable):
        raise ElementError(problem)
    iterator = iter(iterable)
    try:
        skipped = 0
        for _ in islice(iterator, skip):
            skipped += 1
            stop.check()
        if skipped < skip:
            raise too_short(skip)
        stop.check()
        yield from islice(iterator, None)  # Bare, this would also close a file.
    finally:
        if isinstance(iterator, Generator):
            iterator.close()


def too_short(skip: int) -> StateError:
    return StateError(
        f"cannot resume: the saved run had received {skip} elements from here, and now there are "
        f"fewer. {WAY_OUT}"
    )
