"""`on_done=`: gives each message a receipt, which `plan/following.py` keeps track of."""

from collections.abc import Callable
from functools import partial
from typing import Any

from asyncpipe.calls.receipts import Acknowledgements, Receipt
from asyncpipe.core.chunk import NO_STATE, Chunk, State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.errors import ArgumentError
from asyncpipe.core.node import Node
from asyncpipe.core.traits import Needs


class OnDone(Node):
    kind = "on_done"
    immovable = (
        "on_done, which must see what your loop has consumed. Use prefetch(), and give the slow "
        "maps executor='process'"
    )
    acknowledgements: Acknowledgements | None = None  # Set on the copy that runs.

    def __init__(self, source: Node, fn: Callable[[Any], Any]) -> None:
        super().__init__(source)
        self._fn, self.length = fn, source.length
        reason = "a source with on_done goes on from what was acknowledged, not from a checkpoint"
        self.declare(live=True, unresumable=reason)

    async def run(self, context: Context, state: State) -> Stream:
        if (acknowledgements := self.acknowledgements) is None:
            raise ArgumentError(
                "a source with on_done cannot be a lane of flat_map or interleave, where its "
                "messages cannot be followed. To read several such sources, use merge"
            )
        acknowledge = partial(acknowledgements.acknowledge, self._fn)
        async for chunk in context.open_ahead(self.source, None):
            receipts: list[Any] = [Receipt(partial(acknowledge, each)) for each in chunk.items]
            if chunk.tickets:  # Its source has an on_done of its own.
                receipts = list(map(list, zip(receipts, chunk.tickets, strict=True)))
            yield Chunk(chunk.items, NO_STATE, receipts)
            del chunk, receipts
            await acknowledgements.catch_up()

    def needs_of_input(self, needs: Needs) -> Needs:
        return needs.passed_on()._replace(held=True, most=needs.most)
