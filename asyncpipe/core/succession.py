"""Inputs read one after another, as by `concatenate` and `repeat`."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from asyncpipe.core.chunk import After, Chunk, State, Stream, constant
from asyncpipe.core.context import Context
from asyncpipe.core.history import Finished, without_note
from asyncpipe.core.node import ENDLESS


class Succession(NamedTuple):
    number: int = 0
    upstream: State = None


async def one_after_another(
    context: Context, state: State, count: float, open_input: Callable[[int, State], Stream]
) -> Stream:
    """`count` inputs, each opened by its number. An endless succession ends at an empty one."""
    state, history = without_note(state)
    (number, upstream), finished = Succession(*state or ()), Finished(history)
    split = context.lineage.split
    while number < count:
        last: tuple[After, int] | None = None
        start = split and split.start
        async for chunk in open_input(number, upstream):
            last = chunk.after, len(chunk.items) - 1
            yield Chunk(chunk.items, finished.mark(partial(_state, number, chunk.after)))
            del chunk
        # A resumed input gave its elements before, and a split one may have given them to others.
        is_empty = split.start == start if split else last is None
        if is_empty and upstream is None and count == ENDLESS:
            return
        if context.lineage.replayed:
            finished = finished.including(*last or (partial(constant, upstream), 0))
        number, upstream = number + 1, None


def _state(number: int, after: After, index: int) -> State:
    return Succession(number, after(index))
