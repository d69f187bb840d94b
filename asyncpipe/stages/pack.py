"""`pack`: token sequences joined, and cut into rows of one length."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from asyncpipe.core.chunk import After, Chunk, State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.errors import ElementError
from asyncpipe.core.faults import locate
from asyncpipe.core.node import Node
from asyncpipe.core.replay import Replay, around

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
        length, ramp = self._length, np.arange(self._length, dtype=np.int32)
        pieces: list[Any] = []
        filled = handled = 0
        rows: list[Any] = []
        ends: list[tuple[After, int, int]] = []
        async for span in Replay(context, self.source, saved).spans:
            for position, sequence in enumerate(span.rows, span.start):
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
    return _State(around(at, position), used)
