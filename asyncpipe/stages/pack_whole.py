"""`pack(split=False)`: whole examples, fitted into rows of one length.

A row takes the waiting examples in their order for as long as they fit, and then the largest that
fit its gap. That moves few examples out of their order, and none waits long.
"""

import math
from bisect import bisect_right, insort
from collections import OrderedDict
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from asyncpipe.core.chunk import After, Chunk, State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.errors import ElementError
from asyncpipe.core.faults import locate
from asyncpipe.core.holding import Gathering
from asyncpipe.core.node import Node
from asyncpipe.core.replay import Replay, bookmark
from asyncpipe.core.spans import Mark, Trail
from asyncpipe.elements.packing import VALUES_AT_ONCE, Fillers, Packer, Piece

# An example's rank is its size and then its position counted backwards, so that the oldest of a
# size sorts last. They are joined in one integer, which compares quicker than a tuple.
_POSITION_BITS = 56
_LAST_POSITION = (1 << _POSITION_BITS) - 1


class _State(NamedTuple):
    bookmark: State = None  # From the oldest example that waits.
    waiting: str = ""  # In hexadecimal, a bit for each example of that stretch.


class PackWhole(Gathering):
    kind = "pack"

    def __init__(self, source: Node, length: int, fillers: Fillers, lookahead: int) -> None:
        settings = {"length": length, "eos": fillers.eos, "split": False, "lookahead": lookahead}
        super().__init__(source, **settings, **fillers.settings)
        self.declare_replay()
        self._length, self._fillers, self._lookahead = length, fillers, lookahead

    async def run(self, context: Context, state: State) -> Stream:
        saved, waiting = _State(*state or ())
        replay = Replay(context, self.source, saved)
        was_waiting = _bits(waiting)
        rows = _Rows(Packer(self._length, self._fillers), self._length, replay.oldest)
        async for span in replay.spans:
            rows.trail.add(span)
            for position, example in enumerate(span.rows, span.start):
                try:
                    if position >= replay.newest or was_waiting[position - replay.oldest]:
                        rows.add(example)
                    else:
                        rows.pass_over()
                except ElementError as error:
                    if rows.complete:
                        yield rows.take()
                    raise locate(error, context, f"at element {position}") from None
                # A saved run held no more than this, so a replay places nothing until its end.
                while len(rows.waiting) >= self._lookahead and position + 1 >= replay.newest:
                    if rows.place_one():
                        yield rows.take()
            if rows.complete:
                yield rows.take()
        while rows.is_holding:
            if rows.place_one():
                yield rows.take()
        if rows.complete:
            yield rows.take()

    async def held(self, context: Context, state: State) -> list[Any]:
        saved, waiting = _State(*state)
        examples = [
            row async for span in Replay(context, self.source, saved).spans for row in span.rows
        ]
        return list(compress(examples, _bits(waiting)))


def _bits(waiting: str) -> list[int]:
    bits: list[int] = np.unpackbits(np.frombuffer(bytes.fromhex(waiting), np.uint8)).tolist()
    return bits


class _Rows:
    """The examples that wait, the row that is being filled, and the complete rows."""

    def __init__(self, packer: Packer, length: int, first: int) -> None:
        self.trail = Trail()
        self.waiting: OrderedDict[int, Piece] = OrderedDict()  # By rank, the oldest first.
        self.complete: list[list[Piece]] = []
        self._packer, self._length = packer, length
        self._by_size: list[int] = []  # The same ranks, sorted.
        self._row: list[tuple[int, Piece]] = []
        self._room = length
        self._number = 0  # Of that row.
        self._first = first
        self._placed_in: list[float] = []  # From `_first` on, the row of each example so far.
        self._read_by: list[int] = []  # How far the input had been read, for each complete row.

    @property
    def is_holding(self) -> bool:
        return bool(self.waiting or self._row)

    def add(self, example: object) -> None:
        piece = self._packer.arrays(example)
        size = len(piece[0]) + bool(self._packer.eos)
        if size > self._length:
            raise ElementError(
                f"an example of {size} tokens{', with eos,' * bool(self._packer.eos)} does not fit "
                f"in a row of {self._length}: filter or truncate it first, or use split=True"
            )
        if not size:
            self.pass_over()
            return
        rank = size << _POSITION_BITS | _LAST_POSITION - self._first - len(self._placed_in)
        self.waiting[rank] = piece
        insort(self._by_size, rank)
        self._placed_in.append(math.inf)

    def pass_over(self) -> None:
        self._placed_in.append(-1)

    def place_one(self) -> bool:
        """Moves an example into the row, or ends that. Says if there are enough rows to take."""
        fitting = self._room << _POSITION_BITS | _LAST_POSITION  # The highest rank that fits.
        oldest = next(iter(self.waiting), fitting)
        if index := bisect_right(self._by_size, oldest if oldest < fitting else fitting):
            rank = self._by_size.pop(index - 1)
            position = _LAST_POSITION - (rank & _LAST_POSITION)
            self._row.append((position, self.waiting.pop(rank)))
            self._placed_in[position - self._first] = self._number
            self._room -= rank >> _POSITION_BITS
            if self._room:
                return False
        self._row.sort()
        self.complete.append([piece for _, piece in self._row])
        self._read_by.append(self._first + len(self._placed_in))
        self._row, self._room, self._number = [], self._length, self._number + 1
        return (len(self.complete) + 1) * self._length > VALUES_AT_ONCE

    def take(self) -> Chunk:
        """The complete rows."""
        packer, length, eos = self._packer, self._length, self._packer.eos
        pieces: list[Piece] = []
        ends, gaps, end = [], [], 0
        for row in self.complete:
            for piece in row:
                if size := len(piece[0]):
                    pieces.append(piece)
                if eos:
                    pieces.append(eos)
                    size += 1
                ends.append(end := end + size)
            if gap := -end % length:
                pieces.append(packer.padding(gap))
                gaps.append(end := end + gap)
        at, number = self.trail.since(self._first), self._number - len(self.complete)
        after = partial(_state, at, self._first, self._placed_in, number, self._read_by)
        self.complete, self._read_by = [], []
        self._forget_the_delivered()
        return Chunk(packer.rows(packer.joined(pieces), ends, gaps), after)

    def _forget_the_delivered(self) -> None:
        read = self._first + len(self._placed_in)
        rank = next(iter(self.waiting), _LAST_POSITION - read)
        oldest = min([_LAST_POSITION - (rank & _LAST_POSITION), *(each for each, _ in self._row)])
        if 2 * (oldest - self._first) > len(self._placed_in):
            # A new list, because the rows that have been given still use the old one.
            self._placed_in, self._first = self._placed_in[oldest - self._first :], oldest


def _state(
    at: After, first: int, placed_in: list[float], number: int, read_by: list[int], index: int
) -> State:
    read = read_by[index]
    waits = np.array(placed_in[: read - first]) > number + index
    oldest = first + int(waits.argmax()) if waits.any() else read
    waiting = np.packbits(waits[oldest - first :]).tobytes().hex()
    return _State(bookmark(Mark(oldest, at), Mark(read, at)), waiting)
