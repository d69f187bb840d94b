"""A stream that runs in a worker process, with the same elements and states as in this one.

This is the parent's side, for lanes and for `prefetch`; `remote_worker.py` has the protocol.
"""

import asyncio
import contextlib
import logging
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from asyncpipe.calls.job import never_skipped
from asyncpipe.calls.processes.channel import Channel, Disconnected, Kind
from asyncpipe.calls.processes.child import Child
from asyncpipe.calls.processes.failures import explain
from asyncpipe.calls.processes.pickling import Untransferable
from asyncpipe.calls.processes.pool import MOST_DEATHS, Lease, Revoked
from asyncpipe.calls.processes.shipment import Shipper
from asyncpipe.core import threads
from asyncpipe.core.chunk import Chunk, State, join, refused
from asyncpipe.core.context import Context
from asyncpipe.core.errors import StateError, WorkerError
from asyncpipe.core.node import require_resumable
from asyncpipe.core.scope import Signal
from asyncpipe.lanes.remote_reports import Absorber, Report
from asyncpipe.lanes.remote_worker import CLOSE, MESSAGES_AHEAD, STOP, Order, Shipped, serve

MOST_ELEMENTS = 2048  # In a message, since unpickling it holds the parent's GIL.
_READS_AGAIN = (
    ", which reads an iterable again from its start. Unless that gives the same elements in the "
    "same order, some are lost or doubled"
)

logger = logging.getLogger("asyncpipe")


class Work(NamedTuple):
    """What a worker is to run, and within which limits."""

    name: str  # For errors.
    shipper: Shipper
    shipped: Shipped
    memory_limit: int
    message_bytes: int
    argument: Any = None
    roomy: bool = False  # See `Lease`.
    unresumable: str = ""  # Why another worker could not go on from one of its states.


class Link:
    """One worker's stream, until `close`. Once `wait` has found elements, `take` gives them.

    A thread receives them, and wakes the loop only if that is waiting: each wake of one of our
    threads takes the GIL from the consumer.
    """

    def __init__(self, context: Context, work: Work, state: State, wanted: int) -> None:
        self.wanted = wanted  # Elements in each further message.
        self.split = context.lineage.split  # As the worker last reported it.
        self.was_replaced = False
        self._context, self._work = context, work
        self._lease = Lease(work.shipper, roomy=work.roomy)
        self._absorber = Absorber(context, work.shipped.seeds)
        self._loop = asyncio.get_running_loop()
        # For the loop alone.
        self._chunks: deque[Chunk] = deque()
        self._ready = self._taken = 0  # Elements that are here, and gone from the first chunk.
        self._has_ended = False
        self._error: BaseException | None = None
        # Between the loop and the thread, which ends the inbox with None or an exception.
        self._inbox: deque[tuple[Chunk | None, Report] | BaseException | None] = deque()
        self._arrived, self._is_awaited = Signal(), False
        self._telling = threading.RLock()
        self._channel: Channel | None = None  # While the worker listens to this stream.
        self._unused = 0  # Chunks that have arrived, and for which no other has been asked.
        # For the thread alone.
        self._position: Callable[[], State] = lambda: state
        self._received = 0
        self._deaths = 0  # Since the last chunk.
        self._singly = self._may_be_live = False
        self._stop = partial(self._tell, STOP)
        context.stop.listeners.add(self._stop)
        threads.start(self._converse)

    def ready(self) -> int:
        """How many elements can be taken now."""
        while self._inbox:
            message = self._inbox.popleft()
            if not isinstance(message, tuple):
                self._has_ended, self._error = True, message
                break
            chunk, report = message
            self._absorber.absorb(report)
            self.split = report.split
            if chunk is not None:
                self._chunks.append(chunk)
                self._ready += len(chunk.items)
        return self._ready

    async def wait(self) -> bool:
        """Until there are elements; False at the end. The worker's error is raised in its place."""
        self._is_awaited = True  # Before looking, or the thread could slip a message in unseen.
        try:
            while not self.ready() and not self._has_ended:
                await self._arrived.wait()
        finally:
            self._is_awaited = False
        if not self._ready and self._error is not None:
            error, self._error = self._error, None
            raise threads.raisable(error)
        return bool(self._ready)

    def take(self, count: int) -> Chunk:
        parts = []
        self._ready -= count
        while count:
            chunk, start = self._chunks[0], self._taken
            self._taken = min(start + count, len(chunk.items))
            count -= self._taken - start
            parts.append(chunk.cut(start, self._taken))
            if self._taken == len(chunk.items):
                self._chunks.popleft()
                self._taken = 0
                with self._telling:
                    self._unused -= 1
                    self._ask()
        return join(parts)

    def close(self) -> None:
        self._context.stop.listeners.discard(self._stop)
        self._lease.revoke()
        self._tell(CLOSE)
        self._absorber.release()
        self._chunks.clear()
        self._inbox.clear()

    def _ask(self) -> None:
        self._tell(1 if self._singly else self.wanted)

    def _tell(self, word: int) -> None:
        with self._telling, contextlib.suppress(Disconnected):
            if channel := self._channel:
                self._channel = None if word == CLOSE else channel
                channel.send(word)

    def _post(self, message: tuple[Chunk | None, Report] | BaseException | None) -> None:
        if not self._lease.is_revoked:
            self._inbox.append(message)
        if self._is_awaited:
            threads.notify(self._loop, self._arrived.wake)

    def _converse(self) -> None:
        error = None
        try:
            order = self._order()
            while (fault := self._attempt(order)) is not None:
                order = self._order_after(fault)
        except Revoked:
            pass
        except BaseException as caught:
            error = caught
        self._lease.end()  # First, so that the next stream finds this worker.
        self._post(error)

    def _order(self) -> Order:
        context, work, lineage = self._context, self._work, self._context.lineage
        return Order(
            argument=work.argument,
            state=self._position(),
            lineage=lineage._replace(split=lineage.split and lineage.split.past(self._received)),
            seeds=list(map(context.seed, work.shipped.seeds)),
            commits=context.shared.commits.copy(),
            plan=context.shared.plan,
            modes=context.shared.modes,
            notes_files=context.files_read is not None,
            log_level=logger.getEffectiveLevel(),
            memory_limit=work.memory_limit,
            message_bytes=work.message_bytes,
        )

    def _order_after(self, fault: WorkerError) -> Order:
        """For the rest of the stream. Raises the fault if that would not be exact."""
        try:
            if self._received:
                require_resumable(self._work.unresumable)
            order = self._order()
        except StateError as refusal:
            fault.add_note(f"asyncpipe: no other worker can go on from there, since {refusal}")
            raise fault from refusal
        self.was_replaced = self._received > 0
        if self._deaths:
            caveat = _READS_AGAIN if self._received and self._may_be_live else ""
            logger.warning("%s; it goes on from its last element on another%s", fault, caveat)
        return order

    def _attempt(self, order: Order) -> WorkerError | None:
        """Run the rest of the stream, or give the reason why it has to be taken up again."""
        name = self._work.name
        try:
            self._listen(self._child(), order)
            return None
        except Disconnected:
            error = WorkerError(f"{name} killed its worker ({self._lease.reap()})")
            self._deaths += 1
            is_final = self._deaths == MOST_DEATHS
        except Untransferable as fault:
            error = explain(fault, f"an element of {name}")
            # Singly, the elements before the culprit still arrive.
            is_final, self._singly = self._singly, True
        if is_final:
            raise error
        return error

    def _child(self) -> Child:
        try:
            return self._lease.child(self._work.shipped)
        except WorkerError as error:  # No other lane would get a worker with this function either.
            never_skipped(error)
            raise

    def _listen(self, child: Child, order: Order) -> None:
        channel = child.channel
        channel.send((serve, order))
        child.answer()
        try:
            self._begin(channel)
            while channel.kind == Kind.PARTIAL:
                message = child.answer()
                if message:
                    self._note(*message)
                    self._post(message)
                del message
        finally:
            self._tell(CLOSE)
            while channel.kind == Kind.PARTIAL:
                with contextlib.suppress(Untransferable):
                    channel.receive()

    def _note(self, chunk: Chunk | None, report: Report) -> None:
        if chunk is None:
            return
        self._position, self._deaths = partial(chunk.after, len(chunk.items) - 1), 0
        self._received += len(chunk.items)
        self._may_be_live = report.traits.may_be_live
        split = report.split
        if split and split.worker + (self._received - 1) * split.workers >= split.last_turn:
            self._position = partial(refused, "its last batch was cut short", 0)
        with self._telling:
            self._unused += 1

    def _begin(self, channel: Channel) -> None:
        with self._telling:
            self._channel = channel
            if self._lease.is_revoked:
                self._tell(CLOSE)
            if self._context.stop.requested:
                self._tell(STOP)
            for _ in range(MESSAGES_AHEAD - self._unused):
                self._ask()
