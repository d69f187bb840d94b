"""From `map`'s options to a dispatcher: its runner, and the retries and time limits of calls."""

import functools
import inspect
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import nullcontext
from functools import partial
from types import CoroutineType
from typing import Any

from asyncpipe.calls.around import Around, awaited_inside
from asyncpipe.calls.attempts import Attempt, Attempts, RateLimit, call_on, within
from asyncpipe.calls.departures import Departures
from asyncpipe.calls.dispatch import Abandoned, Dispatcher
from asyncpipe.calls.function import Function
from asyncpipe.calls.options import Calls
from asyncpipe.calls.per_worker import WithReplicas
from asyncpipe.calls.runners import LoopRunner, Runner, TaskRunner, ThreadRunner
from asyncpipe.calls.tickets import call_isolated
from asyncpipe.core.context import Context
from asyncpipe.elements.reuse import Guard


class Placement:
    """For one opening of a stage."""

    def __init__(
        self,
        context: Context,
        function: Function,
        calls: Calls,
        around: Around,
        departures: Departures | None,
    ) -> None:
        self._context, self._calls, self._around = context, calls, around
        self._function, self._replicas, self._departures = function, function.replicas, departures

    def runner(self, *, is_async: bool) -> Runner:
        context = self._context
        if context.lineage.rounds and not is_async:  # The same workers for every round.
            return context.run_scope.keep((context.meter, self._calls.tuning), self._plain_runner)
        return self.owned(TaskRunner(context) if is_async else self._plain_runner())

    def owned(self, runner: Runner) -> Runner:
        self._context.scope.defer(runner.close)
        return runner

    def _plain_runner(self) -> Runner:
        """The imports are slow and rarely needed."""
        executor, around = self._calls.executor, self._around
        if executor == "process":
            from asyncpipe.calls.processes.runner import ProcessRunner

            return ProcessRunner(self._context, owner=self._calls.tuning)
        if isinstance(executor, Executor):
            from asyncpipe.calls.foreign import ExecutorRunner

            return ExecutorRunner(executor, around, owner=self._calls.tuning)
        return LoopRunner(around) if executor == "loop" else ThreadRunner(around, self._replicas)

    def dispatcher(
        self, runner: Runner, fn: Any, *, may_be_async: bool, **options: Any
    ) -> Dispatcher:
        calls, modes = self._calls, self._context.shared.modes
        if modes is not None and runner.placement in ("process", "executor"):
            fn = partial(modes.call, fn)
        if self._replicas is not None and runner.placement == "process":
            fn = WithReplicas(fn, self._replicas)
        runner.limit = calls.concurrency or 1
        if self._replicas is not None and calls.served:
            runner.warm_up(fn)
        # A model must never be entered more often than it allows. A late process is killed.
        runner.replaces_late = not calls.served or runner.placement == "process"
        plain, if_async = runner, None
        is_watched = calls.timeout or calls.rate or calls.served
        on_threads = calls.executor in (None, "thread") and not is_watched
        if isinstance(runner, TaskRunner):
            fn = self._attempted(self._awaiting(fn))
        elif calls.one_by_one and not on_threads:
            runner = self._task_runner(plain)
            runner.placement = plain.placement
            fn = self._attempted(partial(self._call_on, plain, runner, options.pop("guard"), fn))
        elif may_be_async:
            if_async = self._awaiting(partial(_settled, fn))
            if calls.retries:
                fn = partial(self._attempts.blocking, fn, if_async)
        tuned = calls.tuning if calls.concurrency is None else None
        buffer_size = calls.buffer_size and calls.buffer_size // (calls.batch_size or 1)
        dispatcher = Dispatcher(
            self._context, runner, fn, buffer_size=buffer_size, tuned=tuned, **options
        )
        if self._departures is not None:
            dispatcher.wanted = self._departures.are_wanted
            dispatcher.supervise = None if self._function.is_cheap else self._departures.call
        if if_async is not None:
            promote = partial(self._promoted, dispatcher, plain, if_async)
            dispatcher.promote, dispatcher.around = functools.cache(promote), self._around
        return dispatcher

    def halt(self) -> None:
        if self._calls.retries or self._calls.rate:
            self._attempts.halt()

    def _promoted(self, owner: Dispatcher, plain: Runner, fn: Attempt) -> tuple[Runner, Attempt]:
        runner = self._task_runner(plain)
        self._context.scope.defer(owner.close)  # Empties the jobs before the runner ends.
        return runner, self._attempted(fn)

    def _task_runner(self, like: Runner) -> Runner:
        runner = self.owned(TaskRunner(self._context))
        runner.limit = like.limit
        return runner

    def _awaiting(self, fn: Attempt) -> Attempt:
        timeout, around = self._calls.timeout, self._around
        if timeout is None and around is nullcontext:
            return fn
        return lambda item: within(timeout, awaited_inside(around, fn(item)))

    @functools.cached_property
    def _attempts(self) -> Attempts:
        calls, check = self._calls, self._departures.check if self._departures else None
        cost: Callable[[Any], float] | None = None
        if calls.rate is not None and calls.rate.cost is not None:
            cost = partial(
                _cost_of, calls.rate, bool(calls.batch_size), self._function.key is not None
            )
            if calls.isolates and not self._function.is_ours:
                cost = partial(call_isolated, cost)
        attempts = Attempts(
            self._context.meter, calls.retries, calls.retry_on, calls.rate, cost, check
        )
        self._context.scope.defer(attempts.halt)
        return attempts

    def _attempted(self, fn: Attempt) -> Attempt:
        calls = self._calls
        return partial(self._attempts.awaiting, fn) if calls.retries or calls.rate else fn

    async def _call_on(
        self, plain: Runner, tasks: Runner, guard: Guard | None, fn: Any, item: Any
    ) -> Any:
        plain.limit = tasks.limit or 1
        with self._departures.spared() if self._departures else nullcontext() as wanted:
            job = await call_on(plain, fn, item, self._calls.timeout, guard, wanted)
        if not job.results:
            raise Abandoned
        self._context.meter.cpu_seconds += job.cpu_seconds
        if type(job.results[0]) is CoroutineType:
            return await self._awaiting(lambda _: job.results.pop())(item)
        return job.results.pop()


def _cost_of(limit: RateLimit, is_list: bool, has_key: bool, argument: Any) -> float:
    if is_list:
        return sum(map(limit._cost_of, argument))
    return limit._cost_of(argument[0] if has_key else argument)


async def _settled(fn: Callable[[Any], Any], item: Any) -> Any:
    result = fn(item)
    return await result if inspect.iscoroutine(result) else result
