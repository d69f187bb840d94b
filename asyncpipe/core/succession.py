"""Inputs read one after another, as by `concatenate` and `repeat`."""

from functools import partial
from typing import NamedTuple

from asyncpipe.core.chunk import After, Chunk, State, Stream, constant
from asyncpipe.core.context import Context
from asyncpipe.core.history import Finished, without_note
from asyncpipe.core.node import Node


class _State(NamedTuple):
    number: int = 0
    upstream: State = None


class Succession:
    """Keeps the position: which input is being read, and where."""

    def __init__(self, state: State) -> None:
        state, history = without_note(state)
        self.number, self._upstream = _State(*state or ())
        self._finished = Finished(history)
        self.was_empty = False  # Of the last input.

    async def read_next(self, context: Context, source: Node, slot: int) -> Stream:
        last: tuple[After, int] = partial(constant, self._upstream), 0
        self.was_empty = self._upstream is None  # A resumed input gave its elements before.
        async for chunk in context.open(source, self._upstream, slot):
            last, self.was_empty = (chunk.after, len(chunk.items) - 1), False
            yield Chunk(chunk.items, self._finished.mark(partial(_state, self.number, chunk.after)))
            del chunk
        if context.lineage.replayed:
            self._finished = self._finished.including(*last)
        self.number, self._upstream = self.number + 1, None


def _state(number: int, after: After, index: int) -> State:
    return _State(number, after(index))
