"""Every kind of batch: a rule forms groups, and a map collates them."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import aclosing
from functools import partial
from time import perf_counter
from typing import Any

from asyncpipe.calls.options import Calls, around_calls
from asyncpipe.calls.runners import LightOrThreadRunner, Runner
from asyncpipe.core import checks, machine
from asyncpipe.core.arrays import ArrayPool
from asyncpipe.core.buffer import Buffer
from asyncpipe.core.chunk import Chunk, State, Stream, join
from asyncpipe.core.context import Context
from asyncpipe.core.errors import ElementError
from asyncpipe.core.faults import locate
from asyncpipe.core.indexed import Indexed
from asyncpipe.core.memory import weigh
from asyncpipe.core.node import ENDLESS, Node
from asyncpipe.core.pace import Pace
from asyncpipe.core.scope import is_our_cancel
from asyncpipe.core.spans import Replay, Spans, spans
from asyncpipe.elements import collating
from asyncpipe.elements.grouping import ByCost, ByLength, BySize, Rule
from asyncpipe.serving.isolation import collate_alike
from asyncpipe.serving.requests import batch_requests
from asyncpipe.stages.filtering import Keyed
from asyncpipe.stages.mapping import Map

_LIGHT_BYTES = 1 << 18  # Copying this much takes about as long as a hop to a thread.
_MOST_COPY_THREADS = 8
_MOST_INDICES = 1 << 15
_READ_AHEAD_FOR_TIMEOUT = 1024


class Groups(Node):
    """Lists of elements. At an error, as at the end, the incomplete ones are given first."""

    kind = "groups"
    inner = per_request = True

    def __init__(
        self, source: Node, rule: Callable[..., Rule], drop_remainder: bool, timeout: float | None
    ) -> None:
        self.replays = self.flushes = isinstance(rule(), ByLength)
        super().__init__(source)
        self.declare(batched=True)
        self.adopts = False  # Set if the batch can be stacked where the workers leave its rows.
        self._rule, self._drop, self.timeout = rule, drop_remainder, timeout
        if timeout is not None:
            checks.number("timeout", timeout, zero=True)
            # Reading ahead would send a batch off before it had to go.
            self.declare(unordered="a batch has a timeout", on_demand=True)

    def run(self, context: Context, state: State) -> Stream:
        if context.shared.serving:
            return batch_requests(context, self, self._rule(), self.timeout or 0.0)
        return self._groups(context, state)

    async def _groups(self, context: Context, state: State) -> Stream:
        if self.replays:
            rule, source = self._rule(state), Replay(context, self.source, state and state[0]).spans
        else:
            rule = self._rule()
            batch = rule.appetite if self.adopts and context.allocate is None else 0
            source = spans(context.open(self.source, state, batch=batch), 0, state)
        error = None
        try:
            async with aclosing(self._fill(context, rule, source)) as steps:
                async for _ in steps:
                    yield _chunk(rule.full)
        except BaseException as caught:
            if is_our_cancel(caught):
                raise
            error = caught
        # Buckets emptied early could not be replayed as the unbroken run would fill them.
        if not self._drop and not (error and self.replays):
            while rule.oldest is not None:
                rule.full.append(rule.flush_at_end())
        if rule.full:
            yield _chunk(rule.full)
        if error is not None:
            raise error

    async def _fill(self, context: Context, rule: Rule, source: Spans) -> Any:
        """Yields whenever there are groups to give."""
        if self.timeout is None:
            async with aclosing(source):
                async for span in source:
                    _add(context, rule, span)
                    del span
                    if rule.full:
                        yield
            return
        # A task of its own waits for the input, since a timeout must not cancel that.
        size = _READ_AHEAD_FOR_TIMEOUT if rule.keyed else rule.appetite
        buffer = Buffer(context, _as_chunks(source), size)
        arrivals: deque[tuple[int, float]] = deque()
        while True:
            while buffer.ready and not rule.full:
                if (chunk := buffer.take(everything=False)) is None:
                    return
                _add(context, rule, (chunk.tickets or [])[0])
                arrivals.append((rule.position, perf_counter()))
            oldest = rule.oldest
            while arrivals and (oldest is None or arrivals[0][0] <= oldest):
                arrivals.popleft()
            timed = arrivals and rule.position >= rule.replayed_until
            left = arrivals[0][1] + self.timeout - perf_counter() if timed else None
            if left is not None and left <= 0:
                if not rule.full:
                    await asyncio.sleep(0)  # What is merely a turn of the loop away is ready too.
                if rule.keyed or not (buffer.ready or rule.full):
                    rule.full.append(rule.flush())
            elif not rule.full:
                await buffer.arrived.wait(left)
            if rule.full:
                yield


async def _as_chunks(source: Spans) -> Stream:
    """For a Buffer: each span rides in place of the tickets, which only a service has."""
    async with aclosing(source):
        async for span in source:
            yield Chunk(span.items, span.at, [span])


def _add(context: Context, rule: Rule, span: Any) -> None:
    try:
        rule.add(span)
    except ElementError as error:
        raise locate(error, context, f"at element {rule.position}") from None


def _chunk(groups: deque[Chunk]) -> Chunk:
    chunk = join(list(groups))
    groups.clear()
    return chunk


class IndexGroups(Node):
    """Stands in for `Groups` where the source can gather a whole batch by its indices."""

    kind = "groups"
    inner = True
    timeout = None

    def __init__(self, source: Indexed, size: int, drop_remainder: bool) -> None:
        super().__init__(source)
        self.origin, self._size, self._drop = source, size, drop_remainder

    async def run(self, context: Context, state: State) -> Stream:
        view, size, pace = await self.origin.view(context), self._size, Pace(context.meter)
        position = view.resume(state)
        own = context.meter.child(0, self.origin.name, self.origin.kind)
        meters = [own, *self.origin.meters(own)]
        end = view.length - ((view.length - position) % size if self._drop else 0)
        while position < end and not context.stop.requested:
            batches = min(pace.next_size(size * view.element_bytes), _MOST_INDICES // size + 1)
            indices = view.indices(position, min(batches * size, end - position))
            for meter in meters:
                meter.elements += len(indices)
            groups = [indices[start : start + size] for start in range(0, len(indices), size)]
            yield Chunk(groups, view.after(position, size))
            position += len(indices)


class Batch(Map):
    """`collate` is the user's function, a `Padding`, or None for the default."""

    builtin = True

    def __init__(
        self, kind: str, groups: Groups | IndexGroups, collate: Any, keyed: bool, **settings: Any
    ) -> None:
        checks.flag("drop_remainder", settings.get("drop_remainder", False))
        if collate is not None:
            checks.function("collate", collate)
        self.kind, self.groups, self._keyed = kind, groups, keyed
        self._ours = collate is None or isinstance(collate, collating.Padding)
        self.never_async = self._ours
        parallel = self._ours and not groups.traits.on_demand
        calls = Calls(concurrency=min(machine.cores(), _MOST_COPY_THREADS) if parallel else 1)
        super().__init__(groups, collate or collating.collate, calls, **settings)
        self.name, self.flushes = kind, groups.flushes
        size, length = settings.get("size"), groups.source.length
        self.length = None
        if length == ENDLESS:
            self.length = length
        elif size and length is not None and groups.timeout is None:
            self.length = (length + (0 if settings["drop_remainder"] else size - 1)) // size

    def function(self, context: Context) -> Callable[[Any], Any]:
        fn = self.fn
        if self._ours:
            allocate = context.allocate or context.home.keep(self, ArrayPool).empty
            if isinstance(self.groups, IndexGroups):
                assert self.groups.origin.gatherer is not None
                return self.groups.origin.gatherer(allocate)
            if self.groups.adopts and context.allocate is None and not context.shared.serving:
                return partial(collating.collate_in_place, allocate)
            fn = partial(fn, allocate)
            if context.shared.serving:
                fn = partial(collate_alike, fn)
        return partial(_without_keys, fn) if self._keyed else fn

    def runner(self, context: Context) -> Runner:
        if not self._ours and self.fn is not list:
            return super().runner(context)
        return LightOrThreadRunner(self._is_light, around_calls(context, self.source))

    def _is_light(self, group: Any) -> bool:
        if isinstance(self.groups, IndexGroups):
            origin = self.groups.origin
            return not origin.on_disk and len(group) * origin.element_bytes < _LIGHT_BYTES
        return len(group) * weigh(group[0]) < _LIGHT_BYTES


def by_size(
    kind: str, source: Node, size: int, drop: bool, collate: Any, timeout: float | None
) -> Batch:
    groups: Groups | IndexGroups
    if isinstance(source, Indexed) and source.gatherer and collate is None and timeout is None:
        groups = IndexGroups(source, size, drop)
    else:
        groups = Groups(source, partial(BySize, size), drop, timeout)
        groups.adopts = collate is None and isinstance(source, Map) and source.stackable
    return Batch(kind, groups, collate, False, size=size, drop_remainder=drop)


def by_length(
    source: Node,
    length_fn: Callable[[Any], int],
    boundaries: list[int],
    sizes: list[int],
    drop: bool,
    collate: Any,
    timeout: float | None,
) -> Batch:
    groups = Groups(Keyed(source, length_fn), partial(ByLength, boundaries, sizes), drop, timeout)
    settings = {"boundaries": boundaries, "batch_sizes": sizes, "drop_remainder": drop}
    return Batch("bucket_by_length", groups, collate, True, **settings)


def by_cost(
    source: Node,
    cost_fn: Callable[[Any], float],
    budget: float,
    collate: Any,
    timeout: float | None,
) -> Batch:
    groups = Groups(Keyed(source, cost_fn), partial(ByCost, budget), False, timeout)
    return Batch("batch_by_cost", groups, collate, True, budget=budget)


def _without_keys(collate: Callable[[list[Any]], Any], pairs: list[tuple[Any, Any]]) -> Any:
    return collate([element for _, element in pairs])
