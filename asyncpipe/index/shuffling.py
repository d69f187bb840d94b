"""The block shuffle: a random order in which each block of the files is read once, by one rank.

The blocks are permuted and laid in one line, which is cut into streams of equal count. Within a
stream, the records of each window of blocks are permuted. The order takes from the streams in turn.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from asyncpipe.core.context import Context
from asyncpipe.core.order import Blocks, Indices, Intervals, Order, grouped
from asyncpipe.core.randomness import Permutation, derive, draws, fractions
from asyncpipe.core.threads import off_loop_if

WINDOW_BYTES = 256 << 20
_OPEN_UNITS = 16  # Compressed files, or row groups, that one rank reads side by side.
_BLOCKS_ON_LOOP = 4096
_LONGEST_REACH = 1 << 22


async def shuffled(
    context: Context, order: Order, key: int, window_bytes: int, virtual_ranks: int | None
) -> Order:
    assert order.blocks is not None
    if not order.length:
        return order
    streams, sharing = virtual_ranks or context.lineage.ranks, virtual_ranks or 1
    blocks = order.blocks(order.length)
    # Half is for the next window, which is read while this one is used.
    how = blocks, key, streams, max(1, window_bytes // (2 * sharing)), -(-_OPEN_UNITS // sharing)
    line = await off_loop_if(len(blocks.weights) >= _BLOCKS_ON_LOOP, _Line, *how)
    result = order.through(order.length, line.locate).with_blocks(line.as_blocks())
    return result._replace(
        reach=min(line.longest_window, _LONGEST_REACH) * streams,
        settles=None if virtual_ranks else lambda count: order.length,
    )


class _Line:
    """A segment is the part of one block that is in one stream."""

    def __init__(
        self, blocks: Blocks, key: int, streams: int, window_bytes: int, open_units: int
    ) -> None:
        self._length, self._streams = int(blocks.edges[-1]), streams
        each, extra = divmod(self._length, streams)
        numbers = np.arange(streams + 1)
        self._stream_edges = numbers * each + np.minimum(numbers, extra)

        unit = _run_numbers(blocks.units)
        order = np.argsort(draws(derive(key, "units"), 0, int(unit[-1]) + 1)[unit], kind="stable")
        block_edges = _edges(np.diff(blocks.edges)[order])
        inner = np.unique(self._stream_edges)
        inner = inner[block_edges[block_edges.searchsorted(inner)] != inner]
        cuts = np.insert(block_edges, block_edges.searchsorted(inner), inner)
        place = block_edges.searchsorted(cuts[:-1], "right") - 1
        block, counts = order[place], np.diff(cuts)
        starts = blocks.edges[block] + cuts[:-1] - block_edges[place]
        stream = self._stream_edges.searchsorted(cuts[:-1], "right") - 1

        unit = unit[block]
        del order, block_edges, cuts, place  # With millions of blocks, each is tens of megabytes.

        mixed = _side_by_side(stream, unit, derive(key, "turns"), open_units)
        self._edges = _edges(counts[mixed])
        self._segment_of = Intervals(self._edges)
        self._shifts = starts[mixed] - self._edges[:-1]  # From the line to the source.
        weights = np.maximum(1, blocks.weights[block[mixed]])
        firsts = _window_starts(stream, weights, window_bytes)
        self._window_edges = np.append(self._edges[firsts], self._length)
        self._window_weights = np.add.reduceat(weights, firsts)
        self.longest_window = int(np.diff(self._window_edges).max())
        window_edges = self._window_edges

        @lru_cache(256)
        def permutation(window: int) -> Permutation:
            count = int(window_edges[window + 1] - window_edges[window])
            return Permutation(count, derive(key, "window", window))

        self._permutation = permutation

    def locate(self, positions: Indices) -> Indices:
        turns, stream = np.divmod(positions, self._streams)
        places = self._stream_edges[stream] + turns
        for window, among in self._by_window(places) if len(places) else ():
            start = self._window_edges[window]
            places[among] = start + self._permutation(window)(places[among] - start)
        located: Indices = places + self._shifts[self._segment_of(places)]
        return located

    def _by_window(self, places: Indices) -> Sequence[tuple[int, Indices | slice]]:
        first, last = self._window_edges.searchsorted([places.min(), places.max()], "right") - 1
        if first == last:
            return [(int(first), slice(None))]
        return grouped(self._window_edges.searchsorted(places, "right") - 1)

    def as_blocks(self) -> Blocks:
        """For another shuffle after this one, which can only move whole windows cheaply."""
        count = len(self._window_weights)
        if self._streams == 1:
            return Blocks(self._window_edges, self._window_weights, np.arange(count))
        bands = -(-count // self._streams)
        return Blocks.even(self._length, bands, int(self._window_weights.sum()) // bands)


def _edges(counts: Indices) -> Indices:
    return np.append(0, np.cumsum(counts))


def _run_numbers(*columns: Indices) -> Indices:
    """Numbers the runs of neighbours that are equal in every column, from 0."""
    changes = np.any([column[1:] != column[:-1] for column in columns], axis=0)
    return _edges(changes)


def _side_by_side(stream: Indices, unit: Indices, key: int, most: int) -> Indices:
    """An order of the segments that keeps each unit's own, and spreads several units evenly."""
    run = _run_numbers(stream, unit)
    sizes = np.bincount(run)
    if len(sizes) == len(run):  # No unit is long, and they are in a random order already.
        return run
    firsts = _edges(sizes)[:-1]
    run_stream, is_long = stream[firsts], sizes > 1
    # The long units of a stream form equal groups. Those of one block just go along with them.
    totals = np.bincount(run_stream, is_long).astype(np.int64)
    long_before = np.cumsum(is_long) - is_long - _edges(totals)[run_stream]
    total = np.maximum(1, totals[run_stream])
    group = np.minimum(long_before, total - 1) * -(-total // most) // total
    phase = fractions(draws(key, 0, len(sizes)))
    progress = (np.arange(len(run)) - firsts[run] + phase[run]) / sizes[run]
    return np.lexsort((progress, group[run], stream))


def _window_starts(stream: Indices, weights: Indices, most: int) -> Indices:
    """The first segment of each window. A stream's windows weigh about the same."""
    before = _edges(weights)
    bounds = before[stream.searchsorted(np.arange(stream[-1] + 2))]
    totals = np.diff(bounds)
    sizes = -(-totals // -(-totals // most))
    window = (before[:-1] - bounds[stream]) // sizes[stream]
    return np.flatnonzero(np.diff(_run_numbers(stream, window), prepend=-1))
