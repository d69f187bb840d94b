"""A pipeline that callers await, one request each."""

from __future__ import annotations

import asyncio
import contextvars
import dataclasses
from collections import Counter, deque
from time import perf_counter
from types import TracebackType
from typing import Any, Generic, Self, TypeVar

from asyncpipe.core import checks
from asyncpipe.core.engine import Engine
from asyncpipe.core.errors import Overloaded, PipelineError
from asyncpipe.core.node import Node
from asyncpipe.core.scope import Signal
from asyncpipe.plan import checkpoints
from asyncpipe.plan.planner import plan, plan_service
from asyncpipe.serving.batching import Line, ServedBatch
from asyncpipe.serving.requests import Backlog, ServedRequests
from asyncpipe.serving.variants import check_servable
from asyncpipe.tuning.report import Stats, measure

T = TypeVar("T", covariant=True)

_LATENCIES_KEPT = 4096


@dataclasses.dataclass(frozen=True)
class ServiceStats:
    """Counts are totals since the service started; latencies, in seconds, are of recent results."""

    pending: int  # Accepted and not yet answered.
    queue_depth: int  # Of those, the ones that wait for a stage or a batch to take them.
    served: int
    failed: int
    timed_out: int
    cancelled: int
    rejected: int
    batch_sizes: dict[int, int]  # How many batches had each size.
    latency: dict[str, float]  # "p50", "p90" and "p99".
    pipeline: Stats

    def as_dict(self) -> dict[str, Any]:
        return {**vars(self), "pipeline": self.pipeline.as_dict()}


class _Request:
    """The ticket of one caller."""

    __slots__ = ("_late_at", "reply", "variables", "worked_on")

    def __init__(self, reply: asyncio.Future[Any], late_at: float | None) -> None:
        self.reply = reply
        self._late_at = late_at
        self.worked_on = False
        self.variables = contextvars.copy_context()

    @property
    def abandoned(self) -> bool:
        return self.reply.done()

    @property
    def late(self) -> bool:
        return self._late_at is not None and perf_counter() > self._late_at

    def fail(self, error: BaseException) -> None:
        if not self.reply.done():
            self.reply.set_exception(error)


class _Expired(TimeoutError):
    """The caller's own deadline, as opposed to a TimeoutError from a stage."""


class Service(Generic[T]):
    """Start it with `async with`, then `await service(x)` from any task on that loop.

    Leaving the block refuses new requests and waits for the accepted ones.
    """

    def __init__(self, node: Node, max_pending: int) -> None:
        self._node, self._max_pending = node, max_pending
        check_servable(node)
        self._accepting = False
        self._engine: Engine | None = None
        self._replies: asyncio.Task[None] | None = None
        self._crash: BaseException | None = None
        self._pending: set[_Request] = set()
        self._idle = Signal()
        self._inbox = Backlog()
        self._lines: list[Line] = []
        self._counts: Counter[str] = Counter()
        self._latencies: deque[float] = deque(maxlen=_LATENCIES_KEPT)

    async def __aenter__(self) -> Self:
        if self._replies is not None:
            raise PipelineError("this service is running already")
        [start], root = checkpoints.begin(self._node, None, None), plan_service(self._node)
        engine = Engine(root, None, start.lineage, plan)
        engine.shared.seeds = start.seeds
        [self._inbox] = [node.inbox for node in root.walk() if isinstance(node, ServedRequests)]
        self._lines = [node.line for node in root.walk() if isinstance(node, ServedBatch)]
        self._loop = asyncio.get_running_loop()
        self._answered: asyncio.Future[Any] = self._loop.create_future()
        self._answered.set_result(None)
        engine.start(self._loop)
        self._engine, self._crash, self._accepting = engine, None, True
        self._replies = asyncio.create_task(self._reply(engine), name="asyncpipe")
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        assert self._engine is not None and self._replies is not None
        self._accepting = False
        try:
            while self._pending:
                await self._idle.wait()
        finally:
            replies, self._replies = self._replies, None
            await self._engine.aclose()
            await replies

    async def __call__(self, x: Any, timeout: float | None = None) -> T:
        """The result for `x`, or its exception. Raises Overloaded at once if the service is full,
        and TimeoutError after `timeout` seconds."""
        if not self._accepting:
            raise PipelineError(
                "the service is not running: call it inside `async with service:`"
            ) from self._crash
        loop = self._loop
        if asyncio.get_running_loop() is not loop:
            raise PipelineError(
                "the service runs on another event loop: start it in the server's lifespan, "
                "or call it through asyncio.run_coroutine_threadsafe"
            )
        if len(self._pending) >= self._max_pending:
            self._counts["rejected"] += 1
            raise Overloaded(f"{self._max_pending} requests are pending already")
        began, timer = perf_counter(), None
        if timeout is None:
            request = _Request(loop.create_future(), None)
        else:
            timeout = checks.number("timeout", timeout, zero=True)
            request = _Request(loop.create_future(), began + timeout / 2)
            timer = loop.call_later(timeout, request.fail, _Expired())
        self._admit(x, request)
        del x
        outcome = "failed"
        try:
            result: T = await request.reply
            outcome = "served"
            self._latencies.append(perf_counter() - began)
            return result
        except _Expired:
            outcome = "timed_out"
            raise TimeoutError(f"no result within timeout={timeout:g} seconds") from None
        except asyncio.CancelledError:
            outcome = "cancelled"
            raise
        finally:
            self._counts[outcome] += 1
            self._pending.discard(request)
            request.reply = self._answered  # An idle stage may keep the ticket, but not the result.
            if timer is not None:
                timer.cancel()
            if not self._accepting:
                self._idle.wake()

    def _admit(self, x: Any, request: _Request) -> None:
        inbox = self._inbox
        if len(inbox.waiting) >= 2 * self._max_pending:  # The stages are stuck, and callers left.
            inbox.purge()
        self._pending.add(request)
        inbox.waiting.append((x, request))
        inbox.changed.wake()

    async def _reply(self, engine: Engine) -> None:
        try:
            while (chunk := await engine.pull()) is not None:
                for result, request in zip(chunk.items, chunk.tickets or (), strict=True):
                    if not request.reply.done():
                        request.reply.set_result(result)
                del chunk, result, request
        except BaseException as error:
            self._crash = error
            if isinstance(error, asyncio.CancelledError):
                raise
        finally:
            self._accepting = False
            for request in self._pending:
                stopped = PipelineError("the service stopped before it had answered this request")
                stopped.__cause__ = self._crash
                request.fail(stopped)

    def stats(self) -> ServiceStats:
        if self._engine is None:
            raise PipelineError("the service has not been started: use `async with service:`")
        latencies = sorted(self._latencies) or [0.0]
        queues = [self._inbox.waiting, *(line.waiting for line in self._lines)]
        outcomes = ("served", "failed", "timed_out", "cancelled", "rejected")
        return ServiceStats(
            pending=len(self._pending),
            queue_depth=sum(not ticket.abandoned for queue in queues for _, ticket in list(queue)),
            batch_sizes=dict(sorted(sum((line.sizes for line in self._lines), Counter()).items())),
            latency={f"p{p}": latencies[len(latencies) * p // 100] for p in (50, 90, 99)},
            pipeline=measure(self._engine),
            **{outcome: self._counts[outcome] for outcome in outcomes},
        )
