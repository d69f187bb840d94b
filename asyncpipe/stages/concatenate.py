"""`concatenate`: one pipeline after another."""

from asyncpipe.core.chunk import State, Stream
from asyncpipe.core.context import Context
from asyncpipe.core.node import Node, known_lengths
from asyncpipe.core.succession import one_after_another
from asyncpipe.core.traits import Needs


class Concatenate(Node):
    kind = "concatenate"

    def __init__(self, *sources: Node) -> None:
        super().__init__(*sources, inputs=len(sources))
        self.length = sum(lengths) if (lengths := known_lengths(sources)) else None

    def run(self, context: Context, state: State) -> Stream:
        def open_input(slot: int, state: State) -> Stream:
            return context.open(self.inputs[slot], state, slot)

        return one_after_another(context, state, len(self.inputs), open_input)

    def needs_of_input(self, needs: Needs) -> Needs:
        return needs.merged()
