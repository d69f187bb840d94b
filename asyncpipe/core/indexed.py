"""Sources that can give any element at once, so that reordering and skipping are arithmetic."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from asyncpipe.core.blocks import Block
from asyncpipe.core.chunk import After, Chunk, State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.errors import StateError
from asyncpipe.core.faults import locate
from asyncpipe.core.meter import Meter
from asyncpipe.core.node import Node
from asyncpipe.core.pace import Pace
from asyncpipe.core.scope import is_our_cancel
from asyncpipe.core.split import Places

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Indices = NDArray[np.int64]


class _State(NamedTuple):
    position: int
    tag: State


def _same(positions: Indices) -> Indices:
    return positions


class Order(NamedTuple):
    """Which of the source's elements stands at each position. A checkpoint must match `tag`."""

    length: int
    tag: State = None
    locate: Callable[[Indices], Indices] = _same

    def through(self, length: int, move: Callable[[Indices], Indices]) -> Order:
        """The order whose position p is this one's `move(p)`."""
        return self._replace(length=length, locate=lambda positions: self.locate(move(positions)))

    def indices(self, start: int, count: int) -> Indices:
        return self.locate(np.arange(start, min(start + count, self.length), dtype=np.int64))

    def resume(self, state: State) -> int:
        saved = _State(*state) if state else _State(0, self.tag)
        if saved.tag != self.tag:
            raise StateError(
                "cannot resume: the source's files or length have changed since the state was "
                "saved. Restore them, or start the epoch again with iterate(epoch=state['epoch'])"
            )
        return int(saved.position)

    def after(self, start: int, step: int = 1) -> After:
        return partial(_state, start, step, self.length, self.tag)

    def after_own(self, place: Places, start: int) -> After:
        """For one worker's elements, of which this chunk's first is number `start`."""
        return partial(_own_state, place, start, self.tag)


def _own_state(place: Places, start: int, tag: State, index: int) -> State:
    return _State(place(start + index) + 1, tag)


def _state(start: int, step: int, length: int, tag: State, index: int) -> State:
    return _State(min(start + (index + 1) * step, length), tag)


def elements_given(state: State) -> int:
    return _State(*state).position if state else 0


def rewound(state: State) -> State:
    return state and _State(*state)._replace(position=0)


class Index(NamedTuple):
    """An indexed stage in one pass. `take` gives the elements at some indices, or the first few."""

    order: Order
    take: Callable[[Indices], Awaitable[Block]]
    element_bytes: int = 1
    least: int = 1  # How many to ask for at once.


def at_once(take: Callable[[Indices], Block]) -> Callable[[Indices], Awaitable[Block]]:
    """For a source that is quick enough to read on the loop."""

    async def taking(indices: Indices) -> Block:
        return take(indices)

    return taking


class Indexed(Node):
    """A source that implements `index`."""

    indexed = True

    async def index(self, context: Context) -> Index:
        raise NotImplementedError

    def meters(self, own: Meter) -> list[Meter]:
        """The meters of the stages upstream, which never open but still belong in the report."""
        return []

    async def run(self, context: Context, state: State) -> Stream:
        order, take, element_bytes, least = await self.index(context)
        position, upstream, pace = order.resume(state), self.meters(context.meter), Pace(context)
        if split := context.lineage.split:
            left, place = max(0, order.length - position), split.places(position)
            whole, order = order, order.through(position + split.own_among(left), place)
            next_start = split.start + left
            if order.tag not in split.tags:
                split.tags.append(order.tag)
        while position < order.length:
            context.stop.check()
            count = 1 if self.traits.on_demand else max(least, pace.next_size(element_bytes))
            try:
                items = await take(order.indices(position, count))
            except BaseException as error:
                if is_our_cancel(error):
                    raise
                where = place(position) if split else position
                raise locate(error, context, f"at element {where}")  # noqa: B904
            for meter in upstream:
                meter.elements += len(items)
            after = whole.after_own(place, position) if split else order.after(position)
            yield Chunk(items, after)
            position += len(items)
            del items
        if split:
            split.start = next_start


class Reordering(Indexed):
    """A stage that is indexed, by `reorder`, if its input is. Otherwise it runs as `stream`."""

    def __init__(self, source: Node, **settings: object) -> None:
        super().__init__(source, **settings)
        self.indexed = source.indexed

    def reorder(self, context: Context, order: Order) -> Order:
        raise NotImplementedError

    def stream(self, context: Context, state: State) -> Stream:
        raise NotImplementedError

    def upstream(self, context: Context) -> Context:
        return context

    def run(self, context: Context, state: State) -> Stream:
        return super().run(context, state) if self.indexed else self.stream(context, state)

    async def index(self, context: Context) -> Index:
        assert isinstance(self.source, Indexed)
        index = await self.source.index(self.upstream(context))
        return index._replace(order=self.reorder(context, index.order))

    def meters(self, own: Meter) -> list[Meter]:
        assert isinstance(self.source, Indexed)
        meter = own.child(0, self.source.name, self.source.kind)
        return [meter, *self.source.meters(meter)]
