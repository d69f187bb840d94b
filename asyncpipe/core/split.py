"""Several workers run one pipeline, and take turns to give its outputs.

The source gives each worker only the elements of its own turns. The stages after it count what
they receive as always, and `places` tells where that stands in the whole, for states, random
generators and errors.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from contextlib import aclosing
from functools import partial
from typing import Any

from asyncpipe.core.chunk import Stream

Places = Callable[[Any], Any]  # Of a position, or an array of them.


@dataclasses.dataclass
class Split:
    """One worker's part of a stream. Element n is in turn `n // size`, and turns go round.

    `start` is the number of the first element of the stream that is opened next. The source moves
    it on as it ends, so the turns go on through the rounds of a repeat.
    """

    worker: int
    workers: int
    size: int = 1
    start: int = 0
    # The turns in which an error or stop() cut a batch short. No later turn may be delivered.
    early_ends: list[int] = dataclasses.field(default_factory=list)
    # The different `Order.tag`s so far. Each worker lists files for itself, and all must agree.
    tags: list[Any] = dataclasses.field(default_factory=list)

    @property
    def last_turn(self) -> float:
        return min(self.early_ends, default=math.inf)

    @property
    def _period(self) -> int:
        return self.size * self.workers

    @property
    def _phase(self) -> int:
        """How long before `start` this worker's latest turn began."""
        return (self.start - self.worker * self.size) % self._period

    def own_among(self, count: int) -> int:
        """How many of the next `count` elements are this worker's."""
        periods, rest = divmod(self._phase + count, self._period)
        return periods * self.size + min(rest, self.size) - min(self._phase, self.size)

    def places(self, first: int) -> Places:
        """For a stage that opens now, and numbers the elements that it gets from `first`."""
        return partial(_place, self.size, self._period, self._phase, first)

    def past(self, count: int) -> Split:
        """For a worker that goes on just after `count` of this one's elements."""
        start = self.places(self.start)(self.start + count - 1) + 1 if count else self.start
        return dataclasses.replace(self, start=start)

    async def in_groups(
        self,
        size: int,
        drops_rest: bool,
        open_input: Callable[[Split], Stream],
    ) -> Stream:
        """The input of a stage that makes one output of every `size` elements."""
        first, given = self.start * size, 0
        inner = dataclasses.replace(self, size=self.size * size, start=first)
        place = inner.places(first)
        try:
            async with aclosing(open_input(inner)) as stream:
                async for chunk in stream:
                    given += len(chunk.items)
                    yield chunk
                    del chunk
        except BaseException:
            if given % size:
                self.early_ends.append(place(first + given - 1) // inner.size)
            raise
        self.start += (inner.start - first + (0 if drops_rest else size - 1)) // size


def _place(size: int, period: int, phase: int, first: int, position: Any) -> Any:
    turns, rest = divmod(position - first + min(phase, size), size)
    return first + turns * period + rest - phase
