"""`mix(cost=)`: each input gets its share of the total cost."""

import heapq
import math
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from asyncpipe.calls.ledgers import hand_over_calls
from asyncpipe.calls.node import function_name, keyed
from asyncpipe.core.blocks import Block
from asyncpipe.core.chunk import After, State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.cursor import InputCursor
from asyncpipe.core.errors import ElementError
from asyncpipe.core.handover import Change
from asyncpipe.core.node import Node
from asyncpipe.core.randomness import draws, fractions

Clock = tuple[float, float]  # What an input has spent, over its weight; and when it is next due.

_MOST_AT_ONCE = 1024


class Costed(Node):
    """`(cost, element)` pairs."""

    kind = "cost"

    def __init__(self, source: Node, fn: Callable[[Any], float]) -> None:
        super().__init__(source)
        self._fn, self.content, self.name = fn, (fn,), f"cost({function_name(fn)})"
        self.length = self.measure()
        self.declare(makes_calls=True)

    def measure(self) -> float | None:
        return self.source.length

    def run(self, context: Context, state: State) -> Stream:
        return keyed(context, state, self.source, partial(_checked, self._fn))

    def hand_over(self, states: list[State], change: Change) -> State:
        return hand_over_calls(self.source, states, change)


def _checked(fn: Callable[[Any], float], element: Any) -> float:
    cost = fn(element)
    if not (type(cost) is int or isinstance(cost, Real)) or not 0 <= cost < math.inf:
        raise ElementError(f"the cost of an element must be a number from 0 up, not {cost!r}")
    return float(cost)


class ByCost:
    """The input that has spent least for its weight goes next, as in fair queueing.

    It is due at a random point of its last element's cost, so the order follows the seed while the
    shares are never off by more than about an element.
    """

    def __init__(self, key: int, weights: list[float], clocks: Sequence[Any] = ()) -> None:
        self._key, self._weights = key, weights
        self._clocks: list[Clock] = [(spent, due) for spent, due in clocks]
        if not clocks:
            self._clocks = [
                (0.0, -each) for each in fractions(draws(key ^ 1, 0, len(weights))).tolist()
            ]

    def next_input(self, drawn: int, alive: list[int]) -> int:
        return min(alive, key=lambda slot: self._clocks[slot][1])

    def take(
        self, cursors: list[InputCursor], drawn: int, alive: list[int]
    ) -> tuple[Any, Block, After | None]:
        """Elements up to the first that is not ready."""
        clocks, before = self._clocks, self._clocks.copy()
        queue = sorted((clocks[slot][1], slot) for slot in alive)
        most = min(_MOST_AT_ONCE, sum(cursor.available for cursor in cursors))
        slots, items, log = [], [], []
        for fraction in fractions(draws(self._key, drawn, most)).tolist():
            slot = queue[0][1]
            if not (cursor := cursors[slot]).available:
                break
            cost, item = cursor.items[cursor.offset]
            cursor.offset += 1
            step, spent = cost / self._weights[slot], clocks[slot][0]
            clocks[slot] = spent + step, spent + step * fraction
            heapq.heapreplace(queue, (clocks[slot][1], slot))
            slots.append(slot)
            items.append(item)
            log.append(clocks[slot])
        return np.array(slots), items, partial(_clocks, before, slots, log)


def _clocks(before: list[Clock], slots: list[int], log: list[Clock], index: int) -> State:
    latest = dict(zip(slots[: index + 1], log, strict=False))
    return [latest.get(slot, clock) for slot, clock in enumerate(before)]
