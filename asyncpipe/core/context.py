"""What a stage is given when it opens, and the wrapper that meters and closes every stage."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine, Hashable
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

from asyncpipe.core.chunk import Chunk, State, Stream, refused
from asyncpipe.core.memory import Budget, Hold
from asyncpipe.core.meter import Meter
from asyncpipe.core.node import Node
from asyncpipe.core.randomness import Seed, derive
from asyncpipe.core.scope import Scope, Stop

T = TypeVar("T")

_TURN_SECONDS = 0.002
_BYTES_A_PASS = 192 << 10


class Lineage(NamedTuple):
    """What the stages downstream have decided for this one. It travels with a lane to a process."""

    epoch: int = 0
    numbered: bool = False  # The epoch was given, so all ranks have the same.
    path: tuple[Any, ...] = ()  # The rounds of repeats, and the lanes, that lead here.
    lane_seed: int = 0  # Stands in for the seeds that the stages of a lane were not given.
    rounds: float = 0  # How often the repeats downstream will open this; 0 without one.
    before_shard: bool = False
    replayed: bool = False  # A stage downstream resumes by reading this one's output again.
    dealt: int = 0  # Elements that an earlier set of ranks consumed in this epoch.


class Shared:
    """What all stages of a run have in common."""

    def __init__(self, memory_limit: int, *, serving: bool = False) -> None:
        self.budget = Budget(memory_limit)
        self.serving = serving
        self.seeds: dict[Seed, int] = {}
        self.bound: dict[Node, Any] = {}
        self.home = Home()
        self.turn_ends = 0.0
        self._parsed = 0  # Bytes, in this pass of the loop.

    async def share_loop(self) -> None:
        """Call once `perf_counter()` has passed `turn_ends`, to let the caller's tasks run."""
        await asyncio.sleep(0)
        self.turn_ends = perf_counter() + _TURN_SECONDS

    async def turn_to_parse(self, size: int) -> None:
        """Lanes would otherwise parse a block each, back to back, while their sockets fill up."""
        while self._parsed > _BYTES_A_PASS:
            await asyncio.sleep(0)
        if not self._parsed:
            asyncio.get_running_loop().call_soon(setattr, self, "_parsed", 0)
        self._parsed += size


class Home(Scope):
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
    # Set by a stage for its direct input alone: makes the host arrays of a batch, as np.empty does.
    allocate: Callable[..., Any] | None = None
    # Set by a batch for its direct input alone: how many elements will be stacked at a time.
    batch = 0
    # Set by a disk cache for all that feeds it: readers add each file they open, with its version.
    files_read: dict[Any, str] | None = None

    def __init__(self, shared: Shared, lineage: Lineage, meter: Meter, stop: Stop) -> None:
        self.shared = shared
        self.lineage = lineage
        self.meter = meter
        self.stop = stop
        self.home = shared.home
        self.scope: Scope = shared.home

    def replace(self, **changes: Any) -> Context:
        copy = object.__new__(Context)
        copy.__dict__ = self.__dict__ | changes
        return copy

    def descend(self, **changes: Any) -> Context:
        """The same context with another lineage, in which to open an input."""
        return self.replace(lineage=self.lineage._replace(**changes))

    def open(
        self,
        node: Node,
        state: State,
        slot: int = 0,
        *,
        allocate: Callable[..., Any] | None = None,
        batch: int = 0,
        lane: bool = False,
    ) -> Stream:
        """The stream of an input. It is closed with this stage, if it has not ended before."""
        key = object()
        if node.inner:
            stream = node.run(self, state)
        else:
            scope = Home() if lane else Scope()
            context = self.replace(
                scope=scope,
                home=scope if lane else self.home,
                meter=self.meter.child(slot, node.name, node.kind),
                allocate=allocate,
                batch=batch,
            )
            stream = _supervise(node, context, state, partial(self.scope.streams.pop, key, None))
        self.scope.streams[key] = stream
        return stream

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        return self.scope.spawn(work)

    def hold(self) -> Hold:
        """A share of the memory budget, given back when this stage ends."""
        hold = Hold(self.shared.budget, self.meter)
        self.scope.defer(partial(hold.set, 0))
        return hold

    def seed(self, dice: Seed) -> int:
        return self.shared.seeds.get(dice, self.lineage.lane_seed if dice.drawn else dice.seed)

    def random_key(self, node: Node, *, varies: bool = True) -> int:
        """The key of a random stage. With `varies=False` it is the same in every pass and lane."""
        assert node.dice is not None
        lineage, traits = self.lineage, node.traits
        when = (lineage.epoch, lineage.path, lineage.dealt) if varies else ()
        return derive(self.seed(node.dice), traits.random_stages, traits.shards, when)


async def _supervise(
    node: Node, context: Context, state: State, disown: Callable[[], object]
) -> Stream:
    meter, shared, scope = context.meter, context.shared, context.scope
    try:
        stream = scope.streams[node] = node.run(context, state)
        while True:
            meter.pull_clock -= perf_counter()
            meter.pulls_open += 1
            try:
                chunk = await anext(stream, None)
            finally:
                now = perf_counter()
                meter.pull_clock += now
                meter.pulls_open -= 1
            if now > shared.turn_ends:
                await shared.share_loop()
            if chunk is None:
                return
            meter.elements += len(chunk.items)
            if node.flushes and context.stop.requested:
                chunk = Chunk(chunk.items, partial(refused, _flushed(node)), chunk.tickets)
            yield chunk
            del chunk  # A large batch should not live on while the next one is made.
    finally:
        disown()
        await scope.close()


def _flushed(node: Node) -> str:
    return (
        f"stop() made {node.kind} give up what it held. Take the state before calling stop(), "
        "or leave the loop with break: a source that can be read again loses nothing"
    )
