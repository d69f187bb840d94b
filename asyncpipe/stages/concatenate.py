"""`concatenate`: one pipeline after another."""

from contextlib import aclosing

from asyncpipe.core.chunk import State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.node import Node, known_lengths
from asyncpipe.core.succession import Succession
from asyncpipe.core.traits import Needs


class Concatenate(Node):
    kind = "concatenate"

    def __init__(self, *sources: Node) -> None:
        super().__init__(*sources, inputs=len(sources))
        self.length = sum(lengths) if (lengths := known_lengths(sources)) else None

    async def run(self, context: Context, state: State) -> Stream:
        inputs = Succession(state)
        while (slot := inputs.number) < len(self.inputs):
            async with aclosing(inputs.read_next(context, self.inputs[slot], slot)) as stream:
                async for chunk in stream:
                    yield chunk
                    del chunk

    def needs_of_input(self, needs: Needs) -> Needs:
        return needs.passed_on()
