"""Stages that regroup a stream without regard to where its elements end: `window` and `pack`."""

from functools import partial
from typing import Any

import numpy as np

from asyncpipe.core.chunk import After, Chunk, State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.errors import ElementError
from asyncpipe.core.faults import locate
from asyncpipe.core.node import ENDLESS, Node
from asyncpipe.core.spans import Mark, Replay, Trail, bookmark

_VALUES_AT_ONCE = 1 << 16  # So that one turn of the loop stays short.


class Window(Node):
    """State: `[bookmark from the start of the next window, windows given]`."""

    kind = "window"
    replays = flushes = True

    def __init__(self, source: Node, size: int, shift: int, stride: int, drop: bool) -> None:
        super().__init__(source, size=size, shift=shift, stride=stride, drop_remainder=drop)
        self._size, self._shift, self._stride, self._drop = size, shift, stride, drop
        self._reach = (size - 1) * stride + 1
        length = source.length
        known = length is not None and length != ENDLESS
        self.length = self._count(int(length or 0), partial_too=not drop) if known else length

    def _count(self, inputs: int, *, partial_too: bool) -> int:
        return max(0, (inputs - (1 if partial_too else self._reach)) // self._shift + 1)

    async def run(self, context: Context, state: State) -> Stream:
        saved, given = state or (None, 0)
        replay, trail = Replay(context, self.source, saved), Trail()
        shift, reach, stride = self._shift, self._reach, self._stride
        held: list[Any] = []
        first = read = replay.oldest  # The positions at which `held` begins and ends.
        ended = False
        while not ended:
            if (span := await anext(replay.spans, None)) is not None:
                trail.add(span)
                held += span.items
                read = span.stop
            ended = span is None
            due = self._count(read, partial_too=ended and not self._drop)
            while given < due and read >= replay.newest:
                stop = min(due, given + _VALUES_AT_ONCE // self._size + 1)
                starts = range(given * shift - first, stop * shift - first, shift)
                after = partial(_windowed, trail.since(given * shift), shift, reach, read, given)
                yield Chunk([held[start : start + reach : stride] for start in starts], after)
                given = stop
            stale = min(given * shift, read) - first
            del held[:stale]
            first += stale


def _windowed(at: After, shift: int, reach: int, read: int, given: int, index: int) -> State:
    start = (given + index) * shift
    newest = min(start + reach, read)
    return [bookmark(Mark(min(start + shift, newest), at), Mark(newest, at)), given + index + 1]


class Pack(Node):
    """State: `[bookmark around the sequence in which the last row ended, its tokens used]`."""

    kind = "pack"
    replays = flushes = True

    def __init__(self, source: Node, length: int, eos: int | None, drop: bool) -> None:
        super().__init__(source, length=length, eos=eos, drop_remainder=drop)
        self._length, self._eos, self._drop = length, eos, drop

    async def run(self, context: Context, state: State) -> Stream:
        saved, skip = state or (None, 0)
        length, ramp = self._length, np.arange(self._length, dtype=np.int32)
        pieces: list[Any] = []
        filled = handled = 0
        rows: list[Any] = []
        ends: list[tuple[After, int, int]] = []
        async for span in Replay(context, self.source, saved).spans:
            for position, sequence in enumerate(span.items, span.start):
                try:
                    tokens = self._tokens(sequence)
                except ElementError as error:
                    if rows:
                        yield Chunk(rows, partial(_packed, ends))
                    raise locate(error, context, f"at element {position}") from None
                used, skip = skip, 0
                while used < len(tokens):
                    pieces.append(tokens[used : used + length - filled])
                    used, filled = used + len(pieces[-1]), filled + len(pieces[-1])
                    end = (span.at, position, used)
                    if filled == length:
                        rows.append(_row(pieces, ramp))
                        ends.append(end)
                        pieces, filled, handled = [], 0, handled + length
                    if handled >= _VALUES_AT_ONCE:
                        yield Chunk(rows, partial(_packed, ends))
                        rows, ends, handled = [], [], 0
            if rows:
                yield Chunk(rows, partial(_packed, ends))
                rows, ends, handled = [], [], 0
        if pieces and not self._drop:
            yield Chunk([_row(pieces, ramp)], partial(_packed, [end]))

    def _tokens(self, sequence: Any) -> Any:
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
        joined = np.empty(len(tokens) + (self._eos is not None), np.int64)
        joined[: len(tokens)] = tokens
        if self._eos is not None:
            joined[-1] = self._eos
        return joined


def _row(pieces: list[Any], ramp: Any) -> dict[str, Any]:
    lengths = [len(piece) for piece in pieces]
    padding = np.zeros(len(ramp) - sum(lengths), np.int32)
    numbers = np.arange(1, len(pieces) + 1, dtype=np.int32)
    return {
        "tokens": np.concatenate([*pieces, padding]),
        "segment_ids": np.concatenate([numbers.repeat(lengths), padding]),
        "positions": np.concatenate([*(ramp[:length] for length in lengths), padding]),
    }


def _packed(ends: list[tuple[After, int, int]], index: int) -> State:
    at, position, used = ends[index]
    return [bookmark(Mark(position, at), Mark(position + 1, at)), used]
