"""The worker's side of a stream that runs in another process; `remote.py` is the parent's.

The parent sends an `Order`. Then it asks for each message by sending how many elements it would
like, perhaps sends `STOP`, and sends `CLOSE` last. The worker answers each request with
`(chunk, report)`, and ends with `(None, report)` and then None or an exception.
"""

import asyncio
import queue
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from asyncpipe.calls.processes.arena import Outbox
from asyncpipe.calls.processes.channel import Channel, Kind
from asyncpipe.calls.processes.failures import RemoteError
from asyncpipe.calls.processes.pickling import Untransferable, dumps, loads
from asyncpipe.calls.processes.worker import Session
from asyncpipe.core import threads
from asyncpipe.core.arrays import ArrayPool
from asyncpipe.core.buffer import Buffer
from asyncpipe.core.chunk import After, Chunk, State, Stream
from asyncpipe.core.context import Context, Lineage, Planner
from asyncpipe.core.engine import Engine
from asyncpipe.core.history import FileLog
from asyncpipe.core.memory import weigh_all
from asyncpipe.core.modes import Modes
from asyncpipe.core.node import Node
from asyncpipe.core.randomness import Seed
from asyncpipe.core.stopping import Stopped
from asyncpipe.lanes.remote_reports import Reporter

STOP, CLOSE = -1, 0
MESSAGES_AHEAD = 2
# A message costs the parent the same few wakes however little it holds.
_FEW_ELEMENTS, _FEW_BYTES = 256, 1 << 20
_LINGER_SECONDS = 0.004


class Shipped(NamedTuple):
    """What a worker keeps from one stream to the next."""

    # Given the context, the state and `Order.argument`.
    open: Callable[[Context, State, Any], Stream]
    seeds: tuple[Seed, ...] = ()


class Order(NamedTuple):
    argument: Any
    state: State
    lineage: Lineage
    seeds: list[int]  # The values of `Shipped.seeds` in this run.
    commits: dict[str, str]
    plan: Planner
    modes: Modes | None
    notes_files: bool
    log_level: int
    memory_limit: int
    message_bytes: int


def serve(session: Session, order: Order) -> None:
    channel, shipped = session.channel, session.fn
    node = _Messages(shipped, order)
    engine = Engine(node, order.state, order.lineage, order.plan, order.memory_limit)
    engine.shared.modes, engine.shared.commits = order.modes, order.commits
    engine.shared.seeds = dict(zip(shipped.seeds, order.seeds, strict=True))
    engine.shared.run_scope.keep(_Arrays, partial(_Arrays, channel.outbox))
    engine.context.files_read = FileLog() if order.notes_files else None
    top = engine.meter.child(0, node.name, node.kind)
    requests: queue.SimpleQueue[int] = queue.SimpleQueue()
    channel.send(None, Kind.PARTIAL)
    listening = threads.POOL.submit(_listen, channel, engine, requests)
    try:
        with Reporter(engine.context, top, shipped.seeds, order.log_level) as reporter:
            _answer(channel, engine, node, requests, reporter)
    except Untransferable as fault:
        channel.send(RemoteError(fault.__cause__ or fault), Kind.UNREADABLE)
    except BaseException as error:
        channel.send(RemoteError(error), Kind.FAILED)
    else:
        channel.send(None)
    listening.result()


def _answer(
    channel: Channel,
    engine: Engine,
    node: "_Messages",
    requests: queue.SimpleQueue[int],
    reporter: Reporter,
) -> None:
    try:
        while (wanted := requests.get()) != CLOSE:
            node.wanted = wanted
            if (chunk := engine.pull_blocking()) is None:
                break
            chunk = Chunk(chunk.items, _PickledAfter(dumps(chunk.after, reply=True)))
            channel.send((chunk, reporter.report()), Kind.PARTIAL)
            del chunk
        if engine.stopped:
            raise Stopped
    finally:
        engine.cancel()
        engine.wait_closed()
        channel.send((None, reporter.report()), Kind.PARTIAL)


def _listen(channel: Channel, engine: Engine, requests: queue.SimpleQueue[int]) -> None:
    try:
        while (word := channel.receive()) != CLOSE:
            if word == STOP:
                engine.stop()
            else:
                requests.put(word)
    finally:
        engine.cancel()
        requests.put(CLOSE)


class _PickledAfter:
    """A position is many small objects, which the parent need build only for a checkpoint."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._after: After | None = None

    def __call__(self, index: int) -> State:
        self._after = self._after or loads(self._data)
        return self._after(index)

    def __reduce__(self) -> tuple[Any, ...]:
        return _PickledAfter, (self._data,)


class _Messages(Node):
    """The stream, read ahead and cut into chunks of about `wanted` elements."""

    kind = "messages"
    bounded = True  # So a chunk is made only once the parent asks, and has all that is ready.
    wanted = 1

    def __init__(self, shipped: Shipped, order: Order) -> None:
        super().__init__()
        self.declare(makes_calls=True)
        self.declare_buffer()
        self._shipped, self._order = shipped, order

    async def run(self, context: Context, state: State) -> Stream:
        most_bytes = self._order.message_bytes
        stream = self._shipped.open(context, state, self._order.argument)
        buffer = Buffer(context, stream, MESSAGES_AHEAD * self.wanted, most_bytes=most_bytes)
        while (chunk := await buffer.get()) is not None:
            count, weight = len(chunk.items), weigh_all(chunk.items)
            start, fitting = 0, max(1, count * most_bytes // max(1, weight))
            while start < count:
                if start and not context.status.may_be_live:
                    context.stop.check()
                size = min(self.wanted, fitting)
                # A short rest goes along, rather than take a message of its own.
                stop = start + size if count - start >= 2 * size else count
                yield chunk.cut(start, stop)
                start = stop
            del chunk
            buffer.resize(MESSAGES_AHEAD * self.wanted)
            is_small = count < min(_FEW_ELEMENTS, self.wanted) and weight < _FEW_BYTES
            if is_small and not buffer.ended:
                await asyncio.sleep(_LINGER_SECONDS)


def shared_allocator(context: Context) -> Callable[..., Any]:
    """A `Needs.allocator` for the last stage in a worker: its arrays cross without a copy."""
    return context.shared.run_scope.keep(_Arrays, _Arrays).empty


class _Arrays(ArrayPool):
    """Arrays in the memory that is shared with the parent, while there is room in it."""

    def __init__(self, outbox: Outbox | None = None) -> None:
        super().__init__()
        self._outbox = outbox

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Any:
        array = self._outbox.empty(shape, dtype) if self._outbox else None
        return super().empty(shape, dtype) if array is None else array
