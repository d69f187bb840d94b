"""A pipeline that callers await, one request each."""

from __future__ import annotations

import asyncio
import concurrent.futures
import math
import os
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from itertools import islice
from numbers import Real
from time import perf_counter
from types import TracebackType
from typing import Any, Generic, Self, TypeVar

from asyncpipe.core import checks
from asyncpipe.core.engine import Engine
from asyncpipe.core.errors import ArgumentError, ArgumentTypeError, Overloaded, PipelineError
from asyncpipe.core.modes import Modes
from asyncpipe.core.node import Node
from asyncpipe.core.scope import Signal, running_loop
from asyncpipe.core.tree import table_problem
from asyncpipe.plan import checkpoints
from asyncpipe.plan.planner import plan, plan_service
from asyncpipe.serving.backlog import Backlog
from asyncpipe.serving.loop_thread import LoopThread
from asyncpipe.serving.stats import ServiceStats, Tally
from asyncpipe.serving.streams import END, Reader
from asyncpipe.serving.tickets import Request, ServedTicket, Terms
from asyncpipe.serving.unbatch import answer
from asyncpipe.serving.variants import backlogs_of, check_servable, has_streams
from asyncpipe.tuning.report import measure_service

__all__ = ["Service", "ServiceStats"]

T = TypeVar("T", covariant=True)

_UNREAD_SECONDS = 1.0  # At shutdown, a stream that nobody has read for this long is ended.


class _Expired(TimeoutError):
    """The caller's own deadline, as opposed to a TimeoutError from a stage."""


class Service(Generic[T]):
    """Start it with `async with`, then `await service(x)` from any task on that loop.

    Blocking code starts it with `with`, and uses `service.call(x)` from any thread. Leaving the
    block refuses new requests and waits for the accepted ones. `Pipeline.serve` makes a service.

        async with ap.requests().batch(32).map(model).unbatch().serve() as service:
            label = await service(image, timeout=1.0)

    `service(x, timeout=None, priority=0)` gives the result for `x`, or raises its exception. It
    raises `Overloaded` at once if the service is full, `TimeoutError` after `timeout` seconds, and
    `Dropped` if a filter left the request out. A higher `priority` goes first.
    """

    def __init__(self, node: Node, max_pending: int) -> None:
        self._node, self._max_pending = node, max_pending
        check_servable(node)
        self._has_streams = has_streams(node)
        self._accepting = self._is_ranked = False
        self._lock = threading.Lock()  # No thread hands a request to a loop that is about to end.
        self._engine: Engine | None = None
        self._replies: asyncio.Task[None] | None = None
        self._crash: BaseException | None = None
        self._pending: set[Request | Reader] = set()
        self._idle = Signal()
        self._backlogs: list[Backlog] = []  # The first is the one that callers join.
        self._tally = Tally()

    @property
    def running(self) -> bool:
        """Whether it takes requests: from its start until it begins to stop, or crashes."""
        return self._accepting

    async def __aenter__(self) -> Self:
        self._start(None)
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        await self._stop()

    def __enter__(self) -> Self:
        thread = LoopThread(partial(self._started, Modes.current()))
        thread.enter()
        self._thread = thread
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self._thread.leave()

    @asynccontextmanager
    async def _started(self, modes: Modes | None) -> AsyncIterator[None]:
        self._start(modes)
        try:
            yield
        finally:
            await self._stop()

    def _start(self, modes: Modes | None) -> None:
        loop = running_loop()
        if self._replies is not None:
            raise PipelineError("this service is running already")
        [start], root = checkpoints.begin(self._node, None, None), plan_service(self._node)
        engine = Engine(root, None, start.lineage, plan)
        engine.shared.seeds, engine.shared.modes = start.seeds, modes
        self._backlogs, self._is_ranked = backlogs_of(root, self._tally.batch_sizes), False
        self._loop, self._pid, self._idle = loop, os.getpid(), Signal()
        self._loop_thread = threading.get_ident()
        self._answered: asyncio.Future[Any] = self._loop.create_future()
        self._answered.set_result(None)
        engine.start(self._loop)
        self._engine, self._crash, self._accepting = engine, None, True
        self._replies = asyncio.create_task(self._reply(engine), name="asyncpipe")

    async def _stop(self) -> None:
        assert self._engine is not None and self._replies is not None
        with self._lock:
            self._accepting = False
        try:
            look_at = 0.0
            while self._pending:
                if perf_counter() >= look_at:
                    self._end_unread_streams()
                    look_at = perf_counter() + _UNREAD_SECONDS
                else:
                    await self._idle.wait(look_at - perf_counter())
        finally:
            replies, self._replies = self._replies, None
            await self._engine.aclose()
            await replies

    def _end_unread_streams(self) -> None:
        """A stream that was left open would otherwise keep the service from ever stopping."""
        for reader in [each for each in self._pending if isinstance(each, Reader)]:
            if not (reader.is_waiting or reader.has_read):
                self._abort(reader, PipelineError("the service stopped while this stream was idle"))
            reader.has_read = False

    async def __call__(self, x: Any, timeout: float | None = None, *, priority: float = 0) -> T:
        """The result for `x`, or its exception. A higher `priority` goes first.

        Raises Overloaded at once if the service is full, TimeoutError after `timeout` seconds,
        and Dropped if a filter left the request out.

            label = await service(image, timeout=1.0)
        """
        if self._has_streams:
            raise _use_stream()
        terms = _terms(timeout, priority)
        self._check_admission(1, priority)
        request, timer = Request(terms, self._loop.create_future()), None
        if timeout is not None:
            timer = self._loop.call_later(timeout, request.fail, _Expired())
        self._admit(x, request, request)
        del x
        try:
            result: T = await request.reply
        except BaseException as error:
            self._count_failure(error, timeout)
            raise
        finally:
            self._release(request)
            if timer is not None:
                timer.cancel()
        self._tally.outcomes["served"] += 1
        self._tally.add_result(request.arrived, request.started, perf_counter())
        return result

    async def many(
        self, xs: Iterable[Any], timeout: float | None = None, *, priority: float = 0
    ) -> list[T]:
        """One request of many inputs: their results, in order.

        Each input counts towards `max_pending`, and Overloaded is raised unless all fit. If any
        fail, the exception of the first is raised, and the work on the others is dropped.

            vectors = await service.many(["one text", "another"], timeout=5)
        """
        if self._has_streams:
            raise _use_stream()
        inputs = _listed(xs, self._max_pending + 1)
        terms = _terms(timeout, priority)
        self._check_admission(len(inputs), priority)
        requests, timer = [Request(terms, self._loop.create_future()) for _ in inputs], None
        if timeout is not None:
            timer = self._loop.call_later(timeout, _expire, requests)
        for index, request in enumerate(requests):
            self._admit(inputs[index], request, request)
        del xs, inputs
        results: list[T] = []
        try:
            for request in requests:
                results.append(await request.reply)
        except BaseException as error:
            self._count_failure(error, timeout)
            if isinstance(error, Exception):
                error.add_note(f"asyncpipe: for input {len(results)} of this request")
            raise
        finally:
            for request in requests:
                self._release(request)
            if timer is not None:
                timer.cancel()
        self._tally.outcomes["served"] += 1
        if requests:
            self._tally.add_result(terms.arrived, requests[0].started, perf_counter())
        return results

    def stream(
        self, x: Any, timeout: float | None = None, *, priority: float = 0
    ) -> AsyncGenerator[T, None]:
        """Each output of a request that passes through `flat_map`, in order.

        The request is made when the first output is asked for, and raises as `service(x)` does.
        `timeout` is for the whole stream. Closing or dropping the stream ends its work.

            async for token in service.stream(prompt):
                print(token, end="")
        """
        _terms(timeout, priority)  # So that a wrong argument is refused here, and not later.
        return self._stream(x, timeout, priority)

    async def _stream(
        self, x: Any, timeout: float | None, priority: float
    ) -> AsyncGenerator[T, None]:
        self._check_admission(1, priority)
        reader, timer = Reader(_terms(timeout, priority)), None
        if timeout is not None:
            timer = self._loop.call_later(timeout, self._abort, reader, _Expired())
        assert reader.root is not None
        self._admit(x, reader.root, reader)
        del x
        is_first = True
        try:
            while (part := await reader.next()) is not None and part.result is not END:
                if is_first:
                    self._tally.add_result(part.arrived, part.started, perf_counter())
                    is_first = False
                yield part.take()
        except BaseException as error:
            self._count_failure(error, timeout)
            raise
        else:
            self._tally.outcomes["served"] += 1
        finally:
            reader.close()
            self._release(reader)
            if timer is not None:
                timer.cancel()

    def call(self, x: Any, timeout: float | None = None, *, priority: float = 0) -> T:
        """Like `await service(x)`, for blocking code on any thread but that of the service's loop.

        with service:
            label = service.call(image, timeout=1.0)
        """
        self._check_running()
        if self._pid != os.getpid():
            raise PipelineError(
                "the service was started before a fork, and its threads did not come along: "
                "start it in each worker process"
            )
        if threading.get_ident() == self._loop_thread:
            raise PipelineError(
                "call() would block the loop that has to answer it: use `await service(x)`"
            )
        with self._lock:
            self._check_running()
            reply = asyncio.run_coroutine_threadsafe(
                self(x, timeout, priority=priority), self._loop
            )
        del x
        try:
            return reply.result()
        except concurrent.futures.CancelledError:
            raise _stopped(self._crash) from None
        finally:
            reply.cancel()  # After an interrupt, nobody waits for the work.
            del reply

    def _check_running(self) -> None:
        if not self._accepting:
            raise PipelineError(
                "the service is not running: call it inside `async with service:` or "
                "`with service:`"
            ) from self._crash

    def _check_admission(self, count: int, priority: float) -> None:
        self._check_running()
        if running_loop() is not self._loop:
            raise PipelineError(
                "the service runs on another event loop: start it in the server's lifespan, "
                "or use service.call(x) from a thread"
            )
        if len(self._pending) + count > self._max_pending:
            self._tally.outcomes["rejected"] += 1
            if count > self._max_pending:
                raise Overloaded(
                    f"this request has more inputs than max_pending={self._max_pending}, so it can "
                    "never be admitted: send fewer at a time"
                )
            raise Overloaded(
                f"{len(self._pending)} requests are pending already, and max_pending is "
                f"{self._max_pending}"
            )
        if priority and not self._is_ranked:
            self._is_ranked = True
            for backlog in self._backlogs:
                backlog.is_ranked = True
                backlog.changed.wake()

    def _admit(self, x: Any, ticket: ServedTicket, caller: Request | Reader) -> None:
        self._pending.add(caller)
        inbox = self._backlogs[0]
        inbox.add(x, ticket)
        inbox.changed.wake()

    def _abort(self, reader: Reader, error: BaseException) -> None:
        reader.fail(error)
        self._release(reader)

    def _release(self, caller: Request | Reader) -> None:
        self._pending.discard(caller)
        if isinstance(caller, Request):
            caller.reply.cancel()
            caller.reply = self._answered  # An idle stage may keep the ticket, but not the result.
        if not self._accepting:
            self._idle.wake()

    def _count_failure(self, error: BaseException, timeout: float | None) -> None:
        outcomes = self._tally.outcomes
        if isinstance(error, _Expired):
            outcomes["timed_out"] += 1
            raise TimeoutError(f"no result within timeout={timeout:g} seconds") from None
        has_left = isinstance(error, asyncio.CancelledError | GeneratorExit)
        outcomes["cancelled" if has_left else "failed"] += 1

    async def _reply(self, engine: Engine) -> None:
        try:
            while (chunk := await engine.pull()) is not None:
                answer(chunk.rows, chunk.tickets or [])
                del chunk
        except BaseException as error:
            self._crash = error
            if isinstance(error, asyncio.CancelledError):
                raise
        finally:
            self._accepting = False
            for caller in list(self._pending):
                if isinstance(caller, Reader):
                    self._abort(caller, _stopped(self._crash))
                else:
                    caller.fail(_stopped(self._crash))

    def stats(self) -> ServiceStats:
        """Counts, histograms and the report on the stages.

        It works before the start and after the end, and from any thread.

            print(service.stats().queue_depth)
        """
        tickets = [ticket for backlog in self._backlogs for _, ticket in backlog.entries()]
        queue_depth = sum(not ticket.abandoned for ticket in tickets)
        return self._tally.stats(len(self._pending), queue_depth, measure_service(self._engine))


def _terms(timeout: float | None, priority: float) -> Terms:
    if type(priority) is not int:
        if not isinstance(priority, Real):
            raise ArgumentTypeError(f"priority must be a number, not {priority!r}")
        if math.isnan(priority):
            raise ArgumentError("priority must be a number, not NaN")
    now = perf_counter()
    if timeout is None:
        return Terms(now, priority)
    return Terms(now, priority, now + checks.number("timeout", timeout, zero=True) / 2)


def _listed(xs: Iterable[Any], most: int) -> list[Any]:
    if type(xs) is list:
        return xs[:most]
    if isinstance(xs, str | bytes | bytearray | Mapping) or not isinstance(xs, Iterable):
        raise ArgumentTypeError(
            f"many() takes a list of inputs, not one {type(xs).__name__}: use service(x) for that"
        )
    if problem := table_problem(xs):
        raise ArgumentTypeError(problem)
    return list(islice(xs, most))


def _expire(requests: list[Request]) -> None:
    for request in requests:
        request.fail(_Expired())


def _use_stream() -> ArgumentError:
    return ArgumentError(
        "this service has a flat_map, so a request has any number of outputs: "
        "read them with `async for y in service.stream(x)`"
    )


def _stopped(crash: BaseException | None) -> PipelineError:
    error = PipelineError("the service stopped before it had answered this request")
    error.__cause__ = crash
    return error
