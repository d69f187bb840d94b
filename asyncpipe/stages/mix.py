"""`mix`: each element from a pipeline that is drawn by weight."""

from collections import Counter
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from asyncpipe.core import blocks
from asyncpipe.core.blocks import Block
from asyncpipe.core.chunk import After, Chunk, State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.cursor import InputCursor
from asyncpipe.core.node import ENDLESS, Node, known_lengths
from asyncpipe.core.randomness import draws
from asyncpipe.core.stopping import Stopped
from asyncpipe.core.traits import Needs

Choices = Any  # An array of the inputs that are drawn.

_DRAWS_AT_ONCE = 8192


class _State(NamedTuple):
    drawn: int
    alive: list[int]  # The inputs not yet found to have ended.
    inputs: list[State]


class Mix(Node):
    kind = "mix"

    def __init__(
        self, sources: list[Node], weights: list[float], seed: int | None, stop: str, cost: Any
    ) -> None:
        super().__init__(*sources, weights=weights, stop=stop)
        self._weights, self._until_all = weights, stop == "all"
        drawn = [source for source, weight in zip(sources, weights, strict=True) if weight]
        if (lengths := known_lengths(drawn)) and (self._until_all or min(lengths) == ENDLESS):
            self.length = sum(lengths)
        self.declare_random(seed)

    async def run(self, context: Context, state: State) -> Stream:
        weighted = [slot for slot, weight in enumerate(self._weights) if weight]
        drawn, alive, states = state or _State(0, weighted, [None] * len(self.inputs))
        key = context.random_key(self)
        cursors = [
            InputCursor(context, each, states[slot], slot) for slot, each in enumerate(self.inputs)
        ]
        choices: Choices = ()
        first = drawn
        while alive:
            if drawn == first + len(choices):
                first, choices = drawn, self._choose(key, drawn, alive)
            chosen = int(choices[drawn - first])
            try:
                has_more = await cursors[chosen].refill()
            except Stopped:
                if not context.status.drain():
                    raise
                has_more = False  # Other live inputs still have what they read to give.
            if not has_more:
                if not (self._until_all or context.status.draining):
                    return
                alive, first, choices = [slot for slot in alive if slot != chosen], drawn, ()
                if context.status.draining:
                    alive = [slot for slot in alive if cursors[slot].status.may_be_live]
                continue
            places = [(cursor.at, cursor.offset) for cursor in cursors]
            taken, items = _take(cursors, choices[drawn - first :])
            yield Chunk(items, partial(_state, drawn, alive, taken, places))
            drawn += len(items)

    def _choose(self, key: int, start: int, alive: list[int]) -> Choices:
        edges = np.cumsum([self._weights[slot] for slot in alive])
        points = (draws(key, start, _DRAWS_AT_ONCE) >> np.uint64(11)) * (edges[-1] / 2**53)
        return np.array(alive)[np.searchsorted(edges[:-1], points, "right")]

    def needs_of_input(self, needs: Needs) -> Needs:
        return needs.merged()._replace(held=True)


def _take(cursors: list[InputCursor], wanted: Choices) -> tuple[Choices, Block]:
    """An element from each wanted input, up to the first that has none ready."""
    wanted = wanted[: sum(cursor.available for cursor in cursors)]
    if all(isinstance(cursor.items, list) for cursor in cursors):
        rests = [iter(each.items[each.offset : each.offset + len(wanted)]) for each in cursors]
        slots = wanted.tolist()
        # The inner StopIteration ends this at the first input that has run out.
        items = list(map(next, map(rests.__getitem__, slots)))
        for slot, count in Counter(slots[: len(items)]).items():
            cursors[slot].offset += count
        return wanted[: len(items)], items
    for slot, cursor in enumerate(cursors):
        too_many = np.flatnonzero(wanted == slot)[cursor.available :]
        wanted = wanted[: too_many[0]] if too_many.size else wanted
    counts = np.bincount(wanted, minlength=len(cursors)).tolist()
    parts = [cursor.take(n) if n else () for cursor, n in zip(cursors, counts, strict=True)]
    return wanted, blocks.merge(parts, wanted)


def _state(
    drawn: int, alive: list[int], choices: Choices, places: list[tuple[After, int]], index: int
) -> State:
    made = choices[: index + 1].tolist()
    states = [at(offset + made.count(slot)) for slot, (at, offset) in enumerate(places)]
    return _State(drawn + index + 1, alive, states)
