"""Full batches again, after `decode_images` has skipped rows of batches that must be full."""

from contextlib import aclosing
from functools import partial
from typing import Any, NamedTuple

from asyncpipe.calls.function import Function
from asyncpipe.calls.options import Calls
from asyncpipe.calls.stream import call_each
from asyncpipe.core.arrays import ArrayPool
from asyncpipe.core.chunk import After, Chunk, State, Stream, spaced
from asyncpipe.core.context import Context
from asyncpipe.core.handover import ENDED, Change
from asyncpipe.core.holding import Gathering, starting_at
from asyncpipe.core.node import Node
from asyncpipe.core.replay import Replay, around
from asyncpipe.core.traits import Needs
from asyncpipe.elements.batch_rows import join_rows, take_rows

_INSIDE = "inside a batch"


class Shortened(NamedTuple):
    batch: Any
    rows: int
    full_size: int


class _State(NamedTuple):
    """Between two batches of the input, the state is the input's own instead."""

    tag: str
    bookmark: State  # Around the current batch.
    given: int  # Of its rows.


class Refill(Gathering):
    """Its input gives `Shortened` batches. Rows keep their order, and the last few are dropped."""

    kind = "refill"

    def __init__(self, source: Node) -> None:
        super().__init__(source)
        self.calls = Calls()
        self.declare_replay()

    def run(self, context: Context, state: State) -> Stream:
        allocator = self.needs.allocator
        allocate = (
            allocator(context) if allocator else context.run_scope.keep(self, ArrayPool).empty
        )
        join = partial(_join, allocate)
        function = Function(join, is_ours=True, bare=True, device=self.traits.device)
        return call_each(context, self._parts, state, function, self.calls)

    async def _parts(self, context: Context, state: State) -> Stream:
        """For each full batch, the stretches of the input that make it."""
        saved, start = _place(state)
        parts: list[tuple[Shortened, slice]] = []
        missing = 0
        async with aclosing(Replay(context, self.source, saved, ahead=True).spans) as spans:
            async for span in spans:
                for position, short in enumerate(span.rows, span.start):
                    while start < short.rows:
                        missing = missing or short.full_size
                        stop = min(short.rows, start + missing)
                        parts.append((short, slice(start, stop)))
                        missing, start = missing - (stop - start), stop
                        if not missing:
                            at = partial(spaced, span.at, position, 1)
                            yield Chunk([parts], partial(_state, at, stop % short.rows))
                            parts = []
                    start = 0

    def hand_over(self, states: list[State], change: Change) -> State:
        places = [s if s is None or s is ENDED else _place(s) for s in states]
        (bookmark,) = super().hand_over(places, change)
        return _State(_INSIDE, bookmark, 0)

    async def held(self, context: Context, state: State) -> list[Any]:
        saved, given = state
        spans = Replay(context, self.source, saved).spans
        ((batch, rows, full_size),) = [short async for span in spans for short in span.rows]
        return [Shortened(take_rows(batch, rows, slice(given, rows)), rows - given, full_size)]

    def needs_of_input(self, needs: Needs) -> Needs:
        return Needs(allocator=needs.allocator)

    def describe(self, needs: Needs = Node.needs) -> str:
        return ""  # It follows from the batch's drop_remainder, which a checkpoint has already.


def _place(state: State) -> list[Any]:
    """The bookmark, and how many rows of its batch have been given."""
    is_inside = isinstance(state, list | tuple) and state[0] == _INSIDE
    return list(state[1:]) if is_inside else [starting_at(state), 0]


def _state(at: After, given: int, index: int) -> State:
    """`at(0)` and `at(1)` are the input's states before and after the current batch."""
    return _State(_INSIDE, around(at, 0), given) if given else at(1)


def _join(allocate: Any, parts: list[tuple[Shortened, slice]]) -> Any:
    return join_rows(allocate, [
        batch if rows == slice(0, size) else take_rows(batch, size, rows)
        for (batch, size, _), rows in parts
    ])  # fmt: skip
