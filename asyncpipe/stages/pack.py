"""`pack`: sequences joined, and cut into rows of one length."""

from bisect import bisect_left
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from asyncpipe.core.chunk import After, Chunk, State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.errors import ElementError
from asyncpipe.core.faults import locate
from asyncpipe.core.holding import Gathering
from asyncpipe.core.node import Node
from asyncpipe.core.replay import Replay, around
from asyncpipe.elements.packing import VALUES_AT_ONCE, Fillers, Packer, Piece


class _State(NamedTuple):
    bookmark: State = None  # Around the sequence in which the last row ended.
    used: int = 0  # Of its tokens.


class Pack(Gathering):
    kind = "pack"

    def __init__(self, source: Node, length: int, fillers: Fillers, drop: bool) -> None:
        settings = {"length": length, "eos": fillers.eos, "drop_remainder": drop}
        super().__init__(source, **settings, **fillers.settings)
        self.declare_replay()
        self._length, self._fillers, self._drop = length, fillers, drop

    async def run(self, context: Context, state: State) -> Stream:
        saved, skip = _State(*state or ())
        packer = Packer(self._length, self._fillers)
        line = _Line(packer, self._length)
        most = max(1, VALUES_AT_ONCE // self._length) * self._length
        async for span in Replay(context, self.source, saved).spans:
            for position, example in enumerate(span.rows, span.start):
                try:
                    piece = packer.arrays(example)
                except ElementError as error:
                    if line.has_row:
                        yield line.cut_rows()
                    raise locate(error, context, f"at element {position}") from None
                size = len(piece[0])
                used, skip, total = skip, 0, size + bool(packer.eos)
                while used < total:
                    stop = min(total, used + most - line.filled)
                    if used < size:
                        is_whole = not used and stop >= size
                        line.pieces.append(piece if is_whole else [a[used:stop] for a in piece])
                    if stop > size:
                        line.pieces.append(packer.eos)
                    line.end_segment(stop - used, (span.at, position, stop))
                    used = stop
                    if line.filled == most:
                        yield line.cut_rows()
            if line.has_row:
                yield line.cut_rows()
        if line.filled and not self._drop:
            yield line.padded_row()

    async def held(self, context: Context, state: State) -> list[Any]:
        saved, used = _State(*state)
        (example,) = [
            row async for span in Replay(context, self.source, saved).spans for row in span.rows
        ]
        packer = Packer(self._length, self._fillers)
        arrays = packer.arrays(example)
        if used >= len(arrays[0]) + bool(packer.eos):
            return []
        rests = [array[used:] for array in arrays]
        return [
            dict(zip(example, rests, strict=True)) if isinstance(example, Mapping) else rests[0]
        ]


class _Line:
    """The tokens that are in no row yet, in segments that each come from one sequence."""

    def __init__(self, packer: Packer, length: int) -> None:
        self.pieces: list[Piece] = []
        self.filled = 0
        self._packer, self._length = packer, length
        self._ends: list[int] = []
        self._places: list[tuple[After, int, int]] = []  # Where in the input each segment ends.

    @property
    def has_row(self) -> bool:
        return self.filled >= self._length

    def end_segment(self, count: int, place: tuple[After, int, int]) -> None:
        self.filled += count
        self._ends.append(self.filled)
        self._places.append(place)

    def cut_rows(self) -> Chunk:
        length, ends, places = self._length, self._ends, self._places
        whole, values = self.filled - self.filled % length, self._packer.joined(self.pieces)
        done = bisect_left(ends, whole + 1)
        self.filled -= whole
        self.pieces = [[array[whole:].copy() for array in values]] if self.filled else []
        self._ends, self._places = [end - whole for end in ends[done:]], places[done:]
        rows = self._packer.rows([array[:whole] for array in values], ends[:done])
        return Chunk(rows, partial(_packed, length, ends, places))

    def padded_row(self) -> Chunk:
        packer = self._packer
        values = packer.joined([*self.pieces, packer.padding(self._length - self.filled)])
        after = partial(_packed, self.filled, self._ends, self._places)
        return Chunk(packer.rows(values, self._ends, [self._length]), after)


def _packed(
    length: int, ends: list[int], places: list[tuple[After, int, int]], index: int
) -> State:
    segment = bisect_left(ends, row_end := (index + 1) * length)
    at, position, used = places[segment]
    return _State(around(at, position), used - (ends[segment] - row_end))
