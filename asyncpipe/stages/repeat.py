"""`repeat`: several passes as one."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial

import numpy as np

from asyncpipe.core.chunk import After, Chunk, State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.errors import ArgumentError
from asyncpipe.core.handover import Change
from asyncpipe.core.history import Finished, without_note
from asyncpipe.core.indexed import Indexed, Joining, Position, index_of
from asyncpipe.core.node import ENDLESS, Node
from asyncpipe.core.order import LONGEST, Blocks, Indices, Order
from asyncpipe.core.pace import Pace
from asyncpipe.core.scope import Scope
from asyncpipe.core.succession import Succession, hand_over_succession, one_after_another
from asyncpipe.core.taking import Index, Part, Router, combined
from asyncpipe.core.traits import Needs

_SHORT = 1024  # Opening a source takes longer than so many of its elements do.
_MOST_OPEN_ROUNDS = 32


class Repeat(Joining):
    kind = "repeat"
    splits = keeps_history = True

    def __init__(self, source: Node, count: int | None) -> None:
        if source.traits.live and count not in (0, 1):
            raise ArgumentError(
                "a live source has no second pass to repeat: give from_iterable a list or a "
                "generator function, or put cache() before repeat()"
            )
        super().__init__(source, count=count)
        self._rounds = ENDLESS if count is None else count
        self.length = self.measure()
        ignores = self.traits.ignores_epoch or self.traits.needs_epoch
        self.declare(varies="", needs_epoch="", ignores_epoch=ignores, reshuffled=False)
        self.declare(repeats=True)

    def measure(self) -> float | None:
        length = self.source.length
        if 0 in (length, self._rounds):
            return 0
        if length is None:
            return ENDLESS if self._rounds == ENDLESS else None
        return length * self._rounds

    async def index(self, context: Context) -> Index:
        rounds = _Rounds(context, self.source, self._round)
        first = (await rounds.part(0)).index
        length, inner_blocks = first.order.length, first.order.blocks
        total = int(min(length * self._rounds, LONGEST)) if length else 0

        def route(positions: Indices) -> tuple[Indices, Indices]:
            numbers, inner = np.divmod(positions, length)
            return numbers * rounds.differ, inner

        def blocks(count: int) -> Blocks:
            assert inner_blocks is not None
            whole, rest = divmod(count, length or 1)
            passes = [inner_blocks(length)] * whole if whole else []
            return Blocks.joined([*passes, inner_blocks(rest)])

        order = Order(
            total,
            first.order.tag,  # It is the same on all ranks, though their lengths may differ.
            blocks=inner_blocks and blocks,
            settles=first.order.settles and (lambda count: count + -count % length),
        )
        router = Router(route, rounds.part)
        return combined(order, router.take, router.expect, [first])

    def hand_over_stream(self, states: list[State], change: Change) -> State:
        return hand_over_succession(states, change, self._rounds, lambda number: self.source)

    def stream(self, context: Context, state: State) -> Stream:
        source, traits = self.source, self.source.traits
        is_short = 0 < (source.length or 0) <= _SHORT and not (
            traits.makes_calls or traits.on_demand or traits.in_blocks
        )
        is_plain = source.indexed and not any(each.joins for each in source.walk())
        if is_short and is_plain and not (context.lineage.split or _was_dealt_again(state)):
            assert isinstance(source, Indexed)
            return self._many_at_once(context, source, state)

        def open_round(number: int, state: State) -> Stream:
            return self._round(context, number).open(source, state)

        return one_after_another(context, state, self._rounds, open_round)

    def _round(self, context: Context, number: int) -> Context:
        lineage = context.lineage
        return context.descend(
            path=(*lineage.path, number), rounds=self._rounds * (lineage.rounds or 1)
        )

    async def _many_at_once(self, context: Context, source: Indexed, state: State) -> Stream:
        """The same elements and states, with the indices of several rounds taken together."""
        state, history = without_note(state)
        (number, upstream, _), finished = Succession(*state or ()), Finished(history)
        own = context.meter.child(0, source.name, source.kind)
        meters, pace = [own, *source.meters(own)], Pace(context)
        while number < self._rounds:
            context.stop.check()
            order, take, element_bytes, *_ = await source.index(self._round(context, number))
            saved = Position.resumed(upstream, order)
            length, after, position = order.length, saved.after(0), saved.given
            count = int(min(self._rounds - number, pace.next_size(element_bytes) // length + 1))
            rounds = [order.indices(0, length)] * count
            for later in range(1, count if source.traits.varies else 0):
                index = await source.index(self._round(context, number + later))
                rounds[later] = index.order.indices(0, length)
            ending = Finished()
            if context.lineage.replayed:
                ending = ending.including(after, length - 1)
            if len(items := await take(np.concatenate(rounds)[position:])):
                for meter in meters:
                    meter.elements += len(items)
                start = number * length + position
                yield Chunk(items, partial(_state, finished, ending, number, start, length, after))
            finished, number, upstream = finished.plus(ending.history, count), number + count, None

    def needs_of_input(self, needs: Needs) -> Needs:
        return needs.moved()


def _was_dealt_again(state: State) -> bool:
    saved = Succession(*without_note(state)[0] or ())
    return bool(saved.pending or Position(*saved.upstream or ()).cuts)


class _Rounds:
    """The index of each round that is in use. Each has a scope, so that old ones can be closed."""

    def __init__(
        self, context: Context, source: Node, in_round: Callable[[Context, int], Context]
    ) -> None:
        # Records of files are read anew, since the user may have edited those of the last round.
        traits = source.traits
        self.differ = bool(traits.random_stages or traits.in_blocks or traits.makes_calls)
        self._context, self._source, self._in_round = context, source, in_round
        self._open: OrderedDict[int, tuple[Part, Scope]] = OrderedDict()
        context.scope.defer(self._close)

    async def part(self, number: int) -> Part:
        if number not in self._open:
            if len(self._open) >= _MOST_OPEN_ROUNDS:
                await self._open.popitem(last=False)[1][1].close()
            scope = Scope()
            try:
                own = self._in_round(self._context, number).replace(scope=scope)
                self._open[number] = Part(await index_of(self._source, own)), scope
            except BaseException:
                await scope.close()
                raise
        self._open.move_to_end(number)
        return self._open[number][0]

    async def _close(self) -> None:
        while self._open:
            await self._open.popitem()[1][1].close()


def _state(
    finished: Finished,
    ending: Finished,
    first: int,
    start: int,
    length: int,
    after: After,
    index: int,
) -> State:
    number, position = divmod(start + index, length)
    state = Succession(number, after(position)).stored()
    return finished.plus(ending.history, number - first).noted(state)
