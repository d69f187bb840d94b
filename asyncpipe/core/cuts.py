"""Dealing the rest of an indexed source out again, after the number of ranks has changed.

A cut lists how many elements each rank had been given at one such change. What the ranks had not
been given is joined into one line, and each new rank gets a contiguous part of it, so that it reads
few blocks. What lies beyond all that they had touched is dealt in turns, as by any `shard`.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from asyncpipe.core import blocks
from asyncpipe.core.chunk import After, State
from asyncpipe.core.order import LONGEST, Indices, Order
from asyncpipe.core.spans import Span
from asyncpipe.core.taking import Index, Part, Router, combined

Cut = list[int]
ALL = -1  # In a cut: this rank had come to its end.


class Piece(NamedTuple):
    source: int  # Which order the positions are in.
    positions: range


class Deal:
    """What `ranks` ranks share: the pieces, and then the tail, which is in the order `ranks`."""

    def __init__(self, pieces: list[Piece], tail: range, ranks: int, remainder: str) -> None:
        self.pieces, self.tail, self.ranks, self.remainder = pieces, tail, ranks, remainder
        self._edges = list(accumulate((len(piece.positions) for piece in pieces), initial=0))
        self._head = self._edges[-1]

    def _parts(self, rank: int) -> tuple[list[Piece], range]:
        each, extra = divmod(head := self._head, self.ranks)
        start = rank * each + min(rank, extra)
        stop = start + each + (rank < extra)
        first, last = bisect_right(self._edges, start) - 1, bisect_right(self._edges, stop)
        own = _slice(self.pieces[first:last], start - self._edges[first], stop - self._edges[first])
        return own, self.tail[(rank - head) % self.ranks :: self.ranks]

    def share(self, rank: int) -> list[Piece]:
        own, tail = self._parts(rank)
        pieces = [*own, Piece(self.ranks, tail)]
        each, extra = divmod(self._head + len(self.tail), self.ranks)
        if self.remainder == "pad" and 0 < extra <= rank:
            everything = [*self.pieces, Piece(self.ranks, self.tail)]
            repeated = (rank - extra) % (each * self.ranks + extra)
            pieces += _slice(everything, repeated, repeated + 1)
        return _slice(pieces, 0, each + (self.remainder != "drop"))

    def after(
        self, cuts: Sequence[Cut], ranks: int, settles: Callable[[int], int] | None = None
    ) -> Deal:
        """What is left for `ranks` ranks after these changes, the first of which ends this deal."""
        deal = self
        for cut, count in zip(cuts, [*map(len, cuts), ranks][1:], strict=True):
            deal = deal._after_one(cut, settles, count)
        return deal

    def _after_one(self, cut: Cut, settles: Callable[[int], int] | None, ranks: int) -> Deal:
        """What is left for `ranks` new ranks."""
        pieces, tails, furthest = [], [], self.tail.start
        for rank, given in enumerate(cut):
            if given == ALL:
                given = sum(len(piece.positions) for piece in self.share(rank))
            own, tail = self._parts(rank)
            in_pieces = sum(len(piece.positions) for piece in own)
            pieces += _slice(own, given, in_pieces)
            if used := tail[: max(0, given - in_pieces)]:
                furthest = max(furthest, used[-1] + 1)
            tails.append(tail[len(used) :])
        if settles and furthest > self.tail.start:
            furthest = settles(furthest)
        pieces += [Piece(self.ranks, range(t.start, furthest, t.step)) for t in tails]
        pieces = [piece for piece in pieces if piece.positions]
        return Deal(pieces, range(furthest, self.tail.stop), ranks, self.remainder)


def _slice(pieces: list[Piece], start: int, stop: int) -> list[Piece]:
    found = []
    for source, positions in pieces:
        if part := positions[max(0, start) : max(0, stop)]:
            found.append(Piece(source, part))
        start, stop = start - len(positions), stop - len(positions)
    return found


async def index_of(pieces: list[Piece], index: Callable[[int], Awaitable[Index]]) -> Index:
    """The pieces one after another. `index(source)` gives the same object each time."""
    sources = list(dict.fromkeys(piece.source for piece in pieces))
    parts = [Part(await index(source)) for source in sources]
    owners = np.array([sources.index(piece.source) for piece in pieces])
    starts, steps = np.array([(p.positions.start, p.positions.step) for p in pieces]).T
    edges = np.cumsum([0, *(len(piece.positions) for piece in pieces)])

    def route(positions: Indices) -> tuple[Indices, Indices]:
        piece = edges.searchsorted(positions, "right") - 1
        return owners[piece], starts[piece] + (positions - edges[piece]) * steps[piece]

    orders = [parts[owner].index.order for owner in owners]
    reach = max(-(-order.reach // int(step)) for order, step in zip(orders, steps, strict=True))
    order, router = Order(int(edges[-1]), orders[0].tag, reach=reach), Router.over(route, parts)
    return combined(order, router.take, router.expect, [part.index for part in parts])


def without_given(span: Span, cut: Cut) -> Span:
    """For a stream that was dealt in turns: the span's other elements, numbered anew."""
    ranks, counts = len(cut), np.where(np.array(cut) == ALL, LONGEST, cut)
    turns_before = -((np.arange(ranks) - span.start) // ranks)
    start = int(np.maximum(0, turns_before - counts).sum())
    numbers = np.arange(span.start, span.stop)
    kept = np.flatnonzero(numbers // ranks >= counts[numbers % ranks])
    items = span.items if len(kept) == len(numbers) else blocks.take(span.items, kept)
    at = partial(_at_kept, span.at, np.append(0, kept + 1) + span.start, start)
    return Span(items, None, start, start + len(kept), at)


def _at_kept(at: After, positions: Indices, start: int, position: int) -> State:
    return at(int(positions[position - start]))
