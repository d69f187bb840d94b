"""Which element of an indexed source stands at each position. This is all arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from asyncpipe.core.blocks import Indices as Indices
from asyncpipe.core.chunk import State

LONGEST = 1 << 62  # Also the length of an endless order.
_LARGEST_TABLE = 1 << 16


class Blocks(NamedTuple):
    """Runs of neighbouring positions that cost little to read together, and much to read apart."""

    edges: Indices  # Block i is from edges[i] to edges[i + 1].
    weights: Indices  # The bytes that each takes in memory.
    units: Indices  # Neighbours with equal numbers must be read in order.

    @classmethod
    def even(cls, length: int, count: int, weight: int) -> Blocks:
        count = min(length, count)
        edges = np.array([length * number // (count or 1) for number in range(count + 1)])
        return cls(edges, np.full(count, weight), np.arange(count))

    @classmethod
    def joined(cls, parts: Sequence[Blocks]) -> Blocks:
        edges, units, position, unit = [np.zeros(1, np.int64)], [], 0, 0
        for part in parts:
            edges.append(part.edges[1:] + position)
            units.append(part.units + unit)
            position += int(part.edges[-1])
            unit += int(part.units.max(initial=0)) + 1
        weights = np.concatenate([part.weights for part in parts])
        return cls(np.concatenate(edges), weights, np.concatenate(units))

    def moved(self, edges: Indices, length: int) -> Blocks:
        """The same blocks at other positions, without those that are now empty."""
        edges = edges.clip(0, length)
        kept = np.diff(edges) > 0
        return Blocks(np.append(edges[:-1][kept], edges[-1]), self.weights[kept], self.units[kept])


def _same(positions: Indices) -> Indices:
    return positions


class Order(NamedTuple):
    """`locate` gives the source's index for each position. A checkpoint must match `tag`.

    The other fields are set only over indexed files.
    """

    length: int
    tag: State = None
    locate: Callable[[Indices], Indices] = _same
    # Given a count, the blocks of the first so many positions.
    blocks: Callable[[int], Blocks] | None = None
    reach: int = 0  # The positions that need one block are at most so far apart.
    # For an order that depends on the number of ranks. Given a count of positions, the least count
    # from there up which holds the same elements on any number.
    settles: Callable[[int], int] | None = None

    def through(self, length: int, move: Callable[[Indices], Indices]) -> Order:
        """The order whose position p is this one's `move(p)`."""
        return Order(length, self.tag, lambda at: self.locate(move(at)), reach=self.reach)

    def sliced(self, positions: range) -> Order:
        """The order of some evenly spaced positions."""
        start, step, length = positions.start, positions.step, len(positions)
        blocks, settles = self.blocks, self.settles
        order = self.through(length, lambda at: at * step + start)

        def own_blocks(count: int) -> Blocks:
            assert blocks is not None
            whole = blocks(min(self.length, start + count * step))
            return whole.moved(-((start - whole.edges) // step), count)

        def own_settles(count: int) -> int:
            assert settles is not None
            return len(range(start, min(positions.stop, settles(start + count * step)), step))

        return order._replace(
            blocks=blocks and own_blocks,
            reach=-(-self.reach // step),
            settles=settles and own_settles,
        )

    def by_position(self) -> Order:
        """For a stage whose indices are its input's positions."""
        return self._replace(locate=_same)

    def with_blocks(self, blocks: Blocks) -> Order:
        return self._replace(blocks=lambda count: blocks.moved(blocks.edges, count))

    def indices(self, start: int, count: int) -> Indices:
        return self.locate(np.arange(start, min(start + count, self.length), dtype=np.int64))


def grouped(owners: Indices) -> list[tuple[int, Indices]]:
    """Each value with the places where it stands, in the order of their first places."""
    low, high = int(owners.min()), int(owners.max())
    if low == high:
        return [(low, np.arange(len(owners)))]
    # A stable sort of small integers is a radix sort.
    order = np.argsort((owners - low).astype(np.min_scalar_type(high - low)), kind="stable")
    ranked = owners[order]
    starts = np.append(0, np.flatnonzero(ranked[1:] != ranked[:-1]) + 1)
    values, bounds = ranked[starts].tolist(), [*starts.tolist(), len(owners)]
    by_first_place = np.argsort(order[starts]).tolist()
    return [(values[i], order[bounds[i] : bounds[i + 1]]) for i in by_first_place]


class Intervals:
    """Finds the interval between ascending edges that holds each value, as a search would.

    A table gives the first candidate, which is several times quicker for values in random order.
    """

    def __init__(self, edges: Indices) -> None:
        self._edges = edges
        entries = min(8 * len(edges), _LARGEST_TABLE)
        self._shift = (int(edges[-1]) // entries).bit_length()
        starts = np.arange((int(edges[-1]) >> self._shift) + 1) << self._shift
        self._candidates = (edges.searchsorted(starts, "right") - 1).astype(np.int32)

    def __call__(self, values: Indices) -> Indices:
        found = self._candidates.take(values >> self._shift).astype(np.int64)
        missed = np.flatnonzero(values >= self._edges[1:].take(found))
        found[missed] = self._edges.searchsorted(values[missed], "right") - 1
        return found
