"""`concatenate`: one pipeline after another."""

from __future__ import annotations

from bisect import bisect_left
from itertools import accumulate

import numpy as np

from asyncpipe.core.chunk import State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.handover import Change
from asyncpipe.core.indexed import Joining, index_of
from asyncpipe.core.locations import digest
from asyncpipe.core.node import ENDLESS, Node, known_lengths
from asyncpipe.core.order import LONGEST, Blocks, Indices, Order
from asyncpipe.core.succession import hand_over_succession, one_after_another
from asyncpipe.core.taking import Index, Part, Router, combined
from asyncpipe.core.traits import Needs

_BLOCKS_IN_MEMORY = 256  # How many parts of an input that is no file go into a block shuffle.


class Concatenate(Joining):
    kind = "concatenate"
    splits = keeps_history = True

    def __init__(self, *sources: Node) -> None:
        super().__init__(*sources, inputs=len(sources))
        self.length = self.measure()

    def measure(self) -> float | None:
        if any(source.length == ENDLESS for source in self.inputs):
            return ENDLESS
        return sum(lengths) if (lengths := known_lengths(self.inputs)) else None

    def stream(self, context: Context, state: State) -> Stream:
        def open_input(slot: int, state: State) -> Stream:
            return context.open(self.inputs[slot], state, slot)

        return one_after_another(context, state, len(self.inputs), open_input)

    async def index(self, context: Context) -> Index:
        inputs = [await index_of(source, context) for source in self.inputs]
        orders = [each.order for each in inputs]
        starts = [min(n, LONGEST) for n in accumulate([o.length for o in orders], initial=0)]
        edges = np.array(starts)

        def route(positions: Indices) -> tuple[Indices, Indices]:
            slots = edges.searchsorted(positions, "right") - 1
            return slots, positions - edges[slots]

        def blocks(count: int) -> Blocks:
            parts = zip(orders, starts, strict=False)
            return Blocks.joined([_blocks(o, min(o.length, max(0, count - n))) for o, n in parts])

        def settles(count: int) -> int:
            slot = max(0, bisect_left(starts, count) - 1)
            own = orders[slot].settles
            return starts[slot] + own(count - starts[slot]) if own else count

        order = Order(
            starts[-1],
            digest(*(each.tag for each in orders)),
            blocks=blocks if any(each.blocks for each in orders) else None,
            settles=settles if any(each.settles for each in orders) else None,
        )
        router = Router.over(route, list(map(Part, inputs)))
        return combined(order, router.take, router.expect, inputs)

    def hand_over_stream(self, states: list[State], change: Change) -> State:
        return hand_over_succession(states, change, len(self.inputs), self.inputs.__getitem__)

    def needs_of_input(self, needs: Needs) -> Needs:
        return needs.merged()


def _blocks(order: Order, count: int) -> Blocks:
    if order.blocks:
        return order.blocks(count)
    return Blocks.even(count, _BLOCKS_IN_MEMORY, 8 * count // _BLOCKS_IN_MEMORY)
