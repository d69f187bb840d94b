"""`range`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from asyncpipe.core.blocks import Block
from asyncpipe.core.context import Context
from asyncpipe.core.errors import ArgumentError
from asyncpipe.core.indexed import Index, Indexed, Order, at_once
from asyncpipe.core.order import LONGEST
from asyncpipe.elements.columnar import Values

if TYPE_CHECKING:
    from asyncpipe.core.indexed import Indices


class Range(Indexed):
    kind = "range"

    def __init__(self, numbers: range) -> None:
        super().__init__(start=numbers.start, stop=numbers.stop, step=numbers.step)
        if numbers[LONGEST:]:
            raise ArgumentError("a range can have at most 2**62 elements")
        self._numbers = numbers
        self.length = len(numbers)
        self._fits = max(abs(numbers.start), abs(numbers.stop), abs(numbers.step)) <= LONGEST

    async def index(self, context: Context) -> Index:
        return Index(Order(len(self._numbers)), at_once(self._take))

    def _take(self, indices: Indices) -> Block:
        if not self._fits:
            return [self._numbers[index] for index in indices.tolist()]
        values = Values(indices * self._numbers.step + self._numbers.start)
        return values if self.needs.columns else values.rows()
