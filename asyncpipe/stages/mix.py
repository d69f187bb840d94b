"""`mix`: each element from a pipeline that is drawn by weight."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from asyncpipe.core import blocks, handover
from asyncpipe.core.blocks import Block
from asyncpipe.core.chunk import After, Chunk, State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.cursor import InputCursor
from asyncpipe.core.handover import Change
from asyncpipe.core.node import ENDLESS, Node, known_lengths
from asyncpipe.core.randomness import draws, fractions
from asyncpipe.core.stopping import Stopped
from asyncpipe.core.traits import Needs
from asyncpipe.stages.mix_by_cost import ByCost, Costed

Choices = Any  # An array of the inputs that are drawn.

_DRAWS_AT_ONCE = 8192


class _State(NamedTuple):
    drawn: int
    alive: list[int]  # The inputs not yet found to have ended.
    inputs: list[State]


class Mix(Node):
    kind = "mix"

    def __init__(
        self,
        sources: list[Node],
        weights: list[float],
        seed: int | None,
        stop: str,
        cost: Callable[[Any], float] | None,
    ) -> None:
        if cost is not None:
            sources = [Costed(source, cost) for source in sources]
        super().__init__(*sources, weights=weights, stop=stop)
        self._until_all, self._by_cost = stop == "all", cost is not None
        self.length = self.measure()
        self.declare_random(seed)

    @property
    def _weighted(self) -> list[int]:
        return [slot for slot, weight in enumerate(self.settings["weights"]) if weight]

    def measure(self) -> float | None:
        lengths = known_lengths([self.inputs[slot] for slot in self._weighted])
        return sum(lengths) if lengths and (self._until_all or min(lengths) == ENDLESS) else None

    def hand_over(self, states: list[State], change: Change) -> State:
        """Each input goes on where it stood. One that had ended is soon found to have again."""
        inputs = [
            handover.convert(source, handover.parts_of(states, partial(_input_state, slot)), change)
            for slot, source in enumerate(self.inputs)
        ]
        drawn = max([state[0] for state in handover.started(states)], default=0)
        return [drawn, self._weighted, inputs]

    async def run(self, context: Context, state: State) -> Stream:
        drawn, alive, states, *clocks = state or _State(
            0, self._weighted, [None] * len(self.inputs)
        )
        how = context.random_key(self), self.settings["weights"]
        draws = ByCost(*how, *clocks) if self._by_cost else _ByCount(*how)
        cursors = [
            InputCursor(context, each, states[slot], slot) for slot, each in enumerate(self.inputs)
        ]
        while alive:
            chosen = draws.next_input(drawn, alive)
            try:
                has_more = await cursors[chosen].refill()
            except Stopped:
                if not context.status.drain():
                    raise
                has_more = False  # Other live inputs still have what they read to give.
            if not has_more:
                if not (self._until_all or context.status.draining):
                    return
                alive = [slot for slot in alive if slot != chosen]
                if context.status.draining:
                    alive = [slot for slot in alive if cursors[slot].status.may_be_live]
                continue
            places = [(cursor.at, cursor.offset) for cursor in cursors]
            taken, items, own_state = draws.take(cursors, drawn, alive)
            yield Chunk(items, partial(_state, drawn, alive, taken, places, own_state))
            drawn += len(items)

    def needs_of_input(self, needs: Needs) -> Needs:
        return Needs() if self._by_cost else needs.merged()._replace(held=True)


class _ByCount:
    """Each input is drawn by itself, so many can be drawn at once."""

    def __init__(self, key: int, weights: list[float]) -> None:
        self._key, self._weights = key, weights
        self._choices: Choices = ()
        self._first = 0
        self._alive: list[int] = []

    def next_input(self, drawn: int, alive: list[int]) -> int:
        if alive != self._alive or drawn >= self._first + len(self._choices):
            edges = np.cumsum([self._weights[slot] for slot in alive])
            points = fractions(draws(self._key, drawn, _DRAWS_AT_ONCE)) * edges[-1]
            self._choices = np.array(alive)[np.searchsorted(edges[:-1], points, "right")]
            self._first, self._alive = drawn, alive
        return int(self._choices[drawn - self._first])

    def take(
        self, cursors: list[InputCursor], drawn: int, alive: list[int]
    ) -> tuple[Choices, Block, After | None]:
        return *_take(cursors, self._choices[drawn - self._first :]), None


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
    drawn: int,
    alive: list[int],
    choices: Choices,
    places: list[tuple[After, int]],
    own: After | None,
    index: int,
) -> State:
    made = choices[: index + 1].tolist()
    states = [at(offset + made.count(slot)) for slot, (at, offset) in enumerate(places)]
    state = _State(drawn + index + 1, alive, states)
    return [*state, own(index)] if own else state


def _input_state(slot: int, state: State) -> State:
    return _State(*state[:3]).inputs[slot]
