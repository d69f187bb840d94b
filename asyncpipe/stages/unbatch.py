"""`unbatch`: the elements of each batch."""

from bisect import bisect_right
from functools import partial
from typing import NamedTuple

from asyncpipe.core import blocks, faults
from asyncpipe.core.blocks import Block
from asyncpipe.core.chunk import After, Chunk, State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.holding import Holding
from asyncpipe.core.node import Node
from asyncpipe.core.pace import MOST_ELEMENTS
from asyncpipe.core.replay import Replay, around
from asyncpipe.core.traits import Needs
from asyncpipe.elements.splitting import as_block, split


class _State(NamedTuple):
    bookmark: State = None  # Around the current batch.
    given: int = 0  # Of its rows.


class Unbatch(Holding):
    kind = "unbatch"
    servable = True

    def __init__(self, source: Node) -> None:
        super().__init__(source)
        self.declare_replay()

    async def run(self, context: Context, state: State) -> Stream:
        saved, skip = _State(*state or ())
        async for span in Replay(context, self.source, saved).spans:
            first = span.start
            starts: list[int] = []
            parts: list[Block] = []
            count = 0
            for position, batch in enumerate(span.rows, span.start):
                try:
                    block = as_block(batch) if self.needs.columns else split(batch)
                except Exception as error:
                    if count:
                        yield Chunk(blocks.concat(parts), partial(_state, span.at, first, starts))
                    raise faults.locate(error, context, f"at element {position}")  # noqa: B904
                starts.append(count - skip)
                if len(block) > skip:
                    parts.append(block[skip:])
                    count += len(block) - skip
                skip = 0
                if count >= MOST_ELEMENTS:
                    yield Chunk(blocks.concat(parts), partial(_state, span.at, first, starts))
                    first, starts, parts, count = position + 1, [], [], 0
            if count:
                yield Chunk(blocks.concat(parts), partial(_state, span.at, first, starts))

    def needs_of_input(self, needs: Needs) -> Needs:
        return needs.passed_on()


def _state(at: After, first: int, starts: list[int], index: int) -> State:
    """`starts[k]` rows came before those of input `first + k`."""
    batch = bisect_right(starts, index) - 1
    return _State(around(at, first + batch), index - starts[batch] + 1)
