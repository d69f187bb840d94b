"""Runs jobs on worker processes. Each thread leases one worker and waits for its answers."""

import contextlib
import logging
import reprlib
import threading
from functools import partial
from time import perf_counter
from typing import Any

from asyncpipe.calls.job import Job
from asyncpipe.calls.per_worker import WithReplicas
from asyncpipe.calls.processes.channel import Disconnected, Kind
from asyncpipe.calls.processes.pickling import Untransferable
from asyncpipe.calls.processes.pool import MOST_DEATHS, Lease, Revoked
from asyncpipe.calls.processes.reports import absorb, give_up, has_stopped, one_by_one
from asyncpipe.calls.processes.shipment import Shipper
from asyncpipe.calls.processes.worker import Session
from asyncpipe.calls.runners import ThreadRunner
from asyncpipe.core.context import Context
from asyncpipe.core.errors import WorkerError
from asyncpipe.tuning.controller import Tuning

logger = logging.getLogger("asyncpipe")


class ProcessRunner(ThreadRunner):
    placement = "process"
    job_seconds = 0.01

    def __init__(self, context: Context, owner: Tuning) -> None:
        super().__init__()
        self._name = context.meter.name
        self._shipper = Shipper(owner)
        self._fn: Any = None
        self._leases: dict[int, Lease] = {}  # By thread.
        self._running: dict[Job, Lease] = {}

    def submit(self, job: Job) -> None:
        self._fn = job.fn
        super().submit(job)

    def warm_up(self, fn: Any) -> None:
        self._fn = fn
        super().warm_up(fn)

    def work(self, index: int) -> None:
        worker = index if isinstance(self._fn, WithReplicas) else None
        lease = self._leases[threading.get_ident()] = Lease(self._shipper, worker=worker)
        try:
            if not self._closed:
                # Before taking a job that a warm worker could do. A fault recurs in `execute`.
                with contextlib.suppress(BaseException):
                    lease.child(self._fn)
            self.take_jobs(index)
        finally:
            del self._leases[threading.get_ident()]
            lease.end()

    def execute(self, job: Job) -> None:
        if self._closed:
            return
        lease = self._running[job] = self._leases[threading.get_ident()]
        items: list[Any] = []
        try:
            lease.child(job.fn)
            if job.begin() and (items := list(job.rest)):
                self._carry(job, lease, items)
        except Revoked:
            pass
        except BaseException as error:
            give_up(job, items, error)
        finally:
            del self._running[job]

    def _carry(self, job: Job, lease: Lease, items: list[Any]) -> None:
        if len(items) > 1:
            try:
                self._call(job, lease, items)
            except Disconnected:
                self._reap(lease)
            except Untransferable:
                pass
            else:
                if len(job.results) < len(items):
                    job.break_wave()
                return
        one_by_one(job, items, partial(self._call_alone, job, lease))

    def _call_alone(self, job: Job, lease: Lease, item: Any) -> None:
        before = len(job.results)
        for _ in range(MOST_DEATHS):
            try:
                return self._call(job, lease, [item])
            except Disconnected:
                ending = self._reap(lease)
                if len(job.results) > before:
                    return None
        message = f"the element {reprlib.repr(item)} killed {MOST_DEATHS} workers ({ending})"
        job.fail(WorkerError(message))
        return None

    def _call(self, job: Job, lease: Lease, items: list[Any]) -> None:
        if not lease.is_ready:
            job.began = 0.0  # The wait for a new worker does not count towards a timeout.
        child = lease.child(job.fn)
        job.began = job.began or perf_counter()
        child.channel.send((Session.run, items, job.budget, job.tolerant, len(items) == self.batch))
        unreadable = None
        while True:
            try:
                report = child.answer()
                if not unreadable and not has_stopped(job):
                    absorb(job, report)
            except Untransferable as fault:
                unreadable = fault
            if child.channel.kind != Kind.PARTIAL:
                break
        if unreadable:
            raise unreadable

    def _reap(self, lease: Lease) -> str:
        ending = lease.reap()
        logger.warning("a worker of %s died (%s); its elements are run again", self._name, ending)
        return ending

    def abandon(self, job: Job) -> None:
        super().abandon(job)  # First, so that its thread leaves instead of taking another job.
        if lease := self._running.get(job):
            lease.revoke(at_once=True)

    def close(self) -> None:
        super().close()
        for lease in self._leases.copy().values():
            lease.revoke()
