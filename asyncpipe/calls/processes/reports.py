"""A job that runs in another process: what is reported, and what the parent makes of it."""

import reprlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from asyncpipe.calls.job import Failure, Job
from asyncpipe.calls.processes.failures import RemoteError, explain
from asyncpipe.calls.processes.pickling import Untransferable
from asyncpipe.elements.reuse import Guard

T = TypeVar("T")


class JobReport(NamedTuple):
    results: list[Any]
    failures: dict[int, Any]  # The exceptions, by their place in `results`.
    seconds: float
    cpu_seconds: float


def stand_in(
    fn: Callable[[Any], Any], items: list[Any], budget: float, tolerant: bool, guard: Guard
) -> Job:
    """The worker's copy of a job."""
    needed = guard if len(items) > 1 else None  # One result is sent before the next call.
    return Job(fn, items, lambda job: None, budget=budget, tolerant=tolerant, guard=needed)


def report_of(job: Job, start: int = 0) -> JobReport:
    """What the stand-in has finished, from result `start` on."""
    results, failures = job.results[start:], {}
    if job.guard is not None:
        job.guard.settle(results, "original", is_kept=False)
    if job.failed:
        for index, result in enumerate(results):
            if type(result) is Failure:
                results[index], failures[index] = None, RemoteError(result.error)
    return JobReport(results, failures, job.seconds, job.cpu_seconds)


def transmit(report: JobReport, send: Callable[[Any], T], check: Callable[[Any], object]) -> T:
    """Send the report. A result that does not pickle, as `check` finds, fails alone."""
    try:
        return send(tuple(report))
    except Untransferable:
        for index, result in enumerate(report.results):
            try:
                check(result)
            except Untransferable as fault:
                error = explain(fault, f"the result, of type {type(result).__name__},")
                report.results[index], report.failures[index] = None, RemoteError(error)
        return send(tuple(report))


def absorb(job: Job, report: JobReport) -> None:
    results, failures, seconds, cpu_seconds = report
    job.seconds += seconds
    job.cpu_seconds += cpu_seconds
    if not failures:
        job.results += results
        return
    for index, result in enumerate(results):
        if has_stopped(job):
            return
        if index in failures:
            job.fail(failures[index])
        else:
            job.results.append(result)


def has_stopped(job: Job) -> bool:
    return job.failed and not job.tolerant


def give_up(job: Job, claimed: list[Any], error: BaseException) -> None:
    """The executor's fault goes to the next input, unless the loop has taken them all back."""
    if list(job.rest) or len(job.results) < len(claimed):
        job.fail(error, fatal=True)


def one_by_one(job: Job, items: list[Any], call: Callable[[Any], None]) -> None:
    """After a mishap that any of `items` may have caused: the rest go alone, to find which."""
    for item in items[len(job.results) :]:
        if has_stopped(job):
            return
        try:
            call(item)
        except Untransferable as fault:
            job.fail(explain(fault, f"the element {reprlib.repr(item)}, or its result,"))
