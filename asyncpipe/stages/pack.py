"""`pack`: token sequences joined, and cut into rows of one length."""

from bisect import bisect_left
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from asyncpipe.core.arrays import from_numbers
from asyncpipe.core.blocks import Block
from asyncpipe.core.chunk import After, Chunk, State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.errors import ElementError
from asyncpipe.core.faults import locate
from asyncpipe.core.node import Node
from asyncpipe.core.replay import Replay, around
from asyncpipe.elements.columnar import Slices
from asyncpipe.elements.fields import Fields

_VALUES_AT_ONCE = 1 << 16  # So that one pass of the loop stays short.


class _State(NamedTuple):
    bookmark: State = None  # Around the sequence in which the last row ended.
    used: int = 0  # Of its tokens.


class Pack(Node):
    kind = "pack"

    def __init__(self, source: Node, length: int, eos: int | None, drop: bool) -> None:
        super().__init__(source, length=length, eos=eos, drop_remainder=drop)
        self.declare_replay()
        self._length, self._eos, self._drop = length, eos, drop

    async def run(self, context: Context, state: State) -> Stream:
        saved, skip = _State(*state or ())
        line = _Line(self._length)
        eos = [] if self._eos is None else [np.array([self._eos], np.int64)]
        most = max(1, _VALUES_AT_ONCE // self._length) * self._length
        async for span in Replay(context, self.source, saved).spans:
            for position, sequence in enumerate(span.rows, span.start):
                try:
                    tokens = _tokens(sequence)
                except ElementError as error:
                    if line.has_row:
                        yield line.cut_rows()
                    raise locate(error, context, f"at element {position}") from None
                used, skip, total = skip, 0, len(tokens) + len(eos)
                while used < total:
                    stop = min(total, used + most - line.filled)
                    line.arrays.append(tokens[used:stop])
                    if stop == total:
                        line.arrays += eos
                    line.end_segment(stop - used, (span.at, position, stop))
                    used = stop
                    if line.filled == most:
                        yield line.cut_rows()
            if line.has_row:
                yield line.cut_rows()
        if line.filled and not self._drop:
            yield line.padded_row()


class _Line:
    """The tokens that are in no row yet, in segments that each come from one sequence."""

    def __init__(self, length: int) -> None:
        self.arrays: list[Any] = []
        self.filled = 0
        self._length = length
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
        whole, tokens = self.filled - self.filled % length, self._joined()
        done = bisect_left(ends, whole + 1)
        self.arrays, self.filled = [tokens[whole:].copy()], self.filled - whole
        self._ends, self._places = [end - whole for end in ends[done:]], places[done:]
        columns = _columns(tokens[:whole], ends[:done], length)
        return Chunk(_rows(columns, length), partial(_packed, length, ends, places))

    def padded_row(self) -> Chunk:
        columns = _columns(self._joined(), self._ends, self._length)
        padded = {key: np.pad(each, (0, self._length - len(each))) for key, each in columns.items()}
        after = partial(_packed, self.filled, self._ends, self._places)
        return Chunk(_rows(padded, self._length), after)

    def _joined(self) -> Any:
        return np.concatenate(self.arrays, dtype=np.int64, casting="unsafe")


def _tokens(sequence: Any) -> Any:
    is_listed = type(sequence) is list and sequence and type(sequence[0]) is int
    if is_listed and (tokens := from_numbers(sequence, int)) is not None:
        return tokens
    try:
        tokens = np.asarray(sequence)
    except ValueError:
        tokens = np.asarray(None)
    if tokens.ndim != 1 or (tokens.size and tokens.dtype.kind not in "iu"):
        raise ElementError(
            f"pack needs flat sequences of integers, not a {type(sequence).__name__} of "
            f"{tokens.dtype} with shape {tokens.shape}: map each element to its tokens first"
        )
    if tokens.dtype == np.uint64 and tokens.size and tokens.max() >= 1 << 63:
        raise ElementError("pack needs tokens that fit in int64")
    return tokens if tokens.size else np.empty(0, np.int64)


def _columns(tokens: Any, ends: list[int], length: int) -> dict[str, Any]:
    """A segment also ends where a row does."""
    row_starts = np.arange(0, len(tokens), length)
    edges = np.unique(np.concatenate([row_starts, [*ends, len(tokens)]])).astype(np.int32)
    starts, sizes = edges[:-1], np.diff(edges)
    first_of_row = starts.searchsorted(starts - starts % length)
    numbers = (np.arange(1, len(starts) + 1) - first_of_row).astype(np.int32)
    positions = np.arange(len(tokens), dtype=np.int32) - starts.repeat(sizes)
    return {"tokens": tokens, "segment_ids": numbers.repeat(sizes), "positions": positions}


def _rows(columns: dict[str, Any], length: int) -> Block:
    return Fields.like(columns, [Slices(each.reshape(-1, length)) for each in columns.values()])


def _packed(
    length: int, ends: list[int], places: list[tuple[After, int, int]], index: int
) -> State:
    segment = bisect_left(ends, row_end := (index + 1) * length)
    at, position, used = places[segment]
    return _State(around(at, position), used - (ends[segment] - row_end))
