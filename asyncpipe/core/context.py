"""What a stage is given when it opens, and the wrapper that meters, stops and closes every one."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine, Hashable, Iterator
from functools import partial
from time import perf_counter
from typing import Any, TypeVar

from asyncpipe.core.blocks import Columnar
from asyncpipe.core.chunk import Chunk, State, Stream, in_rows, refused
from asyncpipe.core.history import FileLog
from asyncpipe.core.lineage import Lineage as Lineage
from asyncpipe.core.memory import Budget, Hold
from asyncpipe.core.meter import Meter
from asyncpipe.core.modes import Modes
from asyncpipe.core.node import Node, cannot_replay
from asyncpipe.core.randomness import Seed, derive
from asyncpipe.core.scope import Scope
from asyncpipe.core.stopping import Status, Stop, Stopped, cut_short
from asyncpipe.core.traits import Needs

T = TypeVar("T")
Planner = Callable[[Node, Needs], Node]
# Opens a stream that raises `Stopped`: a node's `open_ahead`, or an earlier part of the same stage.
Input = Callable[["Context", State], Stream]

_TIME_SLICE = 0.002
_BYTES_A_PASS = 192 << 10
_SMALLEST_BLOCK = 16 << 10


class Shared:
    """What all stages of a run have in common."""

    def __init__(self, memory_limit: int, plan: Planner = lambda node, needs: node) -> None:
        self.budget = Budget(memory_limit)
        self.plan = plan  # For the pipelines of lanes, which exist only once the run has begun.
        self.seeds: dict[Seed, int] = {}
        self.commits: dict[str, str] = {}  # That each data set on the Hub is read at.
        self.devices: dict[Any, Any] = {}  # For each GPU, how the consumer uses it.
        self.modes: Modes | None = None
        self.learned: dict[tuple[Meter, type], Any] = {}
        self.run_scope = RunScope()
        self.slice_ends = 0.0
        self._parsed = 0  # Bytes, in this pass of the loop.

    async def share_loop(self) -> None:
        """Call once `perf_counter()` has passed `slice_ends`, to let the caller's tasks run."""
        await asyncio.sleep(0)
        self.slice_ends = perf_counter() + _TIME_SLICE

    async def wait_to_parse(self, size: int) -> None:
        """Lanes would otherwise parse a block each, back to back, while their sockets fill up."""
        while self._parsed > _BYTES_A_PASS:
            await asyncio.sleep(0)
        if not self._parsed:
            asyncio.get_running_loop().call_soon(setattr, self, "_parsed", 0)
        self._parsed += size


class RunScope(Scope):
    """Holds what outlasts the rounds of a repeat: for a whole run, or a whole lane."""

    __slots__ = ("_kept",)

    def __init__(self) -> None:
        super().__init__()
        self._kept: dict[Hashable, Any] = {}

    def keep(self, key: Hashable, make: Callable[[], T]) -> T:
        """The one object under `key`. Its `close`, plain or async, is called at the end."""
        if key not in self._kept:
            self._kept[key] = make()
            self.defer(self._kept[key].close)
        kept: T = self._kept[key]
        return kept


class Context:
    files_read: FileLog | None = None  # Set by a stage that needs to know what feeds it.
    tap: Callable[[Stream], Stream] | None = None  # Is put around this stage's own inputs.
    lanes = 1  # How many of its kind may be open at once, and so share the memory.

    def __init__(self, shared: Shared, lineage: Lineage, meter: Meter, stop: Stop) -> None:
        self.shared = shared
        self.lineage = lineage
        self.meter = meter
        self.stop = stop
        self.status = Status()
        self.run_scope = shared.run_scope
        self.scope: Scope = shared.run_scope

    def replace(self, **changes: Any) -> Context:
        copy = object.__new__(Context)
        copy.__dict__ = self.__dict__ | changes
        return copy

    def descend(self, **changes: Any) -> Context:
        """The same context with another lineage, in which to open an input."""
        return self.replace(lineage=self.lineage._replace(**changes))

    def open(self, node: Node, state: State, slot: int = 0) -> Stream:
        """The stream of an input. It is closed with this stage, if it has not ended before.

        At `stop()`, an input that can be read again ends this stage where it stands, so its state
        stays exact. One that may be live just ends, so that the stage gives what it still holds,
        and the state is refused from there on.
        """
        return self._open(node, state, slot, ends_at_stop=True)

    def open_ahead(self, node: Node, state: State, slot: int = 0, *, lane: bool = False) -> Stream:
        """For a stage that reads ahead: `Stopped` is raised in its place, as an error is."""
        return self._open(node, state, slot, lane=lane)

    def _open(
        self, node: Node, state: State, slot: int, *, lane: bool = False, ends_at_stop: bool = False
    ) -> Stream:
        if ends_at_stop and self.status.draining:
            raise Stopped
        key, scope = object(), RunScope() if lane else Scope()
        context = self.replace(
            scope=scope,
            run_scope=scope if lane else self.run_scope,
            meter=self.meter.child(slot, node.name, node.kind),
            status=Status(node, self.status),
            tap=None,
        )
        disown = partial(self.scope.streams.pop, key, None)
        stream = self.scope.streams[key] = _supervise(node, context, state, disown, ends_at_stop)
        if self.tap is not None and not lane:
            stream = self.scope.streams[object()] = self.tap(stream)
        return stream

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        return self.scope.spawn(work)

    def on_stop(self, listener: Callable[[], object]) -> None:
        """Call it on the loop if `stop()` comes while this stage is open."""
        self.stop.listeners.add(listener)
        self.scope.defer(partial(self.stop.listeners.discard, listener))

    def hold(self) -> Hold:
        """A share of the memory budget, given back when this stage ends."""
        hold = Hold(self.shared.budget, self.meter)
        self.scope.defer(partial(hold.set, 0))
        return hold

    def block_size(self, most: int) -> int:
        """Bytes to read or inflate at once. Each open lane holds several such blocks."""
        return min(most, max(_SMALLEST_BLOCK, self.shared.budget.limit // (16 * self.lanes)))

    def learned(self, kind: type[T]) -> T:
        """The one `kind()` that all lanes and rounds of this stage share, for what they measure."""
        key, learned = (self.meter, kind), self.shared.learned
        found: T = learned[key] if key in learned else learned.setdefault(key, kind())
        return found

    def seed(self, seed: Seed) -> int:
        return self.shared.seeds.get(seed, self.lineage.lane_seed if seed.drawn else seed.value)

    def random_key(self, node: Node, *, varies: bool = True) -> int:
        """The key of a random stage. With `varies=False` it is the same in every pass and lane."""
        assert node.seed is not None
        lineage, traits = self.lineage, node.traits
        when = (lineage.epoch, lineage.path, lineage.dealt) if varies else ()
        return derive(self.seed(node.seed), traits.random_stages, traits.shards, when)


async def _supervise(
    node: Node, context: Context, state: State, disown: Callable[[], object], ends_at_stop: bool
) -> Stream:
    meter, shared, scope, status = context.meter, context.shared, context.scope, context.status
    refusal = None
    if context.lineage.replayed and node.traits.unordered:
        refusal = partial(refused, cannot_replay("a later stage", node.traits.unordered))
    meter.open += 1
    pieces: Iterator[Chunk] | None = None  # Of a chunk of columns, for a stage that needs rows.
    needs_rows = not node.needs.columns
    try:
        stream = scope.streams[node] = node.resume(context, state)
        while True:
            meter.pull_clock -= perf_counter()
            meter.pulls_open += 1
            try:
                if pieces is None or (chunk := next(pieces, None)) is None:
                    chunk = await stream.__anext__()
                elif not status.may_be_live:
                    context.stop.check()
                items = chunk.items
                if type(items) is not list and needs_rows and isinstance(items, Columnar):
                    if not (items.awaits_rows and node.needs.late_rows):
                        chunk = next(pieces := in_rows(chunk))
                    items = chunk.items
            except StopAsyncIteration:
                chunk = None
            finally:
                now = perf_counter()
                meter.pull_clock += now
                meter.pulls_open -= 1
            if now > shared.slice_ends:
                await shared.share_loop()
            if chunk is None:
                break
            meter.elements += len(items)
            if status.draining or refusal:
                chunk = chunk._replace(after=refusal or cut_short(node.kind))
            yield chunk
            del chunk, items  # A large batch should not live on while the next one is made.
        if status.draining:
            raise Stopped
    except Stopped:
        if not (ends_at_stop and status.consumer and status.consumer.drain()):
            raise
    finally:
        meter.open -= not context.stop.requested
        disown()
        await scope.close()
