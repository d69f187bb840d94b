"""`repeat`: several passes as one."""

from functools import partial

import numpy as np

from asyncpipe.core.chunk import After, Chunk, State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.errors import ArgumentError
from asyncpipe.core.history import Finished, without_note
from asyncpipe.core.indexed import Indexed
from asyncpipe.core.node import ENDLESS, Node
from asyncpipe.core.pace import Pace
from asyncpipe.core.succession import Succession, one_after_another
from asyncpipe.core.traits import Needs

_SHORT = 1024  # Opening a source takes longer than so many of its elements do.


class Repeat(Node):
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
        if 0 in (source.length, count):
            self.length = 0
        elif source.length is not None:
            self.length = source.length * self._rounds
        elif count is None:
            self.length = ENDLESS
        ignores = self.traits.ignores_epoch or self.traits.needs_epoch
        self.declare(varies="", needs_epoch="", ignores_epoch=ignores, reshuffled=False)
        self.declare(repeats=True)

    def run(self, context: Context, state: State) -> Stream:
        source, traits = self.source, self.source.traits
        is_short = 0 < (source.length or 0) <= _SHORT and not (
            traits.makes_calls or traits.on_demand
        )
        is_whole = context.lineage.split is None
        if is_short and is_whole and source.indexed and isinstance(source, Indexed):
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
        (number, upstream), finished = Succession(*state or ()), Finished(history)
        own = context.meter.child(0, source.name, source.kind)
        meters, pace = [own, *source.meters(own)], Pace(context)
        while number < self._rounds:
            context.stop.check()
            order, take, element_bytes, _ = await source.index(self._round(context, number))
            length, after, position = order.length, order.after(0), order.resume(upstream)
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
    state = Succession(number, after(position))
    return finished.plus(ending.history, number - first).noted(state)
