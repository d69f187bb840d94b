"""Getting the elements of an `Order`: from one source, ahead of need, or from several."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import numpy as np

from asyncpipe.core import blocks
from asyncpipe.core.blocks import Block
from asyncpipe.core.order import Indices, Order, grouped
from asyncpipe.core.scope import is_our_cancel

Releases = list[Callable[[], None]]

_LARGEST_PIECE = 1 << 14  # Of positions that are located in one pass of the loop.


class Index(NamedTuple):
    """An indexed stage in one pass.

    `take` gives the elements at some indices, or the first few. It gives none if the first one is
    damaged and was skipped, and that uses its position up.

    A source that reads ahead has `expect`. It is told every index before `take` is, and returns
    functions that let it start to read them.
    """

    order: Order
    take: Callable[[Indices], Awaitable[Block]]
    element_bytes: int = 1
    least: int = 1  # How many to ask for at once.
    expect: Callable[[Indices], Awaitable[Releases]] | None = None


class _Piece(NamedTuple):
    start: int
    indices: Indices
    releases: Releases


class Lookahead:
    """Gives the indices of an order, and keeps its source told of those that are coming.

    They are announced two reaches ahead and released one ahead. So before the source reads a block
    it knows all the others of that window, and can go through a compressed file only once.
    """

    def __init__(self, index: Index, position: int, stop: int) -> None:
        """Nothing from `stop` on is read before the first of it is needed."""
        self._order, self._expect = index.order, index.expect
        self._pieces: deque[_Piece] = deque()
        self._unreleased: deque[_Piece] = deque()
        self._announced, self._stop = position, stop

    async def indices(self, position: int, count: int) -> Indices:
        order, pieces = self._order, self._pieces
        if self._expect is None:
            return order.indices(position, count)
        if position >= self._stop:
            self._stop = order.length
        count = min(count, order.reach)
        piece = min(_LARGEST_PIECE, order.reach // 4 + 1)
        horizon = min(position + 2 * order.reach + piece, self._stop)
        goal = min(order.length, max(position + count, horizon))
        while self._announced < goal:
            size = min(piece, max(goal, self._stop) - self._announced)
            indices = order.indices(self._announced, size)
            pieces.append(_Piece(self._announced, indices, await self._expect(indices)))
            self._unreleased.append(pieces[-1])
            self._announced += len(indices)
            await asyncio.sleep(0)
        while self._unreleased and self._unreleased[0].start < position + order.reach:
            for release in self._unreleased.popleft().releases:
                release()
        while pieces[0].start + len(pieces[0].indices) <= position:
            pieces.popleft()
        parts = []
        for start, indices, _ in pieces:
            if start >= position + count:
                break
            parts.append(indices[max(0, position - start) : position + count - start])
        return np.concatenate(parts)


class Part:
    """One of several sources, read by position. What it gave too early is kept until it is used."""

    def __init__(self, index: Index) -> None:
        self.index = index
        self._positions: Indices = np.empty(0, np.int64)
        self._items: Block = []
        self._error: BaseException | None = None

    async def peek(self, positions: Indices) -> Block:
        """As `Index.take` does. The elements stay until `drop`."""
        count = min(len(positions), len(self._positions))
        if not count or not np.array_equal(positions[:count], self._positions[:count]):
            self._items, self._error = [], None
            try:
                self._items = await self.index.take(self.index.order.locate(positions))
            except BaseException as error:
                if is_our_cancel(error):
                    raise
                self._error = error
            self._positions = positions[: len(self._items) or 1]
        if self._error is not None:
            raise self._error
        return self._items[: len(positions)]

    def drop(self, count: int) -> None:
        self._positions = self._positions[count:]
        self._items = self._items[count:] if count < len(self._items) else []

    async def expect(self, positions: Indices) -> Releases:
        expect = self.index.expect
        return await expect(self.index.order.locate(positions)) if expect else []


def combined(
    order: Order,
    take: Callable[[Indices], Awaitable[Block]],
    expect: Callable[[Indices], Awaitable[Releases]],
    inputs: list[Index],
) -> Index:
    """The index of a stage over several others, whose indices are its own positions."""
    if not order.reach:
        order = order._replace(reach=max(each.order.reach for each in inputs))
    return Index(
        order,
        take,
        max(each.element_bytes for each in inputs),
        min(each.least for each in inputs),
        expect if any(each.expect for each in inputs) else None,
    )


class Router:
    """Elements that each come from one of several parts."""

    def __init__(
        self,
        route: Callable[[Indices], tuple[Indices, Indices]],
        part: Callable[[int], Awaitable[Part]],
    ) -> None:
        """`route` gives, for each position, the number of its part and its position there."""
        self._route, self._part = route, part

    @classmethod
    def over(cls, route: Callable[[Indices], tuple[Indices, Indices]], parts: list[Part]) -> Router:
        async def part(number: int) -> Part:
            return parts[number]

        return cls(route, part)

    async def take(self, positions: Indices) -> Block:
        owners, inner = self._route(positions)
        usable = len(positions)
        found: list[tuple[Part, Indices, Block]] = []
        for owner, places in grouped(owners):
            if places[0] >= usable:
                break
            places, part = places[: places.searchsorted(usable)], await self._part(owner)
            try:
                items = await part.peek(inner[places])
            except Exception:
                if not found:
                    raise
                items = []  # It is raised again once the elements before it have been given.
            if not len(items) and not found:
                part.drop(1)
                return []
            if len(items) < len(places):
                usable = int(places[len(items)])
            found.append((part, places, items))
        used = []
        for part, places, items in found:
            if count := int(places.searchsorted(usable)):
                part.drop(count)
                used.append((items[:count], places[:count]))
        return blocks.in_places(used)

    async def expect(self, positions: Indices) -> Releases:
        owners, inner = self._route(positions)
        releases = []
        for owner, places in grouped(owners):
            releases += await (await self._part(owner)).expect(inner[places])
        return releases
