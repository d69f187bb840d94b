"""`mix`: each element from a pipeline that is drawn by weight."""

from functools import partial
from typing import NamedTuple

import numpy as np

from asyncpipe.core import blocks
from asyncpipe.core.blocks import Block
from asyncpipe.core.chunk import After, Chunk, State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.cursor import InputCursor
from asyncpipe.core.node import ENDLESS, Node, known_lengths
from asyncpipe.core.randomness import draws
from asyncpipe.core.stopping import Stopped

_DRAWS_AT_ONCE = 4096


class _State(NamedTuple):
    drawn: int
    alive: list[int]  # The inputs not yet found to have ended.
    inputs: list[State]


class Mix(Node):
    kind = "mix"

    def __init__(
        self, sources: list[Node], weights: list[float], seed: int | None, stop: str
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
        choices: list[int] = []
        first = drawn
        while alive:
            if drawn == first + len(choices):
                first, choices = drawn, self._choose(key, drawn, alive)
            chosen = choices[drawn - first]
            try:
                has_more = await cursors[chosen].refill()
            except Stopped:
                if not context.status.drain():
                    raise
                has_more = False  # Other live inputs still have what they read to give.
            if not has_more:
                if not (self._until_all or context.status.draining):
                    return
                alive, first, choices = [slot for slot in alive if slot != chosen], drawn, []
                if context.status.draining:
                    alive = [slot for slot in alive if cursors[slot].status.may_be_live]
                continue
            ready = sum(cursor.available for cursor in cursors)
            wanted = choices[drawn - first : drawn - first + ready]
            places = [(cursor.at, cursor.offset) for cursor in cursors]
            items = _take(cursors, wanted)
            yield Chunk(items, partial(_state, drawn, alive, wanted, places))
            drawn += len(items)

    def _choose(self, key: int, start: int, alive: list[int]) -> list[int]:
        edges = np.cumsum([self._weights[slot] for slot in alive])
        points = (draws(key, start, _DRAWS_AT_ONCE) >> np.uint64(11)) * (edges[-1] / 2**53)
        chosen: list[int] = np.array(alive)[np.searchsorted(edges[:-1], points, "right")].tolist()
        return chosen


def _take(cursors: list[InputCursor], wanted: list[int]) -> Block:
    """An element from each wanted input, up to the first that has none ready."""
    parts = [cursor.items[cursor.offset : cursor.offset + len(wanted)] for cursor in cursors]
    are_lists = all(isinstance(part, list) for part in parts)
    rests = list(map(iter, parts if are_lists else blocks.places_of(parts)))
    # The inner StopIteration ends this at the first input that has run out.
    taken = list(map(next, map(rests.__getitem__, wanted)))
    del wanted[len(taken) :]
    for slot in set(wanted):
        cursors[slot].offset += wanted.count(slot)
    return taken if are_lists else blocks.take(blocks.concat(list(filter(len, parts))), taken)


def _state(
    drawn: int, alive: list[int], choices: list[int], places: list[tuple[After, int]], index: int
) -> State:
    made = choices[: index + 1]
    states = [at(offset + made.count(slot)) for slot, (at, offset) in enumerate(places)]
    return _State(drawn + index + 1, alive, states)
