"""Turns numbered inputs into jobs for a runner, and finished jobs into outcomes.

This is the one place that sizes jobs, cuts slow ones short, and bounds the work in progress.
"""

import asyncio
import heapq
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from time import perf_counter, process_time
from types import CoroutineType
from typing import Any, NamedTuple

from asyncpipe.calls.around import Around, awaited_inside
from asyncpipe.calls.attempts import call_on
from asyncpipe.calls.job import PATIENCE, Failure, Job, Wave, has_coroutine
from asyncpipe.calls.runners import LoopRunner, Runner, TaskRunner
from asyncpipe.core import machine
from asyncpipe.core.context import Context
from asyncpipe.core.errors import Dropped
from asyncpipe.core.memory import weigh_all
from asyncpipe.core.pace import MOST_BYTES, resize
from asyncpipe.core.scope import Signal, cancellable
from asyncpipe.elements.reuse import Guard
from asyncpipe.tuning.controller import Tuner, Tuning, controller_for

_CALLS_A_JOB = 10
_MOST_STRETCH = 6.0
_JOBS_A_WORKER = 4
_MOST_JOBS_A_WORKER = 64
_WORTH_ALIGNING = 64 << 10
_SATURATED = 0.7
_NEVER = 1 << 63


class Abandoned(Dropped):
    """The result for an element that nobody waits for any more."""


class Outcome(NamedTuple):
    """Results for consecutive inputs. `inputs` is kept only if asked for, or after a failure."""

    start: int
    inputs: list[Any]
    results: list[Any]
    failed: bool
    weight: int


class _Learned:
    """What later lanes and rounds start from."""

    concurrency = 0

    def __init__(self) -> None:
        self.jobs: dict[str, tuple[int, int]] = {}  # By placement: their size, and a result's.


class Dispatcher:
    """`submit` while `wants_input`; `collect` after `supply` wakes.

    Unless `tolerant`, nothing is started beyond a failure, and it is collected last. The
    concurrency is the runner's limit or, given `tuned` to remember it in, AUTOTUNE.
    """

    def __init__(
        self,
        context: Context,
        runner: Runner,
        fn: Callable[[Any], Any],
        *,
        buffer_size: int | None = None,
        ordered: bool = True,
        tolerant: bool = False,
        keep_inputs: bool = False,
        tuned: Tuning | None = None,
        guard: Guard | None = None,
    ) -> None:
        self.supply = Signal()
        self.room = Signal()
        # Set by the owner: whether anyone still waits for `count` inputs from `start` on.
        self.wanted: Callable[[int, int], bool] | None = None
        self.supervise: Callable[[Job, Any], Awaitable[Any]] | None = None  # Likewise; see `Job`.
        # Set by the owner: the runner and function to go on with if calls give coroutines.
        self.promote: Callable[[], tuple[Runner, Callable[[Any], Any]]] | None = None
        self.around: Around = nullcontext  # For the coroutines that were made before that.
        self._runner, self._fn, self._tuned = runner, fn, tuned
        self._tuner: Tuner | None = None
        self._guard = guard
        self._learned = context.learned(_Learned)
        self._first_limit = self._learned.concurrency or (tuned.learned if tuned else 0)
        self.is_halted = False
        self._placement = ""
        self.buffer_size = buffer_size
        self._ordered, self._tolerant, self._keep_inputs = ordered, tolerant, keep_inputs
        self._meter = context.meter
        self._hold = context.hold()
        self._loop = asyncio.get_running_loop()
        self._waiting: list[tuple[int, list[Any]]] = []  # A heap, by position.
        self._running: dict[Job, None] = {}  # In the order of submission.
        self._done: dict[int, Outcome] = {}
        self._waiting_count = self._running_count = self._done_count = self._done_bytes = 0
        self.lent = 0  # Collected, but counted against an explicit buffer_size until delivered.
        self._next: int | None = None
        self._first = 0
        self._failed_at = _NEVER
        self._wave = Wave()
        self._watchdog: asyncio.TimerHandle | None = None
        self._coroutines: list[CoroutineType[Any, Any, Any]] = []
        self._jobs_a_worker = _JOBS_A_WORKER
        self._input_bytes = 0
        self._stretch = 1.0  # Of the runner's time for a job.
        self._fitting, self._result_bytes = self._learned.jobs.get(runner.placement, (1, 0))
        self._follow_placement()
        self._plan()
        context.scope.defer(self.close)

    @property
    def is_calling(self) -> bool:
        return bool(self._running_count)

    @property
    def is_working(self) -> bool:
        return bool(self._waiting_count or self._running_count)

    @property
    def has_idle_worker(self) -> bool:
        return not self._waiting and len(self._running) < self._runner.limit

    @property
    def direct(self) -> Callable[[Any], Any] | None:
        """The function, if it runs on the loop, where any task could make one call of it."""
        on_loop = type(self._runner) is LoopRunner and self.around is nullcontext
        return self._fn if on_loop or type(self._runner) is TaskRunner else None

    @property
    def held(self) -> int:
        return self._waiting_count + self._running_count + self._done_count

    def _plan(self) -> None:
        """Size the next jobs, and the window: how many elements may be started and uncollected."""
        runner, weight = self._runner, self._result_bytes
        # A job is made one batch where that spares a large copy, and does not take too long.
        self._aligned = 1 < runner.batch <= PATIENCE * self._fitting and weight > _WORTH_ALIGNING
        self._budget = runner.job_seconds * (PATIENCE if self._aligned else self._stretch)
        size = min(self._fitting, runner.largest_job, MOST_BYTES // (weight + 1))
        if self.buffer_size is not None:
            self.job_size = min(size, self.buffer_size // (2 * runner.limit)) or 1
            self._window = self.buffer_size - self.lent
            return
        self.job_size = size = runner.batch if self._aligned else size or 1
        jobs = runner.limit * self._jobs_a_worker
        self._window = size * (jobs // _JOBS_A_WORKER + 1 if weight * size > MOST_BYTES else jobs)

    @property
    def wants_input(self) -> bool:
        held = self.held
        if self._failed_at != _NEVER or held >= self._window:
            return False
        room = self._hold.room >= self._input_bytes + self._result_bytes
        return not held or (room and self._waiting_count < self.job_size)

    def submit(self, start: int, items: list[Any]) -> None:
        if self._next is None:
            self._next = self._first = start
        self._input_bytes = weigh_all(items) // len(items)
        last = self._waiting[-1] if self._waiting else None
        if last and last[0] + len(last[1]) == start:
            last[1].extend(items)
        else:
            heapq.heappush(self._waiting, (start, items.copy()))
        self._waiting_count += len(items)
        self.dispatch()

    def submit_alone(self, start: int, items: list[Any]) -> None:
        """While it holds nothing: the inputs before `start` may have been dealt with elsewhere."""
        self._next = None
        self.submit(start, items)

    async def call(self, item: Any) -> Any:
        """One more call, outside the order, on the same workers. Raises what it raised."""
        result = (await call_on(self._runner, self._fn, item, None, None)).results[0]
        if type(result) is CoroutineType:
            return await cancellable(awaited_inside(self.around, result))
        return result

    def collect(self) -> list[Outcome]:
        done = self._done
        outcomes: list[Outcome] = []
        if self._ordered:
            while self._next in done and not (outcomes and self._next > self._failed_at):
                outcomes.append(done.pop(self._next))
                self._next += len(outcomes[-1].results)
        elif self._failed_at == _NEVER:
            outcomes, self._done = list(done.values()), {}
        elif self.is_halted:
            # A call that stop() kept from starting must not cost the results of those in progress.
            starts = [start for start, outcome in done.items() if not outcome.failed]
            outcomes = [done.pop(at) for at in starts or ([] if self._running else sorted(done))]
        else:
            earlier = [job.start for job in self._running] + [at for at, _ in self._waiting]
            overtook = min(earlier, default=_NEVER) < self._failed_at
            starts = sorted(start for start in done if start <= self._failed_at)
            outcomes = [done.pop(at) for at in starts if not (overtook and done[at].failed)]
        if not outcomes:
            self._widen()
            return outcomes
        count = sum(len(outcome.results) for outcome in outcomes)
        self._done_count -= count
        self._done_bytes -= sum(outcome.weight for outcome in outcomes)
        self.lent = count
        self.dispatch()
        return outcomes

    def _widen(self) -> None:
        """The consumer waits for one slow element: if that idles workers, allow more behind it."""
        idle = len(self._running) < self._runner.limit
        stuck = idle and self._done_count and self._running_count + self._done_count >= self._window
        if stuck and self._jobs_a_worker < _MOST_JOBS_A_WORKER and self._fitting == 1:
            self._jobs_a_worker *= 2
            self.dispatch()

    def dispatch(self) -> None:
        """Start what may be started, and let the feeder know if there is room."""
        if self.is_halted:
            self._drop_unstarted()
        self._plan()
        self._account()
        waiting, runner = self._waiting, self._runner
        size, window = self.job_size, self._window
        # A broken wave waits for the job that broke it, whose rest must go first.
        while waiting and waiting[0][0] < self._failed_at and not self._wave.broken_by:
            start, items = waiting[0]
            # After a failure, results may wait for these very inputs, so they must leave room.
            out = self._running_count + (self._done_count if self._failed_at == _NEVER else 0)
            count = min(size, window - out, self._hold.room // (self._result_bytes + 1))
            # A deep queue would keep a thread on the GIL, and small inputs from merging.
            deepest = runner.limit * (2 if self._result_bytes else 1)
            if (size > 1 or not self._result_bytes) and len(self._running) >= deepest:
                count = 0
            if self._aligned:
                whole = size - (start - self._first) % size
                short = min(count, len(items)) < whole and self._running
                count = 0 if short else min(count, whole)
            if count <= 0:
                is_head = start == self._next if self._ordered else not out
                if not is_head or (window <= 0 and not out):
                    break
                count = 1
            if count < len(items):
                heapq.heapreplace(waiting, (start + count, items))
                rest, items = items, items[:count]
                del rest[:count]
            else:
                heapq.heappop(waiting)
            self._waiting_count -= len(items)
            self._start(self._fn, items, start, self._wave)
            self._account()
        if self.wants_input:
            self.room.wake()

    def _account(self) -> None:
        unfinished = self._waiting_count + self._running_count
        running = self._running_count * self._result_bytes
        self._hold.set(unfinished * self._input_bytes + running + self._done_bytes)

    def _start(self, fn: Callable[[Any], Any], items: list[Any], start: int, wave: Wave) -> None:
        budget = self._budget
        job = Job(
            fn, items, self._finished,
            start=start, budget=budget, tolerant=self._tolerant, wave=wave, wanted=self.wanted,
            guard=self._guard, supervise=self.supervise,
        )  # fmt: skip
        self._running[job] = None
        self._running_count += job.size
        if job.size > 1 and self._watchdog is None:
            self._watchdog = self._loop.call_later(PATIENCE * budget, self._cut_slow_jobs)
        self._runner.submit(job)
        if self._runner.placement != self._placement:
            self._follow_placement()

    def _finished(self, job: Job) -> None:
        if job not in self._running:
            self._discard(job.results)
            job.release()
            return
        del self._running[job]
        count = len(job.results)
        self._requeue(job, count)
        if self._harvest(job):
            self._measure(job, count)
        job.release()
        if self._wave.broken_by == id(job):
            self._take_back(overdue=_NEVER)
            self._wave = Wave()
        self.dispatch()
        self.supply.wake()

    def _measure(self, job: Job, count: int) -> None:
        pressure = job.seconds / self._runner.limit
        self._meter.busy_seconds += pressure
        self._meter.cpu_seconds += job.cpu_seconds
        budget = self._runner.job_seconds
        if self._placement == "thread" and self._runner.limit > 1 and self.wanted is None:
            # Threads that fill the cores pay for each hop in full, so they get several calls a job.
            computing = _CALLS_A_JOB * job.cpu_seconds / (max(count, 1) * budget)
            self._stretch = min(max(1.0, computing), _MOST_STRETCH)
        self._fitting = resize(self._fitting, count, job.seconds, budget * self._stretch)
        self._learned.jobs[self._placement] = self._fitting, self._result_bytes
        if self._tuner is not None:
            limit = self._tuner.record(job.began, perf_counter(), count, pressure)
            if limit != self._runner.limit:
                self._set_limit(limit)

    def _follow_placement(self) -> None:
        """Where calls run may show only with the first of them, and decides how they are tuned."""
        self._meter.placement = self._placement = self._runner.placement
        if self._tuned is not None:
            controller = controller_for(self._placement, self._first_limit, self._tuned.upward)
            self._tuner = Tuner(
                controller, self._meter, machine.cores(), _SATURATED, self._cpu_clock
            )
            self._meter.tuned, self._meter.peak_concurrency = True, 1
        self._set_limit(self._tuner.controller.value if self._tuner else self._runner.limit)

    def _cpu_clock(self) -> float:
        """The CPU seconds of this process, and of this stage's workers outside it."""
        return process_time() + (self._meter.cpu_seconds if self._placement == "process" else 0.0)

    def _set_limit(self, limit: int) -> None:
        meter = self._meter
        self._runner.limit = meter.concurrency = limit
        meter.peak_concurrency = max(limit, meter.peak_concurrency)
        if self._tuned is not None:
            self._tuned.learned = limit

    def _harvest(self, job: Job) -> bool:
        """Move the job's new results to the outcomes, and say whether it has made any in all."""
        first, results = job.collected, job.results[job.collected :]
        if not results:
            return bool(first)
        job.collected += len(results)
        self._running_count -= len(results)
        start = job.start + first
        if self.promote is not None and has_coroutine(results):
            self._runner, self._fn = self.promote()
            self._coroutines += [result for result in results if type(result) is CoroutineType]
            for offset, result in enumerate(results):
                self._start(
                    _Premade(result, self.around),
                    [job.items[first + offset]],
                    start + offset,
                    Wave(),
                )
            return False
        failed = job.failed and any(type(result) is Failure for result in results)
        inputs = job.items[first : job.collected] if failed or self._keep_inputs else []
        if failed and (not self._tolerant or getattr(results[-1], "fatal", False)):
            self._failed_at = min(self._failed_at, start if self.wanted is None else _NEVER)
        self._complete(start, inputs, results, failed)
        return True

    def _complete(self, start: int, inputs: list[Any], results: list[Any], failed: bool) -> None:
        weight = weigh_all(results)
        # Quick to rise and slow to fall, so that a rare large result is still expected.
        self._result_bytes = max(weight // len(results), self._result_bytes * 3 // 4)
        weight += len(inputs) * self._input_bytes
        self._done[start] = Outcome(start, inputs, results, failed, weight)
        self._done_count += len(results)
        self._done_bytes += weight

    def _requeue(self, job: Job, keep: int) -> None:
        """Hand the job's inputs from `keep` on out again."""
        start, items = job.start + keep, job.items[keep : job.size]
        if not items:
            return
        job.size = keep
        self._running_count -= len(items)
        if self.wanted is None or self.wanted(start, len(items)):
            pieces = [(start, items)]
        else:
            pieces = []
            for position, item in enumerate(items, start):
                if self.wanted(position, 1):
                    pieces.append((position, [item]))
                else:
                    self._complete(position, [item], [Failure(Abandoned())], True)
        for piece in pieces:
            heapq.heappush(self._waiting, piece)
            self._waiting_count += len(piece[1])

    def _take_back(self, overdue: float) -> None:
        """Empty the jobs that have not begun, or have run for more than `overdue` seconds."""
        now = perf_counter()
        # Newest first, so that a worker cannot get to a later job before an earlier one's rest.
        for job in reversed(self._running):
            late = job.began and now - job.began > overdue
            if (late or not job.began) and type(job.fn) is not _Premade:
                self._requeue(job, job.take_back())

    def _cut_slow_jobs(self) -> None:
        self._watchdog = None
        now, budget = perf_counter(), self._runner.job_seconds
        patience = PATIENCE * self._budget
        long_jobs = [job for job in self._running if job.size - job.collected > 1]
        slow = [job for job in long_jobs if job.began and not job.seconds]
        slow = [job for job in slow if now - job.began > patience]
        if slow:
            self._take_back(patience)
            for job in slow:
                self._fitting = resize(self._fitting, len(job.results), now - job.began, budget)
                self._harvest(job)
            self.dispatch()
            self.supply.wake()
        if long_jobs and self._watchdog is None:
            self._watchdog = self._loop.call_later(patience, self._cut_slow_jobs)

    def halt(self) -> None:
        """Finish the calls that have started, and make no others than those in between."""
        self.is_halted = True
        self._take_back(overdue=_NEVER)
        self.dispatch()

    def _drop_unstarted(self) -> None:
        newest = max([*self._done, *(job.start for job in self._running if job.size)], default=-1)
        self._waiting = sorted(piece for piece in self._waiting if piece[0] < newest)
        self._waiting_count = sum(len(items) for _, items in self._waiting)

    def close(self) -> None:
        self._wave.broken_by = id(self)
        for job in self._running:
            list(job.rest)
        self._waiting, self._running, self._done = [], {}, {}
        self._waiting_count = self._running_count = self._done_count = self._done_bytes = 0
        if self._tuned is not None and self._tuner is not None:
            self._tuned.remember(self._tuner.controller)
            self._learned.concurrency = self._tuned.learned
        if self._watchdog is not None:
            self._watchdog.cancel()
        self._discard(self._coroutines)
        self.promote = self.wanted = self.supervise = None

    @staticmethod
    def _discard(results: list[Any]) -> None:
        for result in results:
            if type(result) is CoroutineType and result.cr_frame and not result.cr_suspended:
                result.close()


class _Premade:
    """Finishes a call that was made before the function turned out to be async."""

    def __init__(self, result: Any, around: Around) -> None:
        self._result, self._around = result, around

    async def __call__(self, item: Any) -> Any:
        if type(self._result) is Failure:
            raise self._result.error
        if type(self._result) is CoroutineType:
            return await awaited_inside(self._around, self._result)
        return self._result
