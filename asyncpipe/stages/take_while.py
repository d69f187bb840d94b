"""`take_while`: the elements before the first for which a function is false."""

from collections.abc import Callable
from contextlib import aclosing
from typing import Any

from asyncpipe.calls.ledgers import hand_over_calls
from asyncpipe.calls.node import function_name, keyed
from asyncpipe.core.chunk import Chunk, State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.handover import Change
from asyncpipe.core.node import Node
from asyncpipe.core.traits import Needs


class TakeWhile(Node):
    kind = "take_while"

    def __init__(self, source: Node, fn: Callable[..., Any]) -> None:
        super().__init__(source)
        self._fn, self.content, self.name = fn, (fn,), f"take_while({function_name(fn)})"
        self.declare(makes_calls=True)

    async def run(self, context: Context, state: State) -> Stream:
        async with aclosing(keyed(context, state, self.source, self._fn)) as pairs:
            async for chunk in pairs:
                items = []
                for passes, item in chunk.items:
                    if not passes:
                        break
                    items.append(item)
                if items:
                    yield Chunk(items, chunk.after)
                if len(items) < len(chunk.items):
                    return

    def hand_over(self, states: list[State], change: Change) -> State:
        return hand_over_calls(self.source, states, change)

    def needs_of_input(self, needs: Needs) -> Needs:
        return needs.passed_on()
