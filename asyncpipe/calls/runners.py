"""Runners carry out jobs in this process: on threads, on tasks, or on the loop itself."""

import asyncio
import contextvars
import heapq
import queue
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from time import perf_counter
from typing import Any

from asyncpipe.calls.around import Around
from asyncpipe.calls.job import Job
from asyncpipe.calls.per_worker import Replicas
from asyncpipe.core import threads
from asyncpipe.core.context import Context
from asyncpipe.core.pace import MOST_ELEMENTS
from asyncpipe.core.scope import Scope, forget_stray_cancels, raise_if_cancelled


class Runner:
    """Runs jobs in the order given, at most `limit` at once, and calls each one's `finish`.

    Every method is called on the loop. `limit` may be changed at any time.
    """

    placement: str
    job_seconds = 0.002  # How long a job should take to be worth its hop.
    limit = 1
    replaces_late = True  # A thread whose call was abandoned no longer counts towards the limit.
    batch = 0  # If set, a job of this size is exactly one batch of the next stage.

    @property
    def largest_job(self) -> int:
        return MOST_ELEMENTS

    def submit(self, job: Job) -> None:
        raise NotImplementedError

    def warm_up(self, fn: Any) -> None:
        """Start all workers now, so that no call waits for one to load `fn`."""

    def abandon(self, job: Job) -> None:
        """Nobody waits for this running job any more, and it should not hold up others."""

    def close(self) -> Any:
        """Release the workers without waiting for a blocked call. May return an awaitable."""


class LoopRunner(Runner):
    placement = "loop"
    job_seconds = 0.001

    def __init__(self, around: Around = nullcontext) -> None:
        self._loop = asyncio.get_running_loop()
        self._around = around

    def submit(self, job: Job) -> None:
        self._loop.call_soon(self._run, job)

    def _run(self, job: Job) -> None:
        with self._around():
            job.run()
        job.finish(job)


class ThreadRunner(Runner):
    """Borrows threads for as long as it is open. With a limit of 1 it is always the same one."""

    placement = "thread"

    def __init__(self, around: Around = nullcontext, replicas: Replicas | None = None) -> None:
        self._loop = asyncio.get_running_loop()
        self._around, self._replicas = around, replicas
        self._variables = contextvars.copy_context()
        self._queue: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._workers = self._started = 0
        self._free: list[int] = []  # A heap of the indices of the threads that have left.
        self._unfinished = 0
        self._leaving: list[None] = []  # A token for each thread that should leave.
        self._closed = False

    def submit(self, job: Job) -> None:
        self._unfinished += 1
        self._queue.put(job)
        self._staff(self._unfinished)

    def warm_up(self, fn: Any) -> None:
        self._staff(self.limit)

    def _staff(self, wanted: int) -> None:
        while self._workers > self.limit:
            self._workers -= 1
            self._leaving.append(None)
        while self._workers < min(self.limit, wanted) and not self._closed:
            self._workers += 1
            index = heapq.heappop(self._free) if self._free else self._started
            self._started = max(self._started, index + 1)
            threads.start(partial(self._variables.copy().run, self.work, index))

    def abandon(self, job: Job) -> None:
        if not self.replaces_late:
            return
        job.abandoned = True
        self._unfinished -= 1
        # Its thread leaves when the call returns; until then another stands in.
        self._workers -= 1
        heapq.heappush(self._free, job.worker)
        self._staff(self._unfinished)

    def work(self, index: int) -> None:
        """The life of one thread. No other of this runner has its index meanwhile."""
        with nullcontext() if self._replicas is None else self._replicas.as_worker(index):
            self.take_jobs(index)

    def take_jobs(self, index: int) -> None:
        while (job := self._queue.get()) is not None:
            job.worker = index
            self.execute(job)
            threads.notify(self._loop, self._finished, job)
            if job.abandoned:
                return
            if self._should_leave():
                threads.notify(self._loop, heapq.heappush, self._free, index)
                return
            del job
        self._queue.put(None)

    def execute(self, job: Job) -> None:
        """Runs on the thread, and must not raise."""
        try:
            with self._around():
                job.run()
        except Exception as error:
            if list(job.rest):  # Entering `around` failed, and the inputs were not taken back.
                job.fail(error, fatal=True)

    def _should_leave(self) -> bool:
        try:
            return bool(self._leaving) and not self._leaving.pop()
        except IndexError:
            return False

    def _finished(self, job: Job) -> None:
        if not job.abandoned:
            self._unfinished -= 1
            job.finish(job)

    def close(self) -> None:
        self._closed = True
        self._queue.put(None)


class LightOrThreadRunner(ThreadRunner):
    """For our own functions: a job that `is_light` costs less on the loop than the hop would."""

    job_seconds = LoopRunner.job_seconds

    def __init__(self, is_light: Callable[[Any], bool], around: Around = nullcontext) -> None:
        super().__init__(around)
        self._is_light = is_light
        self._on_loop = LoopRunner(around)

    def submit(self, job: Job) -> None:
        if self._is_light(job.items[0]) and (job.size == 1 or self._is_light(job.items[-1])):
            self._on_loop.submit(job)
        else:
            super().submit(job)


class TaskRunner(Runner):
    """Long-lived worker tasks, since a task for each element would cost more than most calls."""

    placement = "task"
    job_seconds = 0.004

    def __init__(self, context: Context) -> None:
        self._shared = context.shared
        self._scope = Scope()
        self._queue: deque[Job] = deque()
        self._idle: list[asyncio.Future[None]] = []
        self._awake = 0

    @property
    def largest_job(self) -> int:
        # Calls that never suspend all run in one pass of the loop, so their total is capped.
        return max(8, 4096 // self.limit)

    def submit(self, job: Job) -> None:
        self._queue.append(job)
        self._staff()

    def _staff(self) -> None:
        for _ in range(min(len(self._queue), self.limit - self._awake)):
            self._awake += 1
            if not self._idle:
                self._scope.spawn(self._work())
            elif not (sleeper := self._idle.pop()).done():
                sleeper.set_result(None)

    async def _work(self) -> None:
        shared, loop = self._shared, asyncio.get_running_loop()
        while True:
            while self._queue and self._awake <= self.limit:
                job = self._queue.popleft()
                await job.run_async()
                forget_stray_cancels()
                job.finish(job)
                del job
                if perf_counter() > shared.slice_ends:
                    await shared.share_loop()
            raise_if_cancelled()
            self._awake -= 1
            self._idle.append(loop.create_future())
            await self._idle[-1]

    async def close(self) -> None:
        self._queue.clear()
        self.limit = 0
        await self._scope.close()
