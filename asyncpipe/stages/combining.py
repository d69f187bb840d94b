"""Several pipelines into one: `zip`, `concatenate` and `mix`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from asyncpipe.core.chunk import After, Chunk, State, Stream, tagged
from asyncpipe.core.context import Context
from asyncpipe.core.cursor import InputCursor
from asyncpipe.core.node import Node
from asyncpipe.core.randomness import draws
from asyncpipe.core.scope import Stop

_DRAWS_AT_ONCE = 4096

Places = list[tuple[After, int]]


def _lengths(sources: Sequence[Node]) -> list[float] | None:
    lengths = [source.length for source in sources if source.length is not None]
    return lengths if len(lengths) == len(sources) else None


def _cursors(contexts: list[Context], node: Node, states: list[State] | None) -> list[InputCursor]:
    return [
        InputCursor(contexts[slot], source, states and states[slot], slot)
        for slot, source in enumerate(node.inputs)
    ]


class Zip(Node):
    kind = "zip"

    def __init__(self, *sources: Node) -> None:
        super().__init__(*sources, inputs=len(sources))
        self.flushes = self.traits.batched
        self.length = min(lengths) if (lengths := _lengths(sources)) else None

    async def run(self, context: Context, state: State) -> Stream:
        sources = self.inputs
        contexts, turns = [context] * len(sources), list(range(len(sources)))
        if self.traits.live:
            # No message may be taken and then find no partner: stop() spares the other inputs,
            # and those whose end is known are asked first.
            spared = context.replace(stop=Stop())
            contexts = [context if source.traits.live else spared for source in sources]
            turns.sort(key=lambda slot: sources[slot].length is None)
        cursors = _cursors(contexts, self, state)
        while True:
            for slot in turns:
                if not await cursors[slot].refill():
                    return
            count = min(cursor.available for cursor in cursors)
            after = partial(_zipped, [(cursor.at, cursor.offset) for cursor in cursors])
            yield Chunk(list(zip(*[cursor.take(count) for cursor in cursors], strict=True)), after)


def _zipped(places: Places, index: int) -> State:
    return [at(offset + index + 1) for at, offset in places]


class Concatenate(Node):
    kind = "concatenate"
    flushes = True

    def __init__(self, *sources: Node) -> None:
        super().__init__(*sources, inputs=len(sources))
        self.length = sum(lengths) if (lengths := _lengths(sources)) else None

    async def run(self, context: Context, state: State) -> Stream:
        first, upstream = state or (0, None)
        for slot in range(first, len(self.inputs)):
            async for chunk in context.open(self.inputs[slot], upstream, slot):
                yield Chunk(chunk.items, partial(tagged, slot, chunk.after))
                del chunk
            if context.stop.requested:
                return
            upstream = None


class Mix(Node):
    """State: `[draws made, the inputs not yet found to have ended, each input's state]`."""

    kind = "mix"
    flushes = True

    def __init__(
        self, sources: list[Node], weights: list[float], seed: int | None, stop: str
    ) -> None:
        super().__init__(*sources, weights=weights, stop=stop)
        self._weights, self._until_all = weights, stop == "all"
        drawn = [source for source, weight in zip(sources, weights, strict=True) if weight]
        if (lengths := _lengths(drawn)) and (self._until_all or min(lengths) == np.inf):
            self.length = sum(lengths)
        self.declare_random(seed)

    async def run(self, context: Context, state: State) -> Stream:
        weighted = [slot for slot, weight in enumerate(self._weights) if weight]
        drawn, alive, states = state or (0, weighted, None)
        key = context.random_key(self)
        cursors = _cursors([context] * len(self.inputs), self, states)
        choices: list[int] = []
        first = drawn
        while alive:
            if drawn == first + len(choices):
                first, choices = drawn, self._choose(key, drawn, alive)
            chosen = choices[drawn - first]
            if not await cursors[chosen].refill():
                # After stop(), the other inputs still have what they read to give.
                if not (self._until_all or context.stop.requested):
                    return
                alive, first, choices = [slot for slot in alive if slot != chosen], drawn, []
                continue
            ready = sum(cursor.available for cursor in cursors)
            wanted = choices[drawn - first : drawn - first + ready]
            places = [(cursor.at, cursor.offset) for cursor in cursors]
            rests = [iter(c.items[c.offset : c.offset + len(wanted)]) for c in cursors]
            # The inner StopIteration ends this at the first input that has nothing ready.
            items: list[Any] = list(map(next, map(rests.__getitem__, wanted)))
            del wanted[len(items) :]
            for slot in alive:
                cursors[slot].offset += wanted.count(slot)
            yield Chunk(items, partial(_mixed, drawn, alive, wanted, places))
            drawn += len(items)

    def _choose(self, key: int, start: int, alive: list[int]) -> list[int]:
        edges = np.cumsum([self._weights[slot] for slot in alive])
        points = (draws(key, start, _DRAWS_AT_ONCE) >> np.uint64(11)) * (edges[-1] / 2**53)
        chosen: list[int] = np.array(alive)[np.searchsorted(edges[:-1], points, "right")].tolist()
        return chosen


def _mixed(drawn: int, alive: list[int], choices: list[int], places: Places, index: int) -> State:
    made = choices[: index + 1]
    states = [at(offset + made.count(slot)) for slot, (at, offset) in enumerate(places)]
    return [drawn + index + 1, alive, states]
