"""Sources that can give any element at once, so that reordering and skipping are arithmetic."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from asyncpipe.core import cuts, handover
from asyncpipe.core.blocks import Block
from asyncpipe.core.chunk import After, Chunk, State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.cuts import Cut, Deal, Piece
from asyncpipe.core.errors import ArgumentError, StateError
from asyncpipe.core.faults import locate
from asyncpipe.core.handover import ENDED, Change, Former
from asyncpipe.core.meter import Meter
from asyncpipe.core.node import ENDLESS, INDEX_HINT, Node
from asyncpipe.core.order import Indices as Indices
from asyncpipe.core.order import Order as Order
from asyncpipe.core.pace import Pace
from asyncpipe.core.scope import is_our_cancel
from asyncpipe.core.split import Places
from asyncpipe.core.taking import Index as Index
from asyncpipe.core.taking import Lookahead

_ANY_TAG = "any"  # No rank was in the midst of this pass, so none had a tag for it.


class Position(NamedTuple):
    """An indexed stage's state. It is stored without `cuts` while there are none."""

    given: int = 0
    tag: State = None
    cuts: tuple[Cut, ...] = ()

    def stored(self) -> State:
        return self if self.cuts else self[:2]

    @classmethod
    def resumed(cls, state: State, order: Order) -> Position:
        saved = cls(*state) if state else cls(0, order.tag)
        if saved.tag == _ANY_TAG:
            return saved._replace(tag=order.tag)
        if saved.tag != order.tag:
            raise StateError(
                "cannot resume: the source's files or length have changed since the state was "
                "saved. Restore them, or start the epoch again with iterate(epoch=state['epoch'])"
            )
        return saved

    def after(self, start: int, place: Places | None = None) -> After:
        """For a chunk that starts at `start`, which `place` maps if it is one worker's part."""
        return partial(_state, self, start, place)


def _state(saved: Position, start: int, place: Places | None, index: int) -> State:
    return saved._replace(given=(place(start + index) if place else start + index) + 1).stored()


def at_once(take: Callable[[Indices], Block]) -> Callable[[Indices], Awaitable[Block]]:
    """For a source that is quick enough to read on the loop."""

    async def taking(indices: Indices) -> Block:
        return take(indices)

    return taking


async def index_of(node: Node, context: Context) -> Index:
    assert isinstance(node, Indexed)
    return await node.index(context)


def require_index(what: str, source: Node, way_out: str = "") -> None:
    if not source.indexable:
        hint = INDEX_HINT if source.could_have_index else "Put it before that stage"
        raise ArgumentError(
            f"{what} needs an indexed source (range, a sequence, arrays, a file list or a reader "
            f"with an index), and this is {source.name}. {hint}{way_out}"
        )
    if source.length == ENDLESS:
        raise ArgumentError(f"{what} needs a source that ends: put it before repeat()")


class Indexed(Node):
    """A source that implements `index`."""

    indexed = True

    async def index(self, context: Context) -> Index:
        raise NotImplementedError

    def meters(self, own: Meter) -> list[Meter]:
        """The meters of the stages upstream, which never open but still belong in the report."""
        return []

    async def run(self, context: Context, state: State) -> Stream:
        earlier = Position(*state or ()).cuts
        index = await (self._index_after(context, earlier) if earlier else self.index(context))
        order, take, element_bytes, least, _ = index
        saved, upstream = Position.resumed(state, order), self.meters(context.meter)
        position, pace, place = saved.given, Pace(context), None
        if split := context.lineage.split:
            left, place = max(0, order.length - position), split.places(position)
            order = order.through(position + split.own_among(left), place)
            next_start = split.start + left
            if order.tag not in split.tags:
                split.tags.append(order.tag)
        needed = order.length if self.needs.most is None else position + self.needs.most
        lookahead = Lookahead(index._replace(order=order), position, needed)
        while position < order.length:
            context.stop.check()
            count = 1 if self.traits.on_demand else max(least, pace.next_size(element_bytes))
            if position < needed:
                count = min(count, needed - position)
            try:
                items = await take(await lookahead.indices(position, count))
            except BaseException as error:
                if is_our_cancel(error):
                    raise
                where = place(position) if place else position
                raise locate(error, context, f"at element {where}")  # noqa: B904
            for meter in upstream:
                meter.elements += len(items)
            if len(items):
                yield Chunk(items, saved.after(position, place))
            position += len(items) or 1
            del items
        if split:
            split.start = next_start

    def hand_over(self, states: list[State], change: Change) -> State:
        if not change.ranks_differ(self):
            return super().hand_over(states, change)
        self.check_can_deal_again()
        saved = [Position(cuts.ALL) if each is ENDED else Position(*each or ()) for each in states]
        started = [Position(*each) for each in handover.started(states)]
        if len({repr(each.cuts) for each in started}) > 1:
            raise handover.refusal("the states are not all from the same run of the job")
        if not started:
            return Position(0, _ANY_TAG, ([each.given for each in saved],))
        earlier = started[0].cuts or ([[change.dealt]] if change.dealt else [])
        # Each machine's copy of the files has its own tag, and a rank likely stays where it was.
        own = saved[change.rank % len(saved)]
        tag = (own if own in started else started[0]).tag
        return Position(0, tag, (*earlier, [each.given for each in saved]))

    def check_can_deal_again(self) -> None:
        if self.length == ENDLESS:
            raise handover.refusal(f"{self.name} follows shard, and has no end")
        if self.traits.unseeded:
            raise handover.refusal(f"{self.traits.unseeded} follows shard, and has no seed")

    async def _index_after(self, context: Context, earlier: tuple[Cut, ...]) -> Index:
        """This rank's share of what other ranks have left."""
        known: dict[int, Index] = {}

        async def index(source: int) -> Index:
            if source not in known:
                known[source] = await self.piece_source(context, source, len(earlier[0]))
            return known[source]

        pieces = (await self.deal(index, earlier)).share(self.traits.shards[0][1])
        return await cuts.index_of(pieces or [Piece(next(iter(known)), range(0))], index)

    async def piece_source(self, context: Context, source: int, first_ranks: int) -> Index:
        """What a `Piece` refers to. Here, this stage on one of the first ranks."""
        return await index_of(handover.as_before(self, Former(first_ranks, source)), context)

    async def deal(
        self, index: Callable[[int], Awaitable[Index]], earlier: tuple[Cut, ...]
    ) -> Deal:
        lengths = await _lengths(index, 0, len(earlier[0]) - 1)
        pieces = [
            Piece(rank, range(length if given == cuts.ALL else given, length))
            for rank, (given, length) in enumerate(zip(earlier[0], lengths, strict=True))
        ]
        later, ranks = earlier[1:], self.traits.shards[0][0]
        remainder = next(each for each in self.walk() if each.traits.shards).settings["remainder"]
        deal = Deal(pieces, range(0), len(later[0]) if later else ranks, remainder)
        return deal.after(later, ranks)


async def _lengths(index: Callable[[int], Awaitable[Index]], first: int, last: int) -> list[int]:
    """Of these ranks' shares. None is longer than the one before, so few orders need be made."""
    if (length := (await index(first)).order.length) == (await index(last)).order.length:
        return [length] * (last + 1 - first)
    middle = (first + last) // 2
    return await _lengths(index, first, middle) + await _lengths(index, middle + 1, last)


class _SometimesIndexed(Indexed):
    """Where it does not go by index, it runs as `stream`, with a state of its own."""

    def stream(self, context: Context, state: State) -> Stream:
        raise NotImplementedError

    def hand_over_stream(self, states: list[State], change: Change) -> State:
        raise NotImplementedError

    def goes_by_index(self, version: int) -> bool:
        """In the positions of format version 1, neither a `Joining` did nor any stage after it."""
        return self.indexed and (version > 1 or not any(each.joins for each in self.walk()))

    def run(self, context: Context, state: State) -> Stream:
        if self.goes_by_index(context.lineage.version):
            return super().run(context, state)
        if self.indexed and context.lineage.split:
            raise StateError("this state needs prefetch(concurrency=1) until its epoch has ended")
        return self.stream(context, state)

    def hand_over(self, states: list[State], change: Change) -> State:
        if self.goes_by_index(change.version):
            return super().hand_over(states, change)
        return self.hand_over_stream(states, change)


class Reordering(_SometimesIndexed):
    """A stage that is indexed, by `reorder`, if its input can be."""

    def __init__(self, source: Node, **settings: object) -> None:
        super().__init__(source, **settings)
        self.indexed = source.indexable

    def reorder(self, context: Context, order: Order) -> Order:
        raise NotImplementedError

    def upstream(self, context: Context) -> Context:
        return context

    async def index(self, context: Context) -> Index:
        index = await index_of(self.source, self.upstream(context))
        return index._replace(order=self.reorder(context, index.order))

    def meters(self, own: Meter) -> list[Meter]:
        assert isinstance(self.source, Indexed)
        meter = own.child(0, self.source.name, self.source.kind)
        return [meter, *self.source.meters(meter)]


class Joining(_SometimesIndexed):
    """A stage with an `index` if all its inputs have one, for the stages after it.

    By itself it runs as `stream`, where its inputs work side by side, unless it sets `indexed`.
    """

    indexed = False

    def __init__(self, *inputs: Node, **settings: object) -> None:
        super().__init__(*inputs, **settings)
        self.joins = all(source.indexable for source in inputs)
