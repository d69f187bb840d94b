"""A lane that runs in a worker process, with the same elements and states as in this one.

The worker sends `(chunk, progress)` a few messages ahead, then a final message or an exception.
The parent sends `_MORE` for each chunk that it has used, `_STOP` perhaps, and `_CLOSE` last.
"""

import asyncio
import contextlib
import inspect
import logging
import reprlib
import threading
from collections.abc import Callable, Iterator
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

from asyncpipe.calls.processes.channel import Channel, Disconnected, Kind
from asyncpipe.calls.processes.child import Child
from asyncpipe.calls.processes.failures import RemoteError, explain
from asyncpipe.calls.processes.pickling import Untransferable
from asyncpipe.calls.processes.pool import MOST_DEATHS, Lease, Revoked
from asyncpipe.calls.processes.shipment import Shipper
from asyncpipe.calls.processes.worker import Session
from asyncpipe.core import threads
from asyncpipe.core.buffer import Buffer
from asyncpipe.core.chunk import State, Stream
from asyncpipe.core.context import Context, Lineage, Planner
from asyncpipe.core.engine import Engine
from asyncpipe.core.errors import StateError, WorkerError
from asyncpipe.core.history import FileLog
from asyncpipe.core.memory import weigh_all
from asyncpipe.core.meter import Meter
from asyncpipe.core.modes import Modes
from asyncpipe.core.node import Node
from asyncpipe.core.stopping import Stopped
from asyncpipe.core.traits import Needs, Traits
from asyncpipe.lanes.opening import open_lane
from asyncpipe.tuning.controller import Tuning

_MORE, _STOP, _CLOSE = range(3)
_MESSAGES_AHEAD = 2
# Unpickling a message holds the parent's GIL, so it may be neither tiny nor huge.
_FEW_ELEMENTS, _MOST_ELEMENTS = 256, 2048
_FEW_BYTES, _MOST_BYTES = 1 << 20, 4 << 20
_LINGER_SECONDS = 0.004
_MOST_MEMORY = 32 << 20
_COUNTS = ("elements", "skipped", "retries", "busy_seconds", "cpu_seconds")

logger = logging.getLogger("asyncpipe")


class _Order(NamedTuple):
    element: Any
    state: State
    lineage: Lineage
    plan: Planner
    modes: Modes | None
    memory_limit: int
    notes_files: bool
    most_elements: int = _MOST_ELEMENTS


class _Shipping:
    shipper: Shipper | None = None  # One for all lanes, so that the function is pickled once.


class RemoteLane:
    """The lane of `fn(element)`. It has a worker to itself while it is open."""

    def __init__(self, fn: Callable[[Any], Any], element: Any, owner: Tuning) -> None:
        self._fn, self._element, self._owner = fn, element, owner

    async def run(self, context: Context, state: State) -> Stream:
        context.meter.placement = "process"
        memory = min(context.shared.budget.limit // 8 + 1, _MOST_MEMORY)
        order = _Order(
            self._element, state, context.lineage, context.shared.plan, context.shared.modes,
            memory, context.files_read is not None,
        )  # fmt: skip
        shipping = context.learned(_Shipping)
        shipper = shipping.shipper = shipping.shipper or Shipper(self._owner)
        link = _Link(context, Lease(shipper), self._fn, order)
        stop = partial(link.tell, _STOP)
        context.stop.listeners.add(stop)
        try:
            threads.start(link.converse)
            while isinstance(message := await link.inbox.get(), tuple):
                chunk, (totals, files, traits) = message
                context.status.learn(traits)
                _add_totals(context.meter, totals)
                if context.files_read is not None:
                    for file, version in files:
                        context.files_read[file] = version
                if chunk is not None:
                    link.tell(_MORE)
                    yield chunk
                del chunk, message
            if message is not None:
                raise threads.raisable(message)
        finally:
            context.stop.listeners.discard(stop)
            link.close()


class _Link:
    """The parent's side. A thread fills `inbox`, and ends it with None or an exception."""

    def __init__(
        self, context: Context, lease: Lease, fn: Callable[[Any], Any], order: _Order
    ) -> None:
        self.inbox: asyncio.Queue[Any] = asyncio.Queue()
        self._post = partial(threads.notify, asyncio.get_running_loop(), self.inbox.put_nowait)
        self._lease = lease
        self._stop = context.stop
        self._fn, self._order = fn, order
        self._position: Callable[[], State] = lambda: order.state
        self._deaths = 0  # Since the last chunk.
        self._channel: Channel | None = None  # While the worker listens to this lane.
        self._telling = threading.Lock()

    def tell(self, word: int) -> None:
        with self._telling, contextlib.suppress(Disconnected):
            if channel := self._channel:
                self._channel = None if word == _CLOSE else channel
                channel.send(word)

    def close(self) -> None:
        self._lease.revoke()
        self.tell(_CLOSE)

    def converse(self) -> None:
        error = None
        try:
            while not self._attempt():
                pass
        except Revoked:
            pass
        except BaseException as caught:
            error = caught
        self._lease.end()  # First, so that the next lane finds this worker.
        self._post(error)

    def _attempt(self) -> bool:
        """Run the rest of the lane, or say that it has to be taken up again."""
        order, name = self._order, reprlib.repr(self._order.element)
        try:
            self._listen(self._lease.child(self._fn))
            return True
        except Disconnected:
            ending = self._lease.reap()
            self._deaths += 1
            error = WorkerError(f"the lane of {name} killed its worker ({ending})")
            is_final = self._deaths == MOST_DEATHS
        except Untransferable as fault:
            error = explain(fault, f"{name}, or an element of its lane,")
            # Singly, the elements before the culprit still arrive.
            is_final, order = order.most_elements == 1, order._replace(most_elements=1)
        if is_final:
            raise error
        try:
            self._order = order._replace(state=self._position())
        except StateError as refusal:
            raise error from refusal
        if self._deaths:
            logger.warning("%s; it goes on from its last element on another", error)
        return False

    def _listen(self, child: Child) -> None:
        channel = child.channel
        channel.send((_serve, self._order))
        child.answer()
        self._channel = channel
        try:
            if self._stop.requested:
                self.tell(_STOP)
            self.tell(_CLOSE if self._lease.is_revoked else _MORE)
            while channel.kind == Kind.PARTIAL:
                message = child.answer()
                if message and (chunk := message[0]):
                    self._position, self._deaths = partial(chunk.after, len(chunk.items) - 1), 0
                if message:
                    self._post(message)
                message = chunk = None
        finally:
            self.tell(_CLOSE)
            while channel.kind == Kind.PARTIAL:
                with contextlib.suppress(Untransferable):
                    channel.receive()


def _serve(session: Session, order: _Order) -> None:
    """The worker's side."""
    channel, credit = session.channel, threading.Semaphore(_MESSAGES_AHEAD - 1)
    node = _Merged(session.fn, order)
    engine = Engine(node, order.state, order.lineage, order.plan, order.memory_limit)
    engine.shared.modes = order.modes
    engine.context.files_read = FileLog() if order.notes_files else None
    progress = _Progress(engine.context, engine.meter.child(0, node.name, node.kind))
    channel.send(None, Kind.PARTIAL)
    listening = threads.POOL.submit(_obey, channel, engine, credit)
    try:
        try:
            while (chunk := engine.pull_blocking()) is not None:
                credit.acquire()
                channel.send((chunk, progress.news()), Kind.PARTIAL)
                del chunk
            if engine.stopped:
                raise Stopped
        finally:
            engine.cancel()
            engine.wait_closed()
            channel.send((None, progress.news()), Kind.PARTIAL)
    except Untransferable as fault:
        channel.send(RemoteError(fault.__cause__ or fault), Kind.UNREADABLE)
    except BaseException as error:
        channel.send(RemoteError(error), Kind.FAILED)
    else:
        channel.send(None)
    listening.result()


def _obey(channel: Channel, engine: Engine, credit: threading.Semaphore) -> None:
    try:
        while (word := channel.receive()) != _CLOSE:
            if word == _MORE:
                credit.release()
            else:
                engine.stop()
    finally:
        engine.cancel()
        credit.release(_MESSAGES_AHEAD)


class _Merged(Node):
    """The lane, read ahead and cut into chunks that are each worth a message."""

    kind = "lane"

    def __init__(self, fn: Callable[[Any], Any], order: _Order) -> None:
        super().__init__()
        self.declare(makes_calls=True)
        self.declare_buffer()
        self._fn, self._order = fn, order

    async def run(self, context: Context, state: State) -> Stream:
        modes, fn = context.shared.modes, self._fn
        result = await threads.off_loop(
            partial(modes.call, fn) if modes else fn, self._order.element
        )
        if inspect.iscoroutine(result):
            result = await result
        buffer = Buffer(context, open_lane(context, result, state, Needs()), _MOST_ELEMENTS)
        while (chunk := await buffer.get()) is not None:
            count, weight = len(chunk.items), weigh_all(chunk.items)
            size = max(1, min(self._order.most_elements, count * _MOST_BYTES // weight))
            for start in range(0, count, size):
                yield chunk.cut(start, start + size)
            del chunk
            if count < _FEW_ELEMENTS and weight < _FEW_BYTES and not buffer.ended:
                await asyncio.sleep(_LINGER_SECONDS)


# A meter by its `Meter.child` arguments from the top, with what to add to its clock and `_COUNTS`.
_Totals = dict[tuple[tuple[int, str, str], ...], list[float]]


class _Progress:
    """What the lane's meters have counted, and which files it has opened, since the last report."""

    def __init__(self, context: Context, top: Meter) -> None:
        self._context, self._top = context, top
        self._totals: _Totals = {}
        self._files: dict[Any, str] = {}

    def news(self) -> tuple[_Totals, list[tuple[Any, str]], Traits]:
        old_totals, self._totals = self._totals, dict(_totals(self._top, ()))
        old_files, self._files = self._files, (self._context.files_read or {}).copy()
        totals = {
            path: [a - b for a, b in zip(now, old_totals.get(path, [0] * len(now)), strict=True)]
            for path, now in self._totals.items()
        }
        files = list(self._files.items() - old_files.items())
        return totals, files, self._context.status.as_traits()


def _totals(meter: Meter, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], list[float]]]:
    for (slot, name), child in list(meter.children.items()):
        below = (*path, (slot, name, child.kind))
        yield below, [child.waited_on(perf_counter()), *(getattr(child, n) for n in _COUNTS)]
        yield from _totals(child, below)


def _add_totals(top: Meter, totals: _Totals) -> None:
    for path, amounts in totals.items():
        meter = top
        for step in path:
            meter = meter.child(*step)
        for name, amount in zip(("pull_clock", *_COUNTS), amounts, strict=True):
            setattr(meter, name, getattr(meter, name) + amount)
