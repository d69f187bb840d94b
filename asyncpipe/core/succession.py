"""Inputs read one after another, as by `concatenate` and `repeat`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from asyncpipe.core import handover
from asyncpipe.core.chunk import After, Chunk, State, Stream, constant
from asyncpipe.core.context import Context
from asyncpipe.core.handover import ENDED, Change
from asyncpipe.core.history import Finished, without_note
from asyncpipe.core.node import ENDLESS, Node


class Succession(NamedTuple):
    number: int = 0
    upstream: State = None
    # After resharding, where the next inputs start, since some ranks had already begun those.
    pending: Sequence[State] = ()

    def stored(self) -> State:
        return self if self.pending else self[:2]

    def state_of(self, number: int) -> State:
        if number < self.number:
            return ENDED
        states = [self.upstream, *self.pending]
        return states[number - self.number] if number - self.number < len(states) else None


async def one_after_another(
    context: Context, state: State, count: float, open_input: Callable[[int, State], Stream]
) -> Stream:
    """`count` inputs, each opened by its number. An endless succession ends at an empty one."""
    state, history = without_note(state)
    (number, upstream, pending), finished = Succession(*state or ()), Finished(history)
    split = context.lineage.split
    while number < count:
        last: tuple[After, int] | None = None
        start = split and split.start
        async for chunk in open_input(number, upstream):
            last = chunk.after, len(chunk.items) - 1
            yield Chunk(chunk.items, finished.mark(partial(_state, number, pending, chunk.after)))
            del chunk
        # A resumed input gave its elements before, and a split one may have given them to others.
        is_empty = split.start == start if split else last is None
        if is_empty and upstream is None and count == ENDLESS:
            return
        if context.lineage.replayed:
            finished = finished.including(*last or (partial(constant, upstream), 0))
        number, upstream, pending = number + 1, pending[0] if pending else None, pending[1:]


def _state(number: int, pending: Sequence[State], after: After, index: int) -> State:
    return Succession(number, after(index), pending).stored()


def hand_over_succession(
    states: list[State], change: Change, count: float, input_of: Callable[[int], Node]
) -> State:
    """Each input that one rank had begun and another had not finished is dealt out again."""
    going = [Succession(*without_note(s)[0] or ()) for s in states if s is not ENDED]
    first, last = min(s.number for s in going), max(s.number + len(s.pending) for s in going)
    if len(going) < len(states):
        if count == ENDLESS:
            raise handover.refusal("the ranks are in different passes over an endless repeat")
        last = int(count) - 1
    saved = [Succession(last + 1) if s is ENDED else going.pop(0) for s in states]
    upstream, *pending = [
        handover.convert(input_of(number), [each.state_of(number) for each in saved], change)
        for number in range(first, last + 1)
    ]
    return Succession(first, upstream, pending).stored()
