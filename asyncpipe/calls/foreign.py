"""Runs jobs on the user's own `concurrent.futures.Executor`, which is never shut down here."""

import contextvars
import os
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from asyncpipe.calls.around import Around
from asyncpipe.calls.job import Job
from asyncpipe.calls.processes.failures import RemoteError
from asyncpipe.calls.processes.mapped_files import Unreachable, this_machine
from asyncpipe.calls.processes.pickling import Untransferable, dumps, loads
from asyncpipe.calls.processes.reports import (
    absorb,
    give_up,
    one_by_one,
    report_of,
    stand_in,
    transmit,
)
from asyncpipe.calls.processes.shipment import Shipper, unpack
from asyncpipe.calls.runners import ThreadRunner
from asyncpipe.elements.reuse import Guard
from asyncpipe.tuning.controller import Tuning

_SENT_EVERY_TIME = 64 << 10  # A larger function goes only to a worker that says it lacks it.
_FUNCTIONS_KEPT = 8
# What a worker may answer instead of running the job.
_NEEDS_FUNCTION, _NEEDS_COPIES = "the function", "copies of the memory maps"

_functions: dict[str, Any] = {}  # In a worker of the executor, oldest first.
_loading = threading.Lock()


class ExecutorRunner(ThreadRunner):
    """One of our threads waits for each job. An executor may state its own `job_seconds`."""

    placement = "executor"

    def __init__(self, executor: Executor, around: Around, owner: Tuning) -> None:
        super().__init__(around)
        if not isinstance(executor, ThreadPoolExecutor):
            self.job_seconds = getattr(executor, "job_seconds", 0.02)
        self._executor = executor
        self._shipper = Shipper(owner, is_foreign=True)
        self._futures: dict[Job, Future[Any]] = {}

    def execute(self, job: Job) -> None:
        if self._closed:
            return
        here = partial(contextvars.copy_context().run, super().execute, job)
        call = _Call(job, self._shipper, here)
        try:
            try:
                self._send(call)
            except Untransferable:
                one_by_one(job, call.items or [], lambda item: self._send(call.only(item)))
            if call.items and len(job.results) < len(call.items):
                job.break_wave()
        except BaseException as error:
            give_up(job, call.items or [], error)

    def _send(self, call: "_Call") -> None:
        answer = self._wait(call)
        while answer in (_NEEDS_FUNCTION, _NEEDS_COPIES):
            if answer == _NEEDS_FUNCTION:
                call.with_function = True
            else:
                self._shipper.copy_maps()
                call.inputs = None
            answer = self._wait(call)
        if answer is not None:
            report = loads(answer)
            if isinstance(report, BaseException):
                raise report
            absorb(call.job, report)

    def _wait(self, call: "_Call") -> Any:
        job = call.job
        try:
            future = self._futures[job] = self._executor.submit(call)
            if self._closed:
                future.cancel()
            return future.result()
        except Exception as error:
            # The executor has its own words for a failure to pickle, but ours say what to do.
            raise (call.fault or error) from (call.fault or error).__cause__
        finally:
            self._futures.pop(job, None)

    def abandon(self, job: Job) -> None:
        super().abandon(job)
        if future := self._futures.get(job):
            future.cancel()

    def close(self) -> None:
        super().close()
        for future in self._futures.copy().values():
            future.cancel()


class _Call:
    """Called as it is, it runs the job itself. Pickled, it becomes a call that holds the inputs.

    So the executor decides, and one that stays in this process needs nothing to pickle.
    """

    def __init__(self, job: Job, shipper: Shipper, here: Callable[[], None]) -> None:
        self.job = job
        self.items: list[Any] | None = None
        self.with_function = False
        self.fault: Exception | None = None
        self._shipper = shipper
        self._here = here
        self.inputs: bytes | None = None
        self._salt = os.urandom(16)  # Dask's own executor would merge calls that look equal.

    def __call__(self) -> Any:
        if self.items is None:
            return self._here()
        return _run_there(*self.__reduce__()[1][1:])  # It was pickled only to be looked at.

    def only(self, item: Any) -> "_Call":
        call = _Call(self.job, self._shipper, self._here)
        call.items = [item]
        return call

    def __reduce__(self) -> tuple[Any, tuple[Any, ...]]:
        job = self.job
        try:
            key, data = self._shipper.pack(job.fn)
            if self.items is None:
                self.items = list(job.rest) if job.begin() else []
            if self.inputs is None:
                inputs = self.items, job.budget, job.tolerant, this_machine(), self._salt
                self.inputs = dumps(inputs, share_maps=self._shipper.share_maps)
        except Exception as fault:
            self.fault = fault
            raise
        is_sent = self.with_function or len(data) <= _SENT_EVERY_TIME
        return partial, (_run_there, key, data if is_sent else None, self.inputs)


def _run_there(key: str, data: bytes | None, inputs: bytes) -> bytes | str:
    """The pickled report or fault, or what the worker needs first."""
    try:
        with _loading:
            if (fn := _functions.pop(key, None)) is None:
                if data is None:
                    return _NEEDS_FUNCTION
                fn = unpack(data)
            _functions[key] = fn
            if len(_functions) > _FUNCTIONS_KEPT:
                del _functions[next(iter(_functions))]
        items, budget, tolerant, sender, _ = loads(inputs)
        job = stand_in(fn, items, budget, tolerant, Guard())
    except Exception as error:
        if isinstance(error.__cause__, Unreachable):
            return _NEEDS_COPIES
        return dumps(RemoteError(error), reply=True)
    job.run()
    pack = partial(dumps, reply=True, share_maps=sender == this_machine())
    return transmit(report_of(job), pack, pack)
