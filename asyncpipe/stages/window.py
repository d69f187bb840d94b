"""`window`: lists of neighbouring elements."""

from functools import partial
from typing import NamedTuple

from asyncpipe.core import blocks
from asyncpipe.core.blocks import Block
from asyncpipe.core.chunk import After, Chunk, State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.node import ENDLESS, Node
from asyncpipe.core.replay import Replay, bookmark
from asyncpipe.core.spans import Mark, Trail
from asyncpipe.core.traits import Needs
from asyncpipe.elements.sliding import stays_in_columns, windows

_VALUES_AT_ONCE = 1 << 16  # So that one pass of the loop stays short.
_LONGEST_IN_COLUMNS = 1 << 14  # The columns that are held are copied for each chunk.


class _State(NamedTuple):
    bookmark: State = None  # From the start of the next window.
    given: int = 0


class Window(Node):
    kind = "window"

    def __init__(self, source: Node, size: int, shift: int, stride: int, drop: bool) -> None:
        super().__init__(source, size=size, shift=shift, stride=stride, drop_remainder=drop)
        self.declare_replay()
        self._size, self._shift, self._stride, self._drop = size, shift, stride, drop
        self._reach = (size - 1) * stride + 1
        self.length = self.measure()

    def measure(self) -> float | None:
        if (length := self.source.length) is None or length == ENDLESS:
            return length
        return self._count(int(length), partial_too=not self._drop)

    def _count(self, inputs: int, *, partial_too: bool) -> int:
        return max(0, (inputs - (1 if partial_too else self._reach)) // self._shift + 1)

    async def run(self, context: Context, state: State) -> Stream:
        saved, given = _State(*state or ())
        replay, trail = Replay(context, self.source, saved), Trail()
        shift, reach, stride = self._shift, self._reach, self._stride
        held: Block = []
        first = read = replay.oldest  # The positions at which `held` begins and ends.
        ended = False
        while not ended:
            if (span := await anext(replay.spans, None)) is not None:
                trail.add(span)
                held = _extended(held, span.items)
                read = span.stop
            ended = span is None
            due = self._count(read, partial_too=ended and not self._drop)
            while given < due and read >= replay.newest:
                stop = min(due, given + _VALUES_AT_ONCE // self._size + 1)
                starts = range(given * shift - first, stop * shift - first, shift)
                after = partial(_windowed, trail.since(given * shift), shift, reach, read, given)
                yield Chunk(windows(held, starts, reach, stride), after)
                given = stop
            stale = min(given * shift, read) - first
            if isinstance(held, list):
                del held[:stale]
            else:
                held = held[stale:]
            first += stale

    def needs_of_input(self, needs: Needs) -> Needs:
        return Needs(columns=needs.columns and self._size <= _LONGEST_IN_COLUMNS)


def _extended(held: Block, items: Block) -> Block:
    is_empty = not len(held)
    if stays_in_columns(items) and (is_empty or blocks.form_of(held) == blocks.form_of(items)):
        return items if is_empty else held.concat([items])
    rows = blocks.rows(held)
    rows += blocks.rows(items)
    return rows


def _windowed(at: After, shift: int, reach: int, read: int, given: int, index: int) -> State:
    start = (given + index) * shift
    newest = min(start + reach, read)
    oldest = Mark(min(start + shift, newest), at)
    return _State(bookmark(oldest, Mark(newest, at)), given + index + 1)
